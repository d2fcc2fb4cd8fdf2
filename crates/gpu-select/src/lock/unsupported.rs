//! The systems that lack Linux's locks. No [`Folder`] can exist there, so nothing that needs one
//! is ever called.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use super::record::{CardRecord, Ticket};
use super::{Card, Claim, LockDirStatus, Waiter};
use crate::process::{FileId, Process};
use crate::{Error, Result};

pub(crate) const ARE_SUPPORTED: bool = false;

#[derive(Debug)]
pub(crate) enum Folder {}

impl Folder {
    pub(crate) fn open(_: PathBuf) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn create(_: PathBuf) -> Result<Self> {
        Err(Error::LocksUnsupported)
    }

    pub(crate) fn is_in_place(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn folder_path(_: Option<&Path>) -> PathBuf {
    PathBuf::new()
}

pub(crate) fn cancel(_: Option<&Folder>, _: u32) -> Result<()> {
    Err(Error::LocksUnsupported)
}

pub(crate) fn check(folder: &Folder) -> Result<LockDirStatus> {
    match *folder {}
}

pub(crate) fn claims(folder: &Folder, _: &str) -> Result<Vec<Claim>> {
    match *folder {}
}

pub(crate) fn has_new_sharer(folder: &Folder, _: &str, _: Option<&str>, _: &[Claim]) -> bool {
    match *folder {}
}

pub(crate) fn enclosing_jobs() -> Vec<String> {
    Vec::new()
}

pub(super) fn monotonic_time() -> Duration {
    Duration::ZERO
}

pub(super) fn user() -> String {
    String::new()
}

impl Claim {
    pub(crate) fn outlives_its_file(&self, folder: &Folder, _: &str) -> bool {
        match *folder {}
    }
}

impl Process {
    pub(crate) fn has_open(self, _: FileId) -> bool {
        false
    }
}

#[derive(Debug)]
pub(crate) enum Lease {}

impl Lease {
    pub(crate) fn take<'a>(
        folder: &Folder,
        _: impl Iterator<Item = Card<'a>>,
        _: CardRecord,
    ) -> Result<Option<Self>> {
        match *folder {}
    }

    pub(crate) fn shares(&self) -> Vec<Claim> {
        match *self {}
    }

    pub(crate) fn spawn(self, _: Command) -> Result<Child> {
        match self {}
    }
}

#[derive(Default)]
pub(crate) struct Queue {}

impl Queue {
    pub(crate) fn scan(folder: &Folder, _: Option<u64>) -> Result<Self> {
        match *folder {}
    }

    pub(crate) fn len(&self) -> usize {
        0
    }

    pub(crate) fn waiters(&mut self, folder: &Folder) -> std::iter::Empty<Waiter> {
        match *folder {}
    }
}

pub(crate) enum QueueSlot {}

impl QueueSlot {
    pub(crate) fn join(folder: &Folder, _: &Ticket) -> Result<Self> {
        match *folder {}
    }

    pub(crate) fn renew(&mut self, _: &Folder, _: &Ticket, _: bool) -> Result<()> {
        match *self {}
    }
}

pub(crate) enum Turn {}

impl Turn {
    pub(crate) fn take(folder: &Folder) -> Option<Self> {
        match *folder {}
    }
}
