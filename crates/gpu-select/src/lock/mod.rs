//! The lock folder, which all users of a host share. Nothing in it is trusted.
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "no lock is ever read or taken")
)]

mod claim;
pub(crate) mod record;
mod status;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod system;
mod waiter;

pub(crate) use claim::{Card, Claim, SHARE_SLOTS};
pub use status::LockDirStatus;
pub(crate) use system::{
    ARE_SUPPORTED, Folder, Lease, Queue, QueueSlot, Turn, cancel, check, claims, enclosing_jobs,
    folder_path, has_new_sharer,
};
pub use waiter::Waiter;
