//! Tells processes apart, and finds their ancestors and open files, through `/proc`.

use std::fs::{self, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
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

    /// Whether it has a lock file open. Only root can tell that of another user's process.
    pub(crate) fn has_open(self, file: FileId) -> bool {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid));
        let is_lock = |target: PathBuf| target.extension().is_some_and(|end| end == "lock");
        (descriptors.into_iter().flatten().flatten())
            // Other files are not looked at, since one on a dead network mount would block.
            .filter(|link| fs::read_link(link.path()).is_ok_and(is_lock))
            .any(|link| fs::metadata(link.path()).is_ok_and(|open| FileId::of(&open) == file))
    }
}

/// A file's device and inode, which do not depend on the path to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    pub(crate) fn of(file: &Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

fn namespace() -> Option<PathBuf> {
    fs::read_link("/proc/self/ns/pid").ok()
}

/// Whether this process is outside any container, so that NVML's process ids are those of `/proc`.
pub(crate) fn is_on_host() -> bool {
    namespace().is_some_and(|name| name.as_os_str() == HOST_NAMESPACE)
}

/// Text that no other call gives, in this process or another.
pub(crate) fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}
