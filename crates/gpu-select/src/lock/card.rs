//! The locks on cards.
//!
//! A card is held while any of three things is so, and the kernel ends each with the holder:
//! its file is locked; its byte of the folder itself is locked, which outlasts a deleted file;
//! or the job named in its record lives, which outlasts a job that closes its descriptors.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use super::file::LockFile;
use super::folder::Folder;
use super::process::{fingerprint, unique_token};
use super::range::Range;
use super::record::{CardRecord, Holder, Owner};
use crate::{Gpu, Result};

/// A job inherits the locks from this descriptor up, clear of the numbers that scripts redirect.
const FIRST_INHERITED: i32 = 100;

#[derive(Debug, Clone)]
pub(crate) enum CardState {
    Free,
    Held { holder: Holder, job: Option<String> },
    Unusable(String),
}

impl CardState {
    pub(crate) fn holder(&self) -> Option<&Holder> {
        match self {
            Self::Held { holder, .. } => Some(holder),
            _ => None,
        }
    }

    pub(crate) fn is_held_by(&self, token: &str) -> bool {
        matches!(self, Self::Held { job: Some(job), .. } if job == token)
    }
}

pub(crate) fn card_states(folder: Option<&Folder>, gpus: &[Gpu]) -> Vec<CardState> {
    let state = |gpu: &Gpu| match folder {
        Some(folder) if !gpu.uuid.is_empty() => probe(folder, &gpu.uuid).unwrap_or_else(|cause| {
            CardState::Unusable(folder.file_error(&file_name(&gpu.uuid), cause).to_string())
        }),
        _ => CardState::Free,
    };
    gpus.iter().map(state).collect()
}

fn probe(folder: &Folder, uuid: &str) -> io::Result<CardState> {
    let file = LockFile::open(folder, &file_name(uuid))?;
    let locked = file.as_ref().map_or(Ok(false), LockFile::is_locked)?;
    let record = file.and_then(|file| file.read::<CardRecord>());
    if !locked && !is_held_without_file_lock(folder, uuid, record.as_ref()) {
        return Ok(CardState::Free);
    }
    let holder = record
        .as_ref()
        .map_or(Holder::UNKNOWN, |record| Holder::from(&record.owner));
    Ok(CardState::Held {
        holder,
        job: record.and_then(|record| record.job),
    })
}

fn is_held_without_file_lock(folder: &Folder, uuid: &str, record: Option<&CardRecord>) -> bool {
    let job_lives =
        |job: &CardRecord| job.process.is_some() && job.process == fingerprint(job.owner.pid);
    byte_of(uuid).is_locked(folder.handle()).unwrap_or(false) || record.is_some_and(job_lives)
}

/// Drivers before R470 put slashes in a MIG instance's UUID.
fn file_name(uuid: &str) -> String {
    format!("{}.lock", uuid.replace('/', "_"))
}

/// FNV-1a, since every version of this crate must agree on the byte.
fn byte_of(uuid: &str) -> Range {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Range::Byte((uuid.bytes().fold(0xcbf2_9ce4_8422_2325, step) >> 2) as libc::off_t)
}

/// The locks of one selection.
#[derive(Debug)]
pub(crate) struct Lease {
    folder: Folder,
    files: Vec<LockFile>,
    owner: Owner,
}

impl Lease {
    /// Locks all the cards, or none if one of them is held.
    pub(crate) fn take(folder: &Folder, uuids: &[&str], owner: &Owner) -> Result<Option<Self>> {
        let guarded = folder.guarded().map_err(|cause| folder.error(cause))?;
        let mut lease = Self {
            folder: guarded,
            files: Vec::new(),
            owner: owner.as_of_now(),
        };
        for uuid in uuids {
            let name = file_name(uuid);
            let failed = |cause| folder.file_error(&name, cause);
            let mut file = LockFile::create(folder, &name).map_err(failed)?;
            if !file.try_lock().map_err(failed)?
                || !file.is_at(folder, &name)
                || is_held_without_file_lock(folder, uuid, file.read().as_ref())
            {
                return Ok(None);
            }
            lease.files.push(file);
            if let Err(error) = byte_of(uuid).lock_shared(lease.folder.handle()) {
                tracing::debug!("the lock on {uuid} would not outlast its file: {error}");
            }
        }
        lease.write_records(None, None)?;
        Ok(Some(lease))
    }

    /// Ties the locks to this process for all its life, and returns the job's token.
    pub(crate) fn become_job(&self) -> Result<String> {
        let token = unique_token();
        self.write_records(Some(token.clone()), fingerprint(self.owner.pid))?;
        Ok(token)
    }

    /// Copies of the descriptors that stay open across `exec`.
    pub(crate) fn inheritable_descriptors(&self) -> Result<Vec<OwnedFd>> {
        let handles = self
            .files
            .iter()
            .map(LockFile::handle)
            .chain([self.folder.handle()]);
        let copies = handles.map(|handle| {
            let copy = fcntl_dupfd_cloexec(handle, FIRST_INHERITED)?;
            fcntl_setfd(&copy, FdFlags::empty()).map(|()| copy)
        });
        copies
            .collect::<Result<_, _>>()
            .map_err(|error| self.folder.error(error.into()))
    }

    pub(crate) fn folder_path(&self) -> &Path {
        self.folder.path()
    }

    fn write_records(&self, job: Option<String>, process: Option<String>) -> Result<()> {
        let record = CardRecord {
            owner: self.owner.clone(),
            job,
            process,
        };
        let written = self.files.iter().try_for_each(|file| file.write(&record));
        written.map_err(|cause| self.folder.error(cause))
    }
}

impl Drop for Lease {
    /// A forked child that drops its copy leaves the parent's locks alone.
    fn drop(&mut self) {
        if self.owner.pid == std::process::id() {
            for file in &self.files {
                let _ = file.handle().set_len(0);
            }
            let _ = Range::Whole.unlock(self.folder.handle());
        }
    }
}
