//! Noticing that this process is a fork of one that had started the driver.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Windows has no fork.
#[cfg(not(unix))]
pub(crate) fn watch_for_fork() {}

#[cfg(unix)]
pub(crate) fn watch_for_fork() {
    use std::sync::Once;

    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub(crate) fn refuse_fork(operation: &str) -> Result<()> {
    if is_forked() {
        return Err(Error::Forked {
            operation: operation.into(),
        });
    }
    Ok(())
}
