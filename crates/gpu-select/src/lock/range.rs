//! The system calls for open-file-description locks.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The bytes of a file that a lock covers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Range {
    Whole,
    Byte(libc::off_t),
}

impl Range {
    /// Whether a lock is held here through another opening of the file.
    pub(super) fn is_locked(self, file: &File) -> io::Result<bool> {
        Ok(self.fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK)
    }

    /// Takes an exclusive lock, or returns false if somebody has one.
    pub(super) fn try_lock(self, file: &File) -> io::Result<bool> {
        match self.fcntl(file, libc::F_OFD_SETLK, libc::F_WRLCK) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub(super) fn lock_shared(self, file: &File) -> io::Result<()> {
        self.fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK).map(drop)
    }

    pub(super) fn unlock(self, file: &File) -> io::Result<()> {
        self.fcntl(file, libc::F_OFD_SETLK, libc::F_UNLCK).map(drop)
    }

    fn fcntl(
        self,
        file: &File,
        command: libc::c_int,
        kind: libc::c_int,
    ) -> io::Result<libc::c_int> {
        // SAFETY: `flock` holds only integers, for which zero is valid.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind as libc::c_short;
        if let Self::Byte(offset) = self {
            (lock.l_start, lock.l_len) = (offset, 1);
        }
        // SAFETY: `file` is open, and both commands take a pointer to a `flock` that outlives the call.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock.l_type.into()),
        }
    }
}
