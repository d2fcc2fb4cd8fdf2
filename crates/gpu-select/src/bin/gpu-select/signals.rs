//! The signal settings that a command inherits, and the signals that end a sweep.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};

use libc::c_int;
use rustix::process::Pid;

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
static FIRST_INTERRUPT: AtomicI32 = AtomicI32::new(0);
static FORWARD_TO_GROUP: AtomicI32 = AtomicI32::new(0);
static INTERRUPTS: AtomicUsize = AtomicUsize::new(0);

/// Rust ignores `SIGPIPE` before `main` starts, so the caller's setting must be read earlier still.
// SAFETY: the loader calls each entry of this section as a C function, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn remember_pipe() {
        PIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    remember_pipe
};

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zero is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) fn ignore(signal: c_int) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

pub(crate) fn restore_default(signal: c_int) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Gives `command` the `SIGPIPE` setting of this process's caller. `Command` would reset it.
pub(crate) fn pass_on_settings(command: &mut Command) {
    if PIPE_WAS_IGNORED.load(Relaxed) {
        let restore = || {
            ignore(libc::SIGPIPE);
            Ok(())
        };
        // SAFETY: the closure only calls `signal`, which is allowed between fork and exec.
        unsafe { command.pre_exec(restore) };
    }
}

/// From now on Ctrl-C and its kin are only noted, unless the caller ignores them as `nohup` does.
pub(crate) fn note_interrupts() {
    extern "C" fn note(signal: c_int) {
        let _ = FIRST_INTERRUPT.compare_exchange(0, signal, Relaxed, Relaxed);
        INTERRUPTS.fetch_add(1, Relaxed);
        forward(signal);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
        if !is_ignored(signal) {
            // SAFETY: the handler only uses atomics and `kill`, which is allowed there.
            unsafe { libc::signal(signal, note as extern "C" fn(c_int) as usize) };
        }
    }
}

/// Passes the noted signals on to a process group, starting with one that has already come.
pub(crate) fn forward_interrupts_to(group: Pid) {
    FORWARD_TO_GROUP.store(group.as_raw_pid(), Relaxed);
    interrupt().into_iter().for_each(forward);
}

fn forward(signal: c_int) {
    if let group @ 1.. = FORWARD_TO_GROUP.load(Relaxed) {
        for signal in [signal, libc::SIGCONT] {
            // SAFETY: the call takes only numbers.
            unsafe { libc::kill(-group, signal) };
        }
    }
}

/// The first signal that was noted.
pub(crate) fn interrupt() -> Option<c_int> {
    Some(FIRST_INTERRUPT.load(Relaxed)).filter(|&signal| signal != 0)
}

pub(crate) fn is_interrupted_again() -> bool {
    INTERRUPTS.load(Relaxed) > 1
}

pub(crate) fn die_of(signal: c_int) {
    restore_default(signal);
    // SAFETY: no handler is run.
    unsafe { libc::raise(signal) };
}
