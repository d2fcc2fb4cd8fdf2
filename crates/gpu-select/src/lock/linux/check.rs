//! Diagnoses the lock folder.

use std::os::unix::fs::MetadataExt;

use rustix::fs::{Access, AtFlags};

use super::file::LockFile;
use super::folder::Folder;
use super::turn::TURN;
use crate::{LockDirStatus, Result};

const MOST_FILES_REPORTED: usize = 8;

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
