//! Tells processes apart, and finds their ancestors, through `/proc`. Without it, none is found.

use std::fs;
use std::path::PathBuf;

/// The kernel gives its first PID namespace this fixed name.
const HOST_NAMESPACE: &str = "pid:[4026531836]";

/// A living process, as this process sees it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    parent: u32,
    /// Clock ticks from the boot to its start. A process that reuses the id has a later one.
    pub(crate) started: u64,
}

impl Process {
    pub(crate) fn find(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The program's name comes before the last parenthesis, and may hold anything.
        let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
        fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
        Some(Self {
            pid,
            parent: fields.next()?.parse().ok()?,
            started: fields.nth(17)?.parse().ok()?,
        })
    }

    /// This process, its parent, and so on.
    pub(crate) fn lineage(self) -> Vec<Self> {
        // Ids may be reused during the walk, which could make it go round for ever.
        const DEEPEST: usize = 256;
        let ancestors = std::iter::successors(Some(self), |child| Self::find(child.parent));
        ancestors.take(DEEPEST).collect()
    }

    /// The id by which it knows itself, which differs from `pid` if it is in a container.
    pub(crate) fn own_pid(self) -> u32 {
        let status = fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        let innermost = ids.and_then(|ids| ids.split_whitespace().next_back()?.parse().ok());
        innermost.unwrap_or(self.pid)
    }

    /// Text that no other process with this id gives, nor this one when seen from another namespace.
    pub(crate) fn fingerprint(self) -> Option<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let (boot, started) = (boot.trim(), self.started);
        Some(format!("{boot} {} {started}", namespace()?.display()))
    }
}

/// A file's device and inode, which do not depend on the path to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileId(pub(crate) u64, pub(crate) u64);

fn namespace() -> Option<PathBuf> {
    fs::read_link("/proc/self/ns/pid").ok()
}

/// Whether this process is outside any container, so that NVML's process ids are those of `/proc`.
pub(crate) fn is_on_host() -> bool {
    namespace().is_some_and(|name| name.as_os_str() == HOST_NAMESPACE)
}
