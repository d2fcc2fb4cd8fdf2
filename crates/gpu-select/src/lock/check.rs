//! Diagnoses the lock folder.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags};

use super::file::LockFile;
use super::folder::Folder;
use super::turn::TURN;
use crate::Result;

const MOST_FILES_REPORTED: usize = 8;

/// A lock folder that this user can use, from [`Selector::check_lock_dir`](crate::Selector::check_lock_dir).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LockDirStatus {
    path: PathBuf,
    warnings: Vec<String>,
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

pub(crate) fn check(folder: &Folder) -> Result<LockDirStatus> {
    let path = folder.path();
    rustix::fs::accessat(folder.handle(), ".", Access::WRITE_OK, AtFlags::empty())
        .map_err(|error| folder.error(error.into()))?;
    LockFile::create(folder, TURN)
        .and_then(|file| file.is_locked().and_then(|_| file.check_room()))
        .map_err(|cause| folder.file_error(TURN, cause))?;

    let mut warnings = Vec::new();
    let mode = folder.metadata().mode();
    if mode & 0o007 != 0o007 {
        warnings.push(format!(
            "not all users can lock in {path:?}: give it mode 1777"
        ));
    } else if mode & 0o1000 == 0 {
        warnings.push(format!(
            "any user can delete the files in {path:?}: give it mode 1777"
        ));
    }
    let spoilt = folder
        .names()?
        .filter(|name| name.ends_with(".lock"))
        .filter_map(|name| {
            let cause = LockFile::open(folder, &name).err()?;
            Some(format!("cannot use {:?}: {cause}", path.join(name)))
        });
    warnings.extend(spoilt.take(MOST_FILES_REPORTED));
    Ok(LockDirStatus {
        path: path.to_owned(),
        warnings,
    })
}
