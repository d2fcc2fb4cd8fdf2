//! Reads who holds a card, whole or in shares.
//!
//! A seat is taken while its file is locked, while its byte of the folder is locked, or while the
//! job in its record lives, which covers a job that closes its descriptors. The kernel ends all
//! three with the holder.

use std::collections::HashSet;
use std::io;

use super::file::LockFile;
use super::folder::Folder;
use super::range::Mode;
use super::seat::Seat;
use crate::lock::Claim;
use crate::lock::record::CardRecord;

impl Claim {
    /// Whether the claim's file has been removed while its job still runs.
    pub(crate) fn outlives_its_file(&self, folder: &Folder, uuid: &str) -> bool {
        let slot = self.slot;
        folder.file_id(&Seat { uuid, slot }.file_name()) != self.file
            && self.record.as_ref().is_some_and(CardRecord::job_lives)
    }
}

/// The claims on a card, with a holder of the whole card first.
pub(crate) fn claims(folder: &Folder, uuid: &str) -> crate::Result<Vec<Claim>> {
    let name = Seat::card(uuid).file_name();
    let read = || {
        let shares = shares(folder, uuid);
        let file = LockFile::open(folder, &name)?;
        let whole = whole_holder(folder, uuid, file.as_ref(), &shares)?;
        Ok(whole.into_iter().chain(shares).collect())
    };
    read().map_err(|cause| folder.file_error(&name, cause))
}

/// Finds the holder of the whole card, if there is one. Sharers also lock the card's file and its
/// byte of the folder. Those locks therefore show a whole holder only if the file's lock is
/// exclusive, or if the card has no sharers.
pub(super) fn whole_holder(
    folder: &Folder,
    uuid: &str,
    file: Option<&LockFile>,
    shares: &[Claim],
) -> io::Result<Option<Claim>> {
    let mode = file.map_or(Ok(None), LockFile::lock_mode)?;
    let record = file.and_then(LockFile::read::<CardRecord>);
    let record = record.filter(|record| record.bytes.is_none());
    let is_shared = shares.iter().any(|share| share.within().is_none());
    let is_held = mode == Some(Mode::Exclusive)
        || record.as_ref().is_some_and(CardRecord::job_lives)
        || (!is_shared && (mode.is_some() || folder.is_locked(Seat::card(uuid).byte())));
    Ok(is_held.then(|| Claim {
        record,
        file: file.map(LockFile::id),
        ..Claim::default()
    }))
}

/// Whether the card has a share, made inside `job` or on the host, that is not among the `known`.
pub(crate) fn has_new_sharer(
    folder: &Folder,
    uuid: &str,
    job: Option<&str>,
    known: &[Claim],
) -> bool {
    let mut shares = shares(folder, uuid);
    shares.retain(|share| share.within() == job);
    !are_known(&shares, known)
}

pub(super) fn are_known(shares: &[Claim], known: &[Claim]) -> bool {
    let terms = |claim: &Claim| (claim.slot, claim.reserved_bytes());
    let known: HashSet<_> = known.iter().map(terms).collect();
    shares.iter().all(|share| known.contains(&terms(share)))
}

/// Share files are made in order, so the first missing one ends the search, unless a locked byte
/// shows that a cleaner has deleted it.
pub(super) fn shares(folder: &Folder, uuid: &str) -> Vec<Claim> {
    let mut shares = Vec::new();
    for seat in Seat::shares(uuid) {
        match LockFile::open(folder, &seat.file_name()) {
            Ok(None) if !folder.is_locked(seat.bytes_onwards()) => break,
            opened => shares.extend(sharer(folder, seat, opened.ok().flatten().as_ref())),
        }
    }
    shares
}

pub(super) fn sharer(folder: &Folder, seat: Seat<'_>, file: Option<&LockFile>) -> Option<Claim> {
    let is_locked = file.is_some_and(|file| file.is_locked().unwrap_or(true));
    let record = file.and_then(LockFile::read::<CardRecord>);
    let is_held = is_locked
        || folder.is_locked(seat.byte())
        || record.as_ref().is_some_and(CardRecord::job_lives);
    is_held.then(|| Claim {
        slot: seat.slot,
        record,
        file: file.map(LockFile::id),
        used_bytes: None,
    })
}
