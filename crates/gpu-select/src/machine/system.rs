//! The system's memory, which a GPU with unified memory draws on.

/// All of it, and as much as can be had without swapping, in bytes.
pub(super) fn total_and_available() -> Option<(u64, u64)> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |name: &str| {
        let figure = text.lines().find_map(|line| line.strip_prefix(name))?;
        let kib: u64 = figure.trim_end_matches("kB").trim().parse().ok()?;
        kib.checked_mul(1024)
    };
    bytes("MemTotal:").zip(bytes("MemAvailable:"))
}
