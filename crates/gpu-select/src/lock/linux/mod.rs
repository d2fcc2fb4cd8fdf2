//! The locks, on Linux.
//!
//! A lock is an open-file-description lock (`F_OFD_SETLK`). Like `flock`, it passes through `fork`
//! and `exec` and ends with its last descriptor. Unlike `flock`, it can be tested without being
//! taken, so a look never makes another's attempt fail.

mod cancel;
mod check;
mod file;
mod folder;
mod holders;
mod job;
mod lease;
mod open_files;
mod queue;
mod range;
mod seat;
mod turn;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

pub(crate) use cancel::cancel;
pub(crate) use check::check;
pub(crate) use folder::{Folder, folder_path};
pub(crate) use holders::{claims, has_new_sharer};
pub(crate) use lease::{Lease, enclosing_jobs};
pub(crate) use queue::{Queue, QueueSlot};
pub(crate) use turn::Turn;

pub(crate) const ARE_SUPPORTED: bool = true;

/// The time on a clock that all processes of the host share, and that is never set.
pub(super) fn monotonic_time() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::try_from(now).unwrap_or_default()
}

/// The user database is not asked, since it may be across a network.
pub(super) fn user() -> String {
    std::env::var("USER").unwrap_or_else(|_| format!("uid {}", rustix::process::getuid().as_raw()))
}

/// Text that no other call gives, in this process or another.
fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}
