//! Tells files apart, and finds which of them a process has open.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::process::{FileId, Process};

impl FileId {
    pub(crate) fn of(file: &Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

impl Process {
    /// Whether it has a lock file open. Only root can tell that of another user's process.
    pub(crate) fn has_open(self, file: FileId) -> bool {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid));
        let is_lock = |target: PathBuf| target.extension().is_some_and(|end| end == "lock");
        (descriptors.into_iter().flatten().flatten())
            // Other files are not looked at, since one on a dead network mount would block.
            .filter(|link| fs::read_link(link.path()).is_ok_and(is_lock))
            .any(|link| fs::metadata(link.path()).is_ok_and(|open| FileId::of(&open) == file))
    }
}
