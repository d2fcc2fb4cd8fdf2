//! Why a GPU is left out.

use std::fmt;

use crate::Holder;
use crate::text::size;

/// Why a GPU cannot serve a request.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rejection {
    /// The card has failed.
    #[non_exhaustive]
    Faulty {
        /// The driver's words for it.
        reason: String,
    },
    /// Its lock file is not a plain file that this user can open.
    #[non_exhaustive]
    BadLockFile {
        /// The file, what is wrong with it, and the remedy.
        reason: String,
    },
    /// This process is not allowed to access it.
    Forbidden,
    /// `CUDA_VISIBLE_DEVICES` leaves it out.
    Hidden,
    /// [`Selector::only`](crate::Selector::only) leaves it out.
    NotAskedFor,
    /// [`Selector::exclude`](crate::Selector::exclude) names it.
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
        /// The memory that jobs can have.
        usable_bytes: u64,
        /// The least that was asked for.
        needed_bytes: u64,
    },
    /// An idle card was asked for, and this one cannot list its processes.
    IdlenessUnknown,
    /// Too little of its memory is free.
    #[non_exhaustive]
    LowMemory {
        /// Its free memory.
        free_bytes: u64,
        /// The least that was asked for.
        needed_bytes: u64,
    },
    /// An idle card was asked for, and this one has a process, a load or memory in use.
    NotIdle,
    /// It is in exclusive mode, and another process has it open.
    InExclusiveUse,
    /// Somebody holds it whole, or has a share of it that rules the request out.
    Locked(Holder),
    /// It is reserved for a waiter who came earlier.
    Reserved(Holder),
    /// The jobs that share it leave too little memory.
    #[non_exhaustive]
    NoRoom {
        /// The memory that is neither in use nor reserved.
        room_bytes: u64,
        /// The least that was asked for.
        needed_bytes: u64,
    },
    /// Memory was asked for, and neither NVML, the driver nor the system tells how much is free.
    MemoryUnknown,
    /// A compute capability was asked for, and this card does not report its own.
    CapabilityUnknown,
}

impl Rejection {
    /// Whether waiting can make it go away.
    pub fn is_temporary(&self) -> bool {
        self.is_outside_use()
            || matches!(
                self,
                Self::Locked(_) | Self::Reserved(_) | Self::NoRoom { .. }
            )
    }

    /// Whether the cause is a process that holds no lock.
    pub(crate) fn is_outside_use(&self) -> bool {
        matches!(
            self,
            Self::LowMemory { .. } | Self::NotIdle | Self::InExclusiveUse
        )
    }

    /// Whether it can go away while the card's locks stay as they are.
    pub(crate) fn depends_on_use(&self) -> bool {
        self.is_outside_use() || matches!(self, Self::NoRoom { .. })
    }

    pub(crate) fn is_fault(&self) -> bool {
        matches!(self, Self::Faulty { .. } | Self::BadLockFile { .. })
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Faulty { reason } => write!(f, "faulty: {reason}"),
            Self::BadLockFile { reason } => f.write_str(reason),
            Self::Forbidden => f.write_str("no permission to access it"),
            Self::Hidden => f.write_str("hidden by CUDA_VISIBLE_DEVICES"),
            Self::NotAskedFor => f.write_str("not among the GPUs asked for"),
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
            Self::TooSmall {
                usable_bytes,
                needed_bytes,
            } => {
                write!(
                    f,
                    "{} in all, {} needed",
                    size(*usable_bytes),
                    size(*needed_bytes)
                )
            }
            Self::IdlenessUnknown => f.write_str("not known to be idle: it cannot list processes"),
            Self::LowMemory {
                free_bytes,
                needed_bytes,
            } => {
                write!(
                    f,
                    "{} free, {} needed",
                    size(*free_bytes),
                    size(*needed_bytes)
                )
            }
            Self::NoRoom { room_bytes, needed_bytes } => {
                write!(f, "its sharers leave {}, {} needed", size(*room_bytes), size(*needed_bytes))
            }
            Self::MemoryUnknown => f.write_str(
                "its free memory cannot be checked: install NVML (libnvidia-ml.so.1), or ask for none",
            ),
            Self::CapabilityUnknown => f.write_str("its compute capability cannot be checked"),
            Self::NotIdle => f.write_str("not idle"),
            Self::InExclusiveUse => f.write_str("in exclusive mode and in use"),
            Self::Locked(holder) => write!(f, "locked by {holder}"),
            Self::Reserved(waiter) => write!(f, "reserved for {waiter}, who is ahead in the queue"),
        }
    }
}
