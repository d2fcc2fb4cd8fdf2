//! Why no GPU was chosen.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fmt, io};

use crate::text::counted;
use crate::{Candidate, Rejection};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to survey, choose or lock. [`Error::kind`] sorts it into what a caller can act on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no NVIDIA driver or no GPU, or `CUDA_VISIBLE_DEVICES` hides them all.
    #[error("no GPU: {reason}")]
    #[non_exhaustive]
    NoGpu {
        /// Which of these it is.
        reason: String,
    },
    /// Too few GPUs could ever serve the request, so waiting would not help.
    #[error("{0}")]
    Unsuitable(Shortage),
    /// Too few GPUs are free at the moment.
    #[error("{0}")]
    Busy(Shortage),
    /// Too few GPUs became free in time.
    #[error("gave up after {timeout:?}: {shortage}")]
    #[non_exhaustive]
    TimedOut {
        /// The time that was allowed.
        timeout: Duration,
        /// How things stood at the end.
        shortage: Shortage,
    },
    /// A driver is installed and does not work.
    #[error("cannot {operation}: {reason}")]
    #[non_exhaustive]
    Driver {
        /// What was being done.
        operation: &'static str,
        /// What went wrong, with the remedy where one is known.
        reason: String,
    },
    /// The lock folder, or a file in it, cannot be used.
    #[error(
        "cannot use {path:?} for GPU locks: {cause}; {}, or have all users set \
         GPU_SELECT_LOCK_DIR to another folder",
        lock_dir_remedy(cause)
    )]
    #[non_exhaustive]
    LockDir {
        /// The folder or file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A lock or a share of memory was asked for where [`Selector::CAN_LOCK`](crate::Selector::CAN_LOCK)
    /// is false.
    #[error(
        "GPUs can be locked only on Linux; to choose one without a lock, use `Selector::lock(false)`"
    )]
    LocksUnsupported,
    /// The request makes no sense, on any machine or on this one.
    #[error("{reason}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong with it.
        reason: String,
    },
    /// [`Selection::spawn`](crate::Selection::spawn) or `exec` could not start the command.
    #[error("cannot run {program:?}: {cause}")]
    #[non_exhaustive]
    Exec {
        /// The command's program.
        program: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

fn lock_dir_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "make room on its disk",
        _ => "make the lock folder writable by all users (mode 1777)",
    }
}

/// The classes of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no driver or no visible GPU. A program that can use the CPU should do so.
    NoGpu,
    /// There are GPUs, and the request rules out too many of them for good.
    Unsuitable,
    /// The same request may succeed later.
    Busy,
    /// The driver, a card or the lock folder needs repair.
    Broken,
    /// The caller made a mistake.
    Invalid,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoGpu { .. } => ErrorKind::NoGpu,
            Self::Unsuitable(shortage) if shortage.is_due_to_faults() => ErrorKind::Broken,
            Self::Unsuitable(_) => ErrorKind::Unsuitable,
            Self::Busy(_) | Self::TimedOut { .. } => ErrorKind::Busy,
            Self::Driver { .. } | Self::LockDir { .. } => ErrorKind::Broken,
            Self::Invalid { .. } | Self::Exec { .. } | Self::LocksUnsupported => ErrorKind::Invalid,
        }
    }

    pub(crate) fn no_gpu(reason: impl Into<String>) -> Self {
        Self::NoGpu {
            reason: reason.into(),
        }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid {
            reason: reason.into(),
        }
    }

    pub(crate) fn exec(command: &Command, cause: io::Error) -> Self {
        Self::Exec {
            program: command.get_program().into(),
            cause,
        }
    }

    pub(crate) fn driver(operation: &'static str, reason: impl ToString) -> Self {
        Self::Driver {
            operation,
            reason: reason.to_string(),
        }
    }
}

/// A request that is not met, and what stands in the way on each GPU. It displays as one line.
#[derive(Debug, Clone, PartialEq)]
pub struct Shortage {
    pub(crate) wanted: usize,
    pub(crate) candidates: Vec<Candidate>,
}

impl Shortage {
    /// How many GPUs the request needs.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Every GPU of the machine, with its rejection if it has one.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// How many GPUs would serve if the rejections that `excused` accepts went away.
    fn count_excusing(&self, excused: impl Fn(&Rejection) -> bool) -> usize {
        let serves = |candidate: &&Candidate| candidate.rejection().is_none_or(&excused);
        self.candidates.iter().filter(serves).count()
    }

    fn is_due_to_faults(&self) -> bool {
        self.count_excusing(|why| why.is_temporary() || why.is_fault()) >= self.wanted
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} wanted, ", counted(self.wanted, "GPU"))?;
        let suitable = self.count_excusing(Rejection::is_temporary);
        if suitable < self.wanted {
            write!(f, "{suitable} of {} suitable", self.candidates.len())?;
        } else {
            write!(f, "{} of {suitable} free", self.count_excusing(|_| false))?;
        }
        let mut rejected = self
            .candidates
            .iter()
            .filter_map(|c| Some((c.gpu(), c.rejection()?)));
        rejected.try_for_each(|(gpu, why)| write!(f, "; GPU {}: {why}", gpu.id()))
    }
}
