//! Why a GPU is left out.

use std::fmt;

use crate::Holder;
use crate::text::size;

/// Why a GPU cannot serve a request.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Rejection {
    /// The card has failed, with the driver's words for it.
    Faulty(String),
    /// Its lock file is not a plain file that this user can open.
    BadLockFile(String),
    /// This process is not allowed to access the device.
    Forbidden,
    /// `CUDA_VISIBLE_DEVICES` leaves it out.
    Hidden,
    /// It is not among the allowed devices.
    NotAllowed,
    /// It is among the excluded devices.
    Excluded,
    /// Its compute mode is "prohibited".
    Prohibited,
    /// It is in MIG mode and has no instance.
    Unpartitioned,
    /// CUDA cannot give one process both whole GPUs and MIG instances, and the other kind serves.
    OtherKind,
    /// The caller is inside a job that holds other GPUs.
    OutsideJob,
    /// Its compute capability is too low.
    #[non_exhaustive]
    TooOld {
        /// The card's.
        capability: (u32, u32),
        /// The least that was asked for.
        needed: (u32, u32),
    },
    /// Even empty, it has too little memory.
    #[non_exhaustive]
    TooSmall {
        /// The memory that jobs can have, in bytes.
        total: u64,
        /// The least that was asked for.
        needed: u64,
    },
    /// An idle card was asked for, and this one cannot list its processes.
    IdlenessUnknown,
    /// Too little of its memory is free.
    #[non_exhaustive]
    LowMemory {
        /// Its free memory, in bytes.
        free: u64,
        /// The least that was asked for.
        needed: u64,
    },
    /// An idle card was asked for, and this one has a process, a load or memory in use.
    NotIdle,
    /// It is in exclusive mode, and another process has it open.
    InExclusiveUse,
    /// Somebody holds its lock.
    Locked(Holder),
    /// It is kept for a waiter who came earlier.
    Reserved(Holder),
}

impl Rejection {
    /// Whether waiting can make it go away.
    pub fn is_temporary(&self) -> bool {
        self.is_outside_use() || matches!(self, Self::Locked(_) | Self::Reserved(_))
    }

    /// Whether the cause is a process that holds no lock.
    pub(crate) fn is_outside_use(&self) -> bool {
        matches!(
            self,
            Self::LowMemory { .. } | Self::NotIdle | Self::InExclusiveUse
        )
    }

    pub(crate) fn is_fault(&self) -> bool {
        matches!(self, Self::Faulty(_) | Self::BadLockFile(_))
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Faulty(reason) => write!(f, "faulty: {reason}"),
            Self::BadLockFile(reason) => f.write_str(reason),
            Self::Forbidden => f.write_str("no permission to access it"),
            Self::Hidden => f.write_str("hidden by CUDA_VISIBLE_DEVICES"),
            Self::NotAllowed => f.write_str("not among the devices asked for"),
            Self::Excluded => f.write_str("excluded"),
            Self::Prohibited => f.write_str("its compute mode is prohibited"),
            Self::Unpartitioned => f.write_str("in MIG mode with no instance"),
            Self::OtherKind => f.write_str("whole GPUs and MIG instances cannot be mixed"),
            Self::OutsideJob => f.write_str("not one of the GPUs of the enclosing job"),
            Self::TooOld {
                capability: (major, minor),
                needed,
            } => {
                write!(
                    f,
                    "capability {major}.{minor}, {}.{} needed",
                    needed.0, needed.1
                )
            }
            Self::TooSmall { total, needed } => {
                write!(f, "{} in all, {} needed", size(*total), size(*needed))
            }
            Self::IdlenessUnknown => f.write_str("not known to be idle: it cannot list processes"),
            Self::LowMemory { free, needed } => {
                write!(f, "{} free, {} needed", size(*free), size(*needed))
            }
            Self::NotIdle => f.write_str("not idle"),
            Self::InExclusiveUse => f.write_str("in exclusive mode and in use"),
            Self::Locked(holder) => write!(f, "locked by {holder}"),
            Self::Reserved(waiter) => write!(f, "kept for {waiter}, who is ahead in the queue"),
        }
    }
}
