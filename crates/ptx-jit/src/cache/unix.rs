//! What the cache needs from the file systems of Linux and macOS.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use super::scan::Stamp;

/// A device and an inode.
pub(super) type FileId = (u64, u64);

pub(super) fn id(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some(Stamp {
        len: file.len(),
        changed: Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32),
    })
}

pub(super) fn user_caches() -> Option<PathBuf> {
    (env::var_os("XDG_CACHE_HOME").map(PathBuf::from))
        .filter(|folder| folder.is_absolute())
        .or_else(|| Some(env::home_dir().filter(|home| home.is_dir())?.join(".cache")))
}

pub(super) fn touch(path: &Path) -> io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}

/// A temporary file is private by default, which would hide an entry from others who share the
/// folder. The umask still applies.
pub(super) fn shared_file() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(0o644));
    builder
}
