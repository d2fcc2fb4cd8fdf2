//! Tells processes apart.

use std::fs;
use std::hash::{BuildHasher, RandomState};

/// Text that is the same only while `pid` is the same living process, seen from the same namespace.
pub(super) fn fingerprint(pid: u32) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The program's name comes before the last parenthesis, and may hold anything.
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    let start_time = fields.nth(18)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!(
        "{} {} {start_time}",
        boot.trim(),
        namespace.display()
    ))
}

/// Text that no other call gives, in this process or another.
pub(super) fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}
