//! What the profiler reports.

use std::fmt;
use std::time::Duration;

use crate::MemoryUsage;

/// A [`Profiler`](crate::Profiler)'s report. It displays the 15 longest entries, or 5 with `{:.5}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub(super) entries: Vec<ProfileEntry>,
    pub(super) memory: MemoryUsage,
}

impl Profile {
    /// Every name, longest first.
    pub fn entries(&self) -> &[ProfileEntry] {
        &self.entries
    }

    /// The sum of the entries, which counts nested and concurrent scopes more than once.
    pub fn total(&self) -> Duration {
        self.entries.iter().map(ProfileEntry::time).sum()
    }

    /// The allocator's figures.
    pub fn memory(&self) -> MemoryUsage {
        self.memory
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        writeln!(f, "{:>12} {:>9}  scope", "GPU ms", "calls")?;
        for ProfileEntry { name, calls, time } in
            self.entries.iter().take(f.precision().unwrap_or(15))
        {
            writeln!(f, "{:>12.3} {calls:>9}  {name}", milliseconds(*time))?;
        }
        writeln!(
            f,
            "{:>12.3} {:>9}  all {} scopes",
            milliseconds(self.total()),
            "",
            self.entries.len()
        )?;
        write!(f, "memory: {}", self.memory)
    }
}

/// The scopes of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProfileEntry {
    pub(super) name: &'static str,
    pub(super) calls: u64,
    pub(super) time: Duration,
}

impl ProfileEntry {
    /// The name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// How many scopes had it.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Their time on the GPU.
    pub fn time(&self) -> Duration {
        self.time
    }
}
