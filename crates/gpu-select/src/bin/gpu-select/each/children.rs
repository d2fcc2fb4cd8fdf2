//! Reaps and ends all that a sweep or one of its lines has started.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use rustix::time::{ClockId, clock_gettime};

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

pub(super) struct Ended {
    pub(super) pid: Pid,
    pub(super) status: ExitStatus,
    /// How long it ran.
    pub(super) age: Duration,
}

/// A child that has ended, if there is one.
pub(super) fn reap() -> Option<Ended> {
    next_to_end(libc::WNOHANG)
}

/// Waits for a child to end, unless there is none.
pub(super) fn wait() -> Option<Ended> {
    next_to_end(0)
}

fn next_to_end(options: libc::c_int) -> Option<Ended> {
    // The child is looked at before it is reaped, while it still has its entry in `/proc`.
    let options = options | libc::WEXITED | libc::WNOWAIT;
    // SAFETY: zero is a valid `siginfo_t`, and the call either fills in its process id or leaves it.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, options);
        Pid::from_raw(info.si_pid())?
    };
    let age = age(pid).unwrap_or_default();
    let (_, status) = process::waitpid(Some(pid), WaitOptions::empty()).ok()??;
    let status = ExitStatus::from_raw(status.as_raw());
    Some(Ended { pid, status, age })
}

fn age(pid: Pid) -> Option<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let started = TICK.mul_f64(stat_field(pid, 22)? as f64);
    let now = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    now.checked_sub(started)
}

/// A field of `/proc/PID/stat`, numbered as in its manual.
fn stat_field(pid: Pid, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The second field is the program's name in parentheses, and may hold anything.
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    fields.nth(number - 3)?.parse().ok()
}

pub(super) fn is_in_our_session(&pid: &Pid) -> bool {
    stat_field(pid, 6) == stat_field(process::getpid(), 6)
}

/// Passes `signal` on to the supervisors' process groups. Kills whatever descends from this process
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
            let killed = all().filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
            if killed.count() == 0 {
                return;
            }
        }
        std::thread::sleep(POLL);
    }
}

/// This process's children. All of `/proc` is read to find them, so only if there are any.
pub(super) fn all() -> impl Iterator<Item = Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let has_any = process::waitid(WaitId::All, peek).is_ok();
    let processes = has_any.then(|| fs::read_dir("/proc").ok()).flatten();
    (processes.into_iter().flatten().flatten())
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|&pid| stat_field(pid, 4) == Some(std::process::id().into()))
}
