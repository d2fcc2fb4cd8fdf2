//! Lets one process at a time choose and lock.

use super::file::LockFile;
use super::folder::{Folder, patiently};
use super::range::Mode;

pub(super) const TURN: &str = "turn.lock";

/// The right to choose and lock while nobody else does.
#[derive(Debug)]
pub(crate) struct Turn {
    _lock: LockFile,
}

impl Turn {
    /// Waits a short while for the turn, and gives `None` if it cannot be had, as when its holder
    /// is stopped. Going on without it is safe, because the cards' own locks still keep two jobs
    /// apart. Only the order of requests that choose at the same instant is lost.
    pub(crate) fn take(folder: &Folder) -> Option<Self> {
        let mut lock = LockFile::create(folder, TURN).ok()?;
        let taken = patiently(|| lock.try_lock(Mode::Exclusive).unwrap_or(false));
        if !taken {
            let path = folder.path().join(TURN);
            tracing::warn!("choosing out of turn: {path:?} stays locked");
        }
        taken.then_some(Self { _lock: lock })
    }
}
