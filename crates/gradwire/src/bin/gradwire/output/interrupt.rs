//! Holds back Ctrl-C and its kin until the drafts are removed, and ignores them once the first
//! file is replaced. So the command ends with status 0 exactly when its files are new.

use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Result, ensure};
use libc::c_int;

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: c_int) {
    RECEIVED.store(signal, Ordering::Relaxed);
}

/// From now on these signals only make [`check`] fail.
pub(super) fn defer() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            // A signal that the caller ignores, as `nohup` does, must stay ignored.
            if libc::signal(signal, note as extern "C" fn(c_int) as usize) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
    // SAFETY: no handler is run. A write past `ulimit -f` then fails like any other.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

pub(super) fn check() -> Result<()> {
    ensure!(RECEIVED.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}

/// Dies of the signal that was held back, if any, so that a shell's loop stops too.
pub(crate) fn resume() {
    let signal = RECEIVED.load(Ordering::Relaxed);
    if signal != 0 {
        // SAFETY: no handler is run.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
