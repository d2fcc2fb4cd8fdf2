//! The system calls for open-file-description locks.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use libc::{c_int, off_t};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Shared,
    Exclusive,
}

/// The bytes of a file that a lock covers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Range {
    start: off_t,
    len: off_t,
}

impl Range {
    /// To the kernel, a length of zero means all that follows.
    pub(super) const WHOLE: Self = Self::bytes(0, 0);

    pub(super) const fn bytes(start: off_t, len: off_t) -> Self {
        Self { start, len }
    }

    /// The mode of a lock that is held here through another opening of the file.
    pub(super) fn lock_mode(self, file: &File) -> io::Result<Option<Mode>> {
        Ok(match self.fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK)? {
            libc::F_UNLCK => None,
            libc::F_RDLCK => Some(Mode::Shared),
            _ => Some(Mode::Exclusive),
        })
    }

    /// Takes a lock, or returns false if another's is in the way.
    pub(super) fn try_lock(self, file: &File, mode: Mode) -> io::Result<bool> {
        let kind = match mode {
            Mode::Shared => libc::F_RDLCK,
            Mode::Exclusive => libc::F_WRLCK,
        };
        match self.fcntl(file, libc::F_OFD_SETLK, kind) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub(super) fn unlock(self, file: &File) -> io::Result<()> {
        self.fcntl(file, libc::F_OFD_SETLK, libc::F_UNLCK).map(drop)
    }

    fn fcntl(self, file: &File, command: c_int, kind: c_int) -> io::Result<c_int> {
        // SAFETY: `flock` holds only integers, for which zero is valid.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind as libc::c_short;
        (lock.l_start, lock.l_len) = (self.start, self.len);
        // SAFETY: `file` is open, and both commands take a pointer to a `flock` that outlives the call.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock.l_type.into()),
        }
    }
}
