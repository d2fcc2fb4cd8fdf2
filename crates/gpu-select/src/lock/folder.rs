//! Finds, makes and guards the lock folder.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::file::{LockFile, is_same_file};
use super::process::unique_token;
use crate::{Error, Result};

/// `/run/lock` is closed to users on some systems, and logind empties `/dev/shm` at logout.
const DEFAULT: &str = "/tmp/gpu-select";
pub(super) const TURN: &str = "turn.lock";
/// How long to wait for a lock that is held for a millisecond unless its holder was stopped.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) fn folder_path(explicit: Option<&Path>) -> PathBuf {
    let setting = std::env::var_os(super::FOLDER_VARIABLE).filter(|path| !path.is_empty());
    let path = explicit
        .or(setting.as_deref().map(Path::new))
        .unwrap_or(Path::new(DEFAULT));
    // Taking it apart drops a final slash, with which the kernel would follow a link.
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

/// The right to choose and lock while nobody else does.
#[derive(Debug)]
pub(crate) struct Turn {
    _lock: LockFile,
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

    /// Waits for the turn. Without it the cards' own locks still exclude, so a stopped process or
    /// a spoilt file only costs the order among those who choose at the same instant.
    pub(crate) fn take_turn(&self) -> Option<Turn> {
        let mut lock = LockFile::create(self, TURN).ok()?;
        let taken = patiently(|| lock.try_lock().unwrap_or(false));
        if !taken {
            tracing::warn!(
                "choosing out of turn: {:?} stays locked",
                self.path.join(TURN)
            );
        }
        taken.then_some(Turn { _lock: lock })
    }

    /// Whether its path still leads to it.
    pub(crate) fn is_in_place(&self) -> bool {
        is_same_file(&self.path, &self.metadata)
    }

    /// The names in it, up to a number that only a flood would reach.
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
            open_directory(&parent, draft.as_ref())?,
            Mode::from_raw_mode(0o1777),
        )
    })
}

/// Has `make` build an entry under a private name, and renames it to `name` unless another process
/// was quicker. Nobody thus meets it while the umask still keeps them out.
pub(super) fn publish(
    parent: &File,
    name: &OsStr,
    removal: AtFlags,
    make: impl FnOnce(&str) -> Result<(), Errno>,
) -> io::Result<()> {
    let draft = format!(".gpu-select-{}", unique_token());
    let result = make(&draft).and_then(|()| {
        rustix::fs::renameat_with(parent, &draft, parent, name, RenameFlags::NOREPLACE)
    });
    if result.is_err() {
        let _ = rustix::fs::unlinkat(parent, &draft, removal);
    }
    match result {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn patiently(mut attempt: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !attempt() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200).max(started.elapsed() / 8));
    }
    true
}
