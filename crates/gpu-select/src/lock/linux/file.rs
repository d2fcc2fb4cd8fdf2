//! One file of the lock folder: a lock, and a record of who has it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::{Folder, publish};
use super::range::{self, Range};
use crate::lock::record;
use crate::process::FileId;

/// Another user may have put anything under a name. With these flags, opening it follows no link,
/// does not block on a pipe, and does not make a terminal this process's own.
const CAUTIOUS: OFlags = OFlags::NOFOLLOW
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

#[derive(Debug)]
pub(super) struct LockFile {
    file: File,
    /// The metadata at the time when the file was opened.
    metadata: Metadata,
    /// The process that took the lock through this opening.
    locked_by: Option<u32>,
}

impl LockFile {
    /// Opens the file if it exists. This never passes `O_CREAT`, which `fs.protected_regular`
    /// refuses on another user's file in a sticky folder.
    pub(super) fn open(folder: &Folder, name: &str) -> io::Result<Option<Self>> {
        let not_plain =
            || io::Error::other("it is a link or a special file, which its owner must remove");
        let flags = OFlags::RDWR | CAUTIOUS;
        let file = match rustix::fs::openat(folder.handle(), name, flags, Mode::empty()) {
            Ok(descriptor) => File::from(descriptor),
            Err(Errno::NOENT) => return Ok(None),
            Err(Errno::LOOP | Errno::NXIO | Errno::ISDIR) => return Err(not_plain()),
            Err(error) => return Err(error.into()),
        };
        let metadata = file.metadata()?;
        // A hard link could lead to one of the user's own files, which a record would overwrite.
        if !metadata.is_file() || metadata.nlink() > 1 {
            return Err(not_plain());
        }
        Ok(Some(Self {
            file,
            metadata,
            locked_by: None,
        }))
    }

    /// Opens the file, which is first made for all users if it is missing.
    pub(super) fn create(folder: &Folder, name: &str) -> io::Result<Self> {
        if let Some(file) = Self::open(folder, name)? {
            return Ok(file);
        }
        publish(folder.handle(), name.as_ref(), AtFlags::empty(), |draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | CAUTIOUS;
            let for_all = Mode::from_raw_mode(0o666);
            let file = rustix::fs::openat(folder.handle(), draft, flags, for_all)?;
            rustix::fs::fchmod(file, for_all)
        })?;
        Self::open(folder, name)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Like [`create`](Self::create), but gives `None` if something unusable has the name.
    /// That suits numbered files, of which the next serves as well.
    pub(super) fn create_unless_spoilt(folder: &Folder, name: &str) -> io::Result<Option<Self>> {
        match Self::open(folder, name) {
            Ok(None) => Self::create(folder, name).map(Some),
            opened => Ok(opened.ok().flatten()),
        }
    }

    pub(super) fn handle(&self) -> &File {
        &self.file
    }

    pub(super) fn id(&self) -> FileId {
        FileId::of(&self.metadata)
    }

    /// The mode of a lock that is held through another opening of the file.
    pub(super) fn lock_mode(&self) -> io::Result<Option<range::Mode>> {
        Range::WHOLE.lock_mode(&self.file)
    }

    pub(super) fn is_locked(&self) -> io::Result<bool> {
        Ok(self.lock_mode()?.is_some())
    }

    pub(super) fn try_lock(&mut self, mode: range::Mode) -> io::Result<bool> {
        let locked = Range::WHOLE.try_lock(&self.file, mode)?;
        self.locked_by = locked.then(std::process::id);
        Ok(locked)
    }

    pub(super) fn is_locked_by_this_process(&self) -> bool {
        self.locked_by.is_some_and(|pid| pid == std::process::id())
    }

    /// Closes the file, and leaves its lock to any copies of the descriptor.
    pub(super) fn close_locked(mut self) {
        self.locked_by = None;
    }

    /// Whether `name` still leads to this file. A lock on a deleted file excludes nobody.
    pub(super) fn is_at(&self, folder: &Folder, name: &str) -> bool {
        folder.file_id(name) == Some(self.id())
    }

    pub(super) fn read<T: DeserializeOwned>(&self) -> Option<T> {
        // The buffer is larger than the file was when it was opened, since its record may have
        // grown.
        let mut bytes =
            vec![0; self.metadata.len().saturating_add(4096).min(record::LIMIT) as usize];
        let mut read = || {
            let length = self.file.read_at(&mut bytes, 0).ok()?;
            record::parse(&bytes[..length])
        };
        // A read that fails is tried once more, since it may have seen a record that was half
        // written.
        read().or_else(read)
    }

    /// Overwrites before it truncates, so that a reader never finds the file empty.
    pub(super) fn write(&self, record: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.file.write_all_at(&line, 0)?;
        self.file.set_len(line.len() as u64)
    }

    /// Checks that the file can be written. On a full disk a file can still be made and locked.
    pub(super) fn check_room(&self) -> io::Result<()> {
        self.file.write_all_at(b"\n", 0)?;
        self.file.set_len(0)
    }

    /// Sets both times to now, which is the only change that is allowed on another user's file.
    pub(super) fn touch(&self) -> io::Result<()> {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        Ok(rustix::fs::futimens(
            &self.file,
            &Timestamps {
                last_access: now,
                last_modification: now,
            },
        )?)
    }

    /// How far from now it was last written or touched, in either direction, since clocks get set.
    pub(super) fn age(&self) -> Duration {
        let modified = self.metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        modified
            .elapsed()
            .unwrap_or_else(|future| future.duration())
    }
}

impl Drop for LockFile {
    /// Unlocks explicitly, since a forked child's copy of the descriptor would keep the lock.
    /// When that child drops its copy, the parent's lock must stay.
    fn drop(&mut self) {
        if self.is_locked_by_this_process() {
            let _ = Range::WHOLE.unlock(&self.file);
        }
    }
}
