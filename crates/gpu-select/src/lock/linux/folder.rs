//! Finds, makes and guards the lock folder.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::range::Range;
use super::unique_token;
use crate::process::FileId;
use crate::{Error, Result};

/// The default lock folder. It is under `/tmp` because some systems close `/run/lock` to users, and
/// logind empties `/dev/shm` at logout.
const DEFAULT: &str = "/tmp/gpu-select";
pub(super) const FOLDER_VARIABLE: &str = "GPU_SELECT_LOCK_DIR";
/// How long to wait for a brief lock. Only a holder that was stopped keeps one for longer.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) fn folder_path(explicit: Option<&Path>) -> PathBuf {
    let setting = std::env::var_os(FOLDER_VARIABLE).filter(|path| !path.is_empty());
    let path = explicit
        .or(setting.as_deref().map(Path::new))
        .unwrap_or(Path::new(DEFAULT));
    // Collecting the components drops a final slash, which would make the kernel follow a link.
    std::path::absolute(path)
        .as_deref()
        .unwrap_or(path)
        .components()
        .collect()
}

/// The open lock folder. Its files are opened through the handle, so it cannot be swapped midway.
#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    handle: File,
    metadata: Metadata,
}

impl Folder {
    /// Opens the folder if it exists.
    pub(crate) fn open(path: PathBuf) -> Result<Option<Self>> {
        let opened = open_directory(CWD, &path).map_err(|error| match error {
            Errno::NOTDIR if path.is_symlink() => io::Error::other("it is a symbolic link"),
            _ => error.into(),
        });
        match opened.and_then(|handle| Ok((handle.metadata()?, handle))) {
            Ok((metadata, handle)) => Ok(Some(Self {
                path,
                handle,
                metadata,
            })),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::LockDir { path, cause }),
        }
    }

    /// Opens the folder, which is first made for all users if it is missing.
    pub(crate) fn create(path: PathBuf) -> Result<Self> {
        if let Some(folder) = Self::open(path.clone())? {
            return Ok(folder);
        }
        let failed = |cause| Error::LockDir {
            path: path.clone(),
            cause,
        };
        make_shared_directory(&path).map_err(failed)?;
        Self::open(path.clone())?.ok_or_else(|| failed(io::ErrorKind::NotFound.into()))
    }

    /// Another opening of the folder, with a shared `flock` that keeps systemd-tmpfiles out of it.
    pub(super) fn guarded(&self) -> io::Result<Self> {
        let handle = open_directory(&self.handle, Path::new("."))?;
        if !patiently(|| handle.try_lock_shared().is_ok()) {
            tracing::warn!("cannot guard {:?} against cleaners", self.path);
        }
        Ok(Self {
            path: self.path.clone(),
            handle,
            metadata: self.metadata.clone(),
        })
    }

    /// Whether its path still leads to it.
    pub(crate) fn is_in_place(&self) -> bool {
        file_id(&self.path) == Some(FileId::of(&self.metadata))
    }

    /// Identifies the file that `name` leads to now. It goes by the folder's path and not by its
    /// handle, so it notices if the whole folder has been replaced.
    pub(super) fn file_id(&self, name: &str) -> Option<FileId> {
        file_id(&self.path.join(name))
    }

    /// Whether another opening of the folder has locked any of these bytes of the folder itself.
    pub(super) fn is_locked(&self, bytes: Range) -> bool {
        matches!(bytes.lock_mode(&self.handle), Ok(Some(_)))
    }

    /// The names in the folder. The number is limited, since anybody can fill it with files.
    pub(super) fn names(&self) -> Result<impl Iterator<Item = String>> {
        let entries = rustix::fs::Dir::read_from(&self.handle).map_err(|e| self.error(e.into()))?;
        let names = entries.map_while(Result::ok).take(1 << 16);
        Ok(names.map(|entry| entry.file_name().to_string_lossy().into_owned()))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn handle(&self) -> &File {
        &self.handle
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(super) fn error(&self, cause: io::Error) -> Error {
        Error::LockDir {
            path: self.path.clone(),
            cause,
        }
    }

    pub(super) fn file_error(&self, name: &str, cause: io::Error) -> Error {
        Error::LockDir {
            path: self.path.join(name),
            cause,
        }
    }
}

fn file_id(path: &Path) -> Option<FileId> {
    path.symlink_metadata().ok().as_ref().map(FileId::of)
}

fn open_directory(base: impl std::os::fd::AsFd, path: &Path) -> Result<File, Errno> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(base, path, flags, Mode::empty()).map(File::from)
}

fn make_shared_directory(path: &Path) -> io::Result<()> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::NotFound)?;
    std::fs::create_dir_all(parent)?;
    let parent = File::open(parent)?;
    publish(&parent, name, AtFlags::REMOVEDIR, |draft| {
        rustix::fs::mkdirat(&parent, draft, Mode::RWXU)?;
        rustix::fs::fchmod(
            open_directory(&parent, Path::new(draft))?,
            Mode::from_raw_mode(0o1777),
        )
    })
}

/// Has `make` build an entry under a private name, and renames it to `name` unless another process
/// was quicker. Other users thus never find the entry before it has its final permissions.
pub(super) fn publish(
    parent: &File,
    name: &OsStr,
    removal: AtFlags,
    make: impl Fn(&OsStr) -> Result<(), Errno>,
) -> io::Result<()> {
    let draft = format!(".gpu-select-{}", unique_token());
    let mut result = make(draft.as_ref()).and_then(|()| {
        rustix::fs::renameat_with(parent, &draft, parent, name, RenameFlags::NOREPLACE)
    });
    if result.is_err() {
        let _ = rustix::fs::unlinkat(parent, &draft, removal);
    }
    // This file system has no such rename, and a plain one could replace a file that is locked.
    if let Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) = result {
        result = make(name);
    }
    match result {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Repeats `attempt` until it succeeds or [`PATIENCE`] is over.
pub(super) fn patiently(mut attempt: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !attempt() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200).max(started.elapsed() / 8));
    }
    true
}
