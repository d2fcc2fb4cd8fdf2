//! Locks between users, in a container and on a full disk.
//! A test shows as ignored where it lacks the privilege.

#[cfg(target_os = "linux")]
mod container;
#[cfg(target_os = "linux")]
mod full_disk;
#[cfg(target_os = "linux")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
mod users;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    users::run_all()
}

#[cfg(not(target_os = "linux"))]
fn main() {}
