//! The lock folder, which all users of a host share. Nothing in it is trusted.
//!
//! A lock is an open-file-description lock (`F_OFD_SETLK`). Like `flock`, it passes through `fork`
//! and `exec` and ends with its last descriptor. Unlike `flock`, it can be tested without being
//! taken, so a look never makes another's attempt fail.

mod cancel;
mod check;
mod claim;
mod file;
mod folder;
mod lease;
mod queue;
mod range;
pub(crate) mod record;
mod seat;
mod turn;

pub(crate) use cancel::cancel;
pub use check::LockDirStatus;
pub(crate) use check::check;
pub(crate) use claim::{Claim, claims, has_new_sharer};
pub(crate) use folder::{Folder, folder_path};
pub(crate) use lease::{Card, Lease, enclosing_jobs};
pub use queue::Waiter;
pub(crate) use queue::{Queue, QueueSlot};
pub(crate) use seat::SHARE_SLOTS;
pub(crate) use turn::Turn;
