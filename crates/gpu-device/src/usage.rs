//! An allocator's figures.

use std::fmt;

/// An [`Allocator`](crate::Allocator)'s figures at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryUsage {
    pub(crate) in_use: u64,
    pub(crate) peak: u64,
    pub(crate) cached: u64,
    pub(crate) cap: Option<u64>,
    pub(crate) free: u64,
    pub(crate) total: u64,
}

impl MemoryUsage {
    /// What its live buffers asked for.
    pub fn in_use_bytes(&self) -> u64 {
        self.in_use
    }

    /// The most that has been in use at once.
    pub fn peak_bytes(&self) -> u64 {
        self.peak
    }

    /// What it holds beyond that, for later requests.
    pub fn cached_bytes(&self) -> u64 {
        self.cached
    }

    /// The most that it lets be in use.
    pub fn cap_bytes(&self) -> Option<u64> {
        self.cap
    }

    /// What no process holds on the GPU.
    pub fn free_bytes(&self) -> u64 {
        self.free
    }

    /// All the GPU's memory.
    pub fn total_bytes(&self) -> u64 {
        self.total
    }
}

impl fmt::Display for MemoryUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in use", mib(self.in_use))?;
        if let Some(cap) = self.cap {
            write!(f, " under a cap of {}", mib(cap))?;
        }
        let [peak, cached, free, total] = [self.peak, self.cached, self.free, self.total].map(mib);
        write!(
            f,
            " (peak {peak}), {cached} cached, {free} free of {total} on the GPU"
        )
    }
}

pub(crate) fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
