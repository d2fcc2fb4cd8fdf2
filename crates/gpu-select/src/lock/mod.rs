//! The lock folder, which all users of a host share. Nothing in it is trusted.
//!
//! A lock is an open-file-description lock (`F_OFD_SETLK`). Like `flock`, it passes through `fork`
//! and `exec` and ends with its last descriptor. Unlike `flock`, it can be tested without being
//! taken, so a look never makes another's attempt fail.

mod card;
mod check;
mod file;
mod folder;
mod process;
mod queue;
mod range;
pub(crate) mod record;

pub(crate) use card::{CardState, Lease, card_states};
pub use check::LockDirStatus;
pub(crate) use check::check;
pub(crate) use folder::{Folder, folder_path};
pub use queue::Waiter;
pub(crate) use queue::{Place, Queue};
pub use record::Holder;

pub(crate) const FOLDER_VARIABLE: &str = "GPU_SELECT_LOCK_DIR";
/// Holds the token by which a job knows its own locks.
pub(crate) const JOB_VARIABLE: &str = "GPU_SELECT_JOB";
