//! The queue: each waiter locks a numbered file, writes its ticket there and keeps touching it.
//! Files are reused and never deleted, since in a sticky folder only their maker could do that.

use std::io;
use std::time::{Duration, Instant};

use super::file::LockFile;
use super::folder::Folder;
use super::range::Mode;
use crate::lock::record::Ticket;
use crate::{Result, Waiter};

const SLOTS: usize = 4096;
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A waiter that has not touched its file for this long is passed over until it does so again.
const SILENCE: Duration = Duration::from_secs(3);

fn slot_name(slot: usize) -> String {
    format!("waiter-{slot}.lock")
}

fn slot_of(name: &str) -> Option<usize> {
    let slot = name
        .strip_prefix("waiter-")?
        .strip_suffix(".lock")?
        .parse()
        .ok()?;
    (slot < SLOTS && name == slot_name(slot)).then_some(slot)
}

impl Waiter {
    fn read(folder: &Folder, slot: usize) -> Option<Self> {
        let file = LockFile::open(folder, &slot_name(slot)).ok()??;
        if !file.is_locked().ok()? {
            return None;
        }
        let mut waiter = Self::new(file.read()?, file.age() > SILENCE);
        waiter.file = Some(file.id());
        Some(waiter)
    }
}

/// The arrival times and slots of waiters, in order. A newcomer always goes behind those who
/// wait, so a waiter need not scan the folder again to know who is ahead of it.
#[derive(Debug, Default)]
pub(crate) struct Queue(Vec<(u64, usize)>);

impl Queue {
    /// Finds the waiters, or only those who arrived `before` a time.
    pub(crate) fn scan(folder: &Folder, before: Option<u64>) -> Result<Self> {
        let mut waiters: Vec<_> = (folder.names()?.filter_map(|name| slot_of(&name)))
            .filter_map(|slot| Some((Waiter::read(folder, slot)?.ticket.arrival, slot)))
            .filter(|&(arrival, _)| before.is_none_or(|own| arrival < own))
            .collect();
        waiters.sort_unstable();
        Ok(Self(waiters))
    }

    /// How many waiters were found and have not been seen to leave.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Yields those who still wait, and reads each ticket anew. Waiters that have left are forgotten.
    pub(crate) fn waiters(&mut self, folder: &Folder) -> impl Iterator<Item = Waiter> {
        let mut next = 0;
        std::iter::from_fn(move || {
            while let Some(&(arrival, slot)) = self.0.get(next) {
                match Waiter::read(folder, slot) {
                    Some(waiter) if waiter.ticket.arrival == arrival => {
                        next += 1;
                        return Some(waiter);
                    }
                    _ => self.0.remove(next),
                };
            }
            None
        })
    }
}

/// This process's place in the queue, which it leaves on drop or death.
#[derive(Debug)]
pub(crate) struct QueueSlot {
    file: LockFile,
    name: String,
    last_beat: Instant,
}

impl QueueSlot {
    pub(crate) fn join(folder: &Folder, ticket: &Ticket) -> Result<Self> {
        for name in (0..SLOTS).map(slot_name) {
            let failed = |cause| folder.file_error(&name, cause);
            let opened = LockFile::create_unless_spoilt(folder, &name).map_err(failed)?;
            if let Some(mut file) = opened
                && file.try_lock(Mode::Exclusive).map_err(failed)?
            {
                file.write(ticket).map_err(failed)?;
                return Ok(Self {
                    file,
                    name,
                    last_beat: Instant::now(),
                });
            }
        }
        Err(folder.error(io::Error::other(format!(
            "all {SLOTS} places in the queue are taken"
        ))))
    }

    /// Rewrites the ticket if it has `changed`, and shows a sign of life when one is due.
    pub(crate) fn renew(&mut self, folder: &Folder, ticket: &Ticket, changed: bool) -> Result<()> {
        if !changed && self.last_beat.elapsed() < HEARTBEAT {
            return Ok(());
        }
        if !self.file.is_at(folder, &self.name) {
            *self = Self::join(folder, ticket)?;
            return Ok(());
        }
        self.last_beat = Instant::now();
        let renewed = if changed {
            self.file.write(ticket)
        } else {
            self.file.touch()
        };
        renewed.map_err(|cause| folder.file_error(&self.name, cause))
    }
}
