//! Takes the locks of one selection, and hands them to a job.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::io::fcntl_dupfd_cloexec;

use super::file::LockFile;
use super::folder::{FOLDER_VARIABLE, Folder};
use super::holders;
use super::range::{Mode, Range};
use super::seat::Seat;
use super::unique_token;
use crate::Result;
use crate::lock::record::CardRecord;
use crate::lock::{Card, Claim, SHARE_SLOTS};

/// Holds the token by which a job knows its own locks.
const JOB_VARIABLE: &str = "GPU_SELECT_JOB";
/// Holds the token of a job inside a job.
const INNER_JOB_VARIABLE: &str = "GPU_SELECT_INNER_JOB";
/// A job inherits the locks from this descriptor up, clear of the numbers that scripts redirect.
const FIRST_INHERITED: i32 = 100;

/// The tokens of the jobs that this process is inside, innermost first.
pub(crate) fn enclosing_jobs() -> Vec<String> {
    let tokens = [INNER_JOB_VARIABLE, JOB_VARIABLE].map(std::env::var);
    tokens.into_iter().flatten().collect()
}

/// The locks of one selection.
#[derive(Debug)]
pub(crate) struct Lease {
    folder: Folder,
    files: Vec<LockFile>,
    /// The slot of its share of each card, unless it holds the cards whole.
    slots: Vec<u16>,
    record: CardRecord,
}

impl Lease {
    /// Locks all the cards as `record` describes, or none of them. If another claim has appeared
    /// since they were chosen, the result is `None`, and the caller must choose again.
    pub(crate) fn take<'a>(
        folder: &Folder,
        cards: impl IntoIterator<Item = Card<'a>>,
        record: CardRecord,
    ) -> Result<Option<Self>> {
        let mut lease = Self {
            folder: folder.guarded().map_err(|cause| folder.error(cause))?,
            files: Vec::new(),
            slots: Vec::new(),
            record,
        };
        for card in cards {
            let failed = |cause| folder.file_error(&Seat::card(card.uuid).file_name(), cause);
            if !lease.take_card(card).map_err(failed)? {
                return Ok(None);
            }
        }
        lease.write_records()?;
        Ok(Some(lease))
    }

    /// Locks one card, and returns false if a rival was quicker. A sharer writes its record before
    /// it looks for rivals, so of two that choose at the same instant, at least one sees the other.
    fn take_card(&mut self, card: Card<'_>) -> io::Result<bool> {
        let Card {
            uuid,
            known,
            is_ours,
        } = card;
        let is_whole = self.record.bytes.is_none();
        let is_nested = self.record.within.is_some();
        let own_slot = if is_whole && !is_nested {
            None
        } else {
            self.take_share(uuid, known)?
        };
        self.slots.extend(own_slot);
        let mut rivals = if is_ours {
            Vec::new()
        } else {
            holders::shares(&self.folder, uuid)
        };
        rivals.retain(|rival| {
            rival.slot != own_slot && rival.within() == self.record.within.as_deref()
        });
        let is_unchanged = holders::are_known(&rivals, known);
        if is_nested {
            return Ok(is_whole || is_unchanged);
        }

        // A shared lock on the card's file is what keeps whole holders out, in every version.
        let mode = if is_whole {
            Mode::Exclusive
        } else {
            Mode::Shared
        };
        let card = Seat::card(uuid);
        let mut file = LockFile::create(&self.folder, &card.file_name())?;
        let is_taken = is_unchanged
            && file.try_lock(mode)?
            && file.is_at(&self.folder, &card.file_name())
            && (is_ours
                || holders::whole_holder(&self.folder, uuid, Some(&file), &rivals)?.is_none());
        if is_taken {
            self.keep(card, file);
        }
        Ok(is_taken)
    }

    /// Takes the card's first free share file, and returns its slot.
    fn take_share(&mut self, uuid: &str, known: &[Claim]) -> io::Result<Option<u16>> {
        let held: HashSet<_> = known.iter().map(|claim| claim.slot).collect();
        for seat in Seat::shares(uuid).filter(|seat| !held.contains(&seat.slot)) {
            let Some(mut file) = LockFile::create_unless_spoilt(&self.folder, &seat.file_name())?
            else {
                continue;
            };
            if file.try_lock(Mode::Exclusive)?
                && holders::sharer(&self.folder, seat, Some(&file)).is_none()
            {
                file.write(&self.record)?;
                self.keep(seat, file);
                return Ok(seat.slot);
            }
        }
        Err(io::Error::other(format!(
            "all {SHARE_SLOTS} shares of this card are taken"
        )))
    }

    /// Its shares as others would read them, in the order of its cards.
    pub(crate) fn shares(&self) -> impl Iterator<Item = Claim> {
        self.slots.iter().map(|&slot| Claim {
            slot: Some(slot),
            record: Some(self.record.clone()),
            ..Claim::default()
        })
    }

    fn keep(&mut self, seat: Seat<'_>, file: LockFile) {
        self.files.push(file);
        if let Err(error) = seat.byte().try_lock(self.folder.handle(), Mode::Shared) {
            tracing::debug!(
                "the lock on {} would not outlast its file: {error}",
                seat.uuid
            );
        }
    }

    /// Gives `command` the variables by which selections inside it find these locks. Returns copies
    /// of the descriptors for it to inherit, which still have close-on-exec set.
    pub(super) fn prepare_job(&mut self, command: &mut Command) -> Result<Vec<OwnedFd>> {
        let token = unique_token();
        match self.record.within {
            Some(_) => command.env(INNER_JOB_VARIABLE, &token),
            None => command.env(JOB_VARIABLE, &token),
        };
        command.env(FOLDER_VARIABLE, self.folder.path());
        self.record.job = Some(token);
        let files = self.files.iter().map(LockFile::handle);
        let copies = (files.chain([self.folder.handle()]))
            .map(|handle| fcntl_dupfd_cloexec(handle, FIRST_INHERITED));
        copies
            .collect::<Result<_, _>>()
            .map_err(|error| self.folder.error(error.into()))
    }

    /// Ties the locks to a process for all its life, even if it closes its descriptors.
    pub(super) fn tie_to(&mut self, pid: u32) -> Result<()> {
        self.record.tie_to(pid);
        self.write_records()
    }

    /// Closes this process's descriptors without unlocking, so that the job's copies keep the locks.
    pub(super) fn leave_to_job(mut self) {
        self.files.drain(..).for_each(LockFile::close_locked);
    }

    pub(super) fn write_records(&self) -> Result<()> {
        let written = (self.files.iter()).try_for_each(|file| file.write(&self.record));
        written.map_err(|cause| self.folder.error(cause))
    }
}

impl Drop for Lease {
    /// A forked child that drops its copy leaves the parent's locks alone.
    fn drop(&mut self) {
        if !self.files.iter().any(LockFile::is_locked_by_this_process) {
            return;
        }
        // A lease that was prepared for a job is dropped only if the job did not start. Its records
        // may name this process, and would keep the cards held while it lives, so they are erased.
        if self.record.job.is_some() {
            for file in &self.files {
                let _ = file.handle().set_len(0);
            }
        }
        let _ = Range::WHOLE.unlock(self.folder.handle());
        // A card's file is unlocked before its share's file. In the other order the card would for
        // an instant be locked with no sharer, which reads as being held whole.
        self.files.reverse();
    }
}
