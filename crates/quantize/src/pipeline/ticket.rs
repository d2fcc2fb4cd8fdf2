//! How a job on the CPU hands its buffers back to the thread that waits for it.

use std::panic::resume_unwind;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::failure::Failure;

/// A job's buffers, or the panic that a fault in this crate would cause.
type Ended<B> = thread::Result<Result<B, Failure<B>>>;

pub(super) struct Slot<B> {
    result: Mutex<Option<Ended<B>>>,
    filled: Condvar,
}

impl<B> Slot<B> {
    pub(super) fn fill(&self, ended: Ended<B>) {
        *self.lock() = Some(ended);
        self.filled.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, Option<Ended<B>>> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Ticket<B> {
    slot: Arc<Slot<B>>,
    redeemed: bool,
}

impl<B> Ticket<B> {
    /// Returns a ticket, and the slot that its job must fill.
    pub(super) fn new() -> (Self, Arc<Slot<B>>) {
        let slot = Arc::new(Slot {
            result: Mutex::new(None),
            filled: Condvar::new(),
        });
        let ticket = Self {
            slot: slot.clone(),
            redeemed: false,
        };
        (ticket, slot)
    }

    pub(super) fn is_done(&self) -> bool {
        self.slot.lock().is_some()
    }

    pub(super) fn wait(&self) {
        // The job may need the rayon pool that this thread belongs to. A thread of a pool therefore
        // runs the pool's tasks while it waits, since sleeping could deadlock.
        while !self.is_done() {
            match rayon::yield_now() {
                Some(rayon::Yield::Executed) => {}
                Some(rayon::Yield::Idle) => thread::yield_now(),
                None => drop(
                    self.slot
                        .filled
                        .wait_while(self.slot.lock(), |r| r.is_none()),
                ),
            }
        }
    }

    pub(super) fn redeem(mut self) -> Result<B, Failure<B>> {
        self.redeemed = true;
        loop {
            self.wait();
            if let Some(ended) = self.slot.lock().take() {
                return ended.unwrap_or_else(|panic| resume_unwind(panic));
            }
        }
    }
}

impl<B> Drop for Ticket<B> {
    fn drop(&mut self) {
        if !self.redeemed {
            self.wait();
            // The buffers are dropped here and now. Left in the slot, they might be dropped later,
            // by the job's thread.
            drop(self.slot.lock().take());
        }
    }
}
