//! Calls that run on a thread of their own, in the order in which they were started.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use super::core::Core;
use crate::{Error, Result};

/// A call that was started, and owns its buffers until it ends. It goes on if this is dropped.
#[derive(Debug)]
#[must_use = "the buffers, and any error, come back from `wait`"]
pub struct Pending<B>(JoinHandle<Result<B>>);

impl<B: Send + 'static> Pending<B> {
    fn spawn(call: impl FnOnce() -> Result<B> + Send + 'static) -> Result<Self> {
        let thread = Builder::new().name("grad-reduce".into()).spawn(call);
        Ok(Self(
            thread.map_err(|cause| Error::engine("start a thread", cause))?,
        ))
    }
}

impl<B> Pending<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for the call, and gives its buffers back.
    ///
    /// # Errors
    /// Those of the call.
    pub fn wait(self) -> Result<B> {
        let panicked = |_| Error::engine("finish a call", "its thread panicked");
        self.0.join().map_err(panicked)?
    }
}

pub(super) struct Queue {
    core: Arc<Mutex<Core>>,
    /// A channel that carries nothing, and closes when the most recently started call has ended.
    last: Mutex<Option<Receiver<()>>>,
    any_thread: bool,
}

fn lock<S>(mutex: &Mutex<S>) -> MutexGuard<'_, S> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Queue {
    pub(super) fn new(core: Core) -> Self {
        Self {
            any_thread: core.check_background().is_ok(),
            core: Arc::new(Mutex::new(core)),
            last: Mutex::new(None),
        }
    }

    /// Waits for the calls that were started.
    pub(super) fn idle(&self) -> MutexGuard<'_, Core> {
        lock(&self.last).iter().flatten().for_each(drop);
        lock(&self.core)
    }

    pub(super) fn start<B: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut Core) -> Result<B> + Send + 'static,
    ) -> Result<Pending<B>> {
        if !self.any_thread {
            self.idle().check_background()?;
        }
        // Each call's thread waits for the previous call's channel. It is handed that channel only
        // after it has been spawned, so that a failure to spawn leaves `self.last` as it was.
        let (core, (running, ended)) = (self.core.clone(), channel());
        let (hand_over, earlier) = channel::<Option<Receiver<()>>>();
        let pending = Pending::spawn(move || {
            earlier
                .recv()
                .into_iter()
                .flatten()
                .flatten()
                .for_each(drop);
            let result = call(&mut lock(&core));
            // The core is let go before the call is marked as ended. So this thread never holds the
            // last reference, and the engine is dropped on the reducer's own thread.
            drop((core, running));
            result
        })?;
        let _ = hand_over.send(lock(&self.last).replace(ended));
        Ok(pending)
    }

    /// Waits on a thread for a call that is already queued on a GPU. The core is not locked during
    /// the wait, so later calls can be queued meanwhile.
    pub(super) fn watch<B: Send + 'static>(
        &self,
        wait: impl FnOnce() -> Result<B> + Send + 'static,
    ) -> Result<Pending<B>> {
        let core = self.core.clone();
        Pending::spawn(move || {
            let buffers = wait()?;
            lock(&core).check().map(|()| buffers)
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        drop(self.idle());
    }
}
