//! What a check of the lock folder found.

use std::path::{Path, PathBuf};

/// A lock folder that this user can use, from [`Selector::check_lock_dir`](crate::Selector::check_lock_dir).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LockDirStatus {
    pub(super) path: PathBuf,
    pub(super) warnings: Vec<String>,
}

impl LockDirStatus {
    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What could go wrong for other users or for some cards: one line each, with its remedy.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
