//! Reaps and ends all that a sweep has started.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::signals;

/// How long interrupted commands have to save their work.
const GRACE: Duration = Duration::from_secs(10);
pub(super) const POLL: Duration = Duration::from_millis(20);

/// Makes this process the parent of any descendant that loses its own, so that none gets away.
pub(super) fn adopt_orphans() {
    let _ = process::set_child_subreaper(Some(process::getpid()));
    // If the caller ignored this signal, the kernel would discard the commands' exit statuses.
    signals::restore_default(libc::SIGCHLD);
}

/// A child that has ended, if there is one.
pub(super) fn reap() -> Option<(Pid, ExitStatus)> {
    let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
    Some((pid, ExitStatus::from_raw(status.as_raw())))
}

/// Passes `signal` on to the commands' process groups. Kills whatever descends from this process
/// after [`GRACE`], or at a second Ctrl-C.
pub(super) fn end_all(groups: impl Iterator<Item = Pid>, signal: Signal) {
    for group in groups {
        let _ = process::kill_process_group(group, signal);
        let _ = process::kill_process_group(group, Signal::CONT);
    }
    let started = Instant::now();
    // This fails once there is no child left.
    while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
        if reaped.is_some() {
            continue;
        }
        if started.elapsed() > GRACE || signals::is_interrupted_again() {
            // The children of those that are killed come to this process, for the next round.
            let killed = children().filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
            if killed.count() == 0 {
                return;
            }
        }
        std::thread::sleep(POLL);
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read(entry.path().join("status")).ok()?;
        let mark = format!("\nPPid:\t{}\n", std::process::id());
        String::from_utf8_lossy(&status)
            .contains(&mark)
            .then_some(pid)
    })
}
