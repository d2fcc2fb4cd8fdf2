//! Ranks as threads of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::group::Engine;
use super::{Group, nothing_in_flight};
use crate::schedule::{Exchange, RawBytes};
use crate::{Error, Result};

struct Letter {
    to: usize,
    /// The kind of call that the sender is in.
    call: u8,
    bytes: Arc<[u8]>,
}

/// A rank's letters, in the order of sending, until their receivers take them. They wait with their
/// sender, so that what a rank allocates does not depend on the order in which threads run.
#[derive(Default)]
struct Outbox {
    letters: Mutex<VecDeque<Letter>>,
    changed: Condvar,
}

/// Tells that a rank will send no more.
struct Notice {
    rank: usize,
    /// The exchanges that it finished.
    finished: u64,
    cause: String,
}

struct Shared {
    outboxes: Vec<Outbox>,
    /// The notice of the rank that stopped earliest. All ranks then report the same cause.
    notice: Mutex<Option<Notice>>,
}

struct Threads {
    rank: usize,
    shared: Arc<Shared>,
    /// For each exchange, its kind of call, and where each peer's messages go.
    in_flight: VecDeque<(u8, Vec<(usize, RawBytes)>)>,
    finished: u64,
}

impl Group {
    /// The members of a group of threads, in the order of ranks. Give each to a thread of its own.
    ///
    /// When a member is dropped, as by a panic, those that wait for it get an error at once.
    pub fn threads(ranks: usize) -> Vec<Self> {
        let shared = Arc::new(Shared {
            outboxes: (0..ranks).map(|_| Outbox::default()).collect(),
            notice: Mutex::default(),
        });
        let member = |rank| {
            let engine = Threads {
                rank,
                shared: shared.clone(),
                in_flight: VecDeque::new(),
                finished: 0,
            };
            Self::new(Box::new(engine), rank, ranks)
        };
        (0..ranks).map(member).collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Threads {
    fn next_from(&self, peer: usize, began: Instant, timeout: Duration) -> Result<Letter> {
        let outbox = &self.shared.outboxes[peer];
        let mut letters = lock(&outbox.letters);
        loop {
            let found = letters.iter().position(|letter| letter.to == self.rank);
            if let Some(letter) = found.and_then(|at| letters.remove(at)) {
                return Ok(letter);
            }
            // The peer may itself be waiting for the rank that stopped, so any rank's notice counts.
            if let Some(notice) = &*lock(&self.shared.notice)
                && notice.finished <= self.finished
            {
                let (rank, cause) = (notice.rank, notice.cause.clone());
                return Err(Error::Peer { rank, cause });
            }
            let left = timeout.saturating_sub(began.elapsed());
            if left.is_zero() {
                return Err(Error::Timeout { timeout });
            }
            let woken = outbox.changed.wait_timeout(letters, left);
            letters = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl Engine for Threads {
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        let outbox = &self.shared.outboxes[self.rank];
        // Messages of the same bytes to several ranks share one copy.
        let (mut copied, mut copy) = (0..0, Arc::default());
        for message in exchange.sends() {
            if message.bytes() != copied {
                copied = message.bytes();
                // SAFETY: the caller vouches for the scratch.
                copy = unsafe { scratch.part(message.bytes())?.read::<u8>()? }.into();
            }
            lock(&outbox.letters).push_back(Letter {
                to: message.peer,
                call: exchange.call(),
                bytes: Arc::clone(&copy),
            });
        }
        outbox.changed.notify_all();
        let places = exchange
            .receives()
            .map(|message| Ok((message.peer, scratch.part(message.bytes())?)));
        self.in_flight
            .push_back((exchange.call(), places.collect::<Result<_>>()?));
        Ok(())
    }

    fn finish(&mut self, timeout: Duration) -> Result<()> {
        let (call, places) = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        let began = Instant::now();
        for (rank, place) in places {
            let letter = self.next_from(rank, began, timeout)?;
            if (letter.call, letter.bytes.len()) != (call, place.len()) {
                let cause = "it made another call than this rank".to_owned();
                return Err(Error::Peer { rank, cause });
            }
            // SAFETY: the caller of `start` lent these bytes until now.
            unsafe { place.write::<u8>()? }.copy_from_slice(&letter.bytes);
        }
        self.finished += 1;
        Ok(())
    }

    /// The scratch is touched only during `start` and `finish`, so no exchange can use it later.
    fn is_busy(&self) -> bool {
        false
    }

    fn fail(&mut self, cause: &str) {
        let mut notice = lock(&self.shared.notice);
        if notice.as_ref().is_some_and(|n| n.finished <= self.finished) {
            return;
        }
        *notice = Some(Notice {
            rank: self.rank,
            finished: self.finished,
            cause: cause.to_owned(),
        });
        drop(notice);
        for outbox in &self.shared.outboxes {
            // Without the lock, a rank that has just looked for a notice could miss this call.
            let _letters = lock(&outbox.letters);
            outbox.changed.notify_all();
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.fail("it left the group");
    }
}
