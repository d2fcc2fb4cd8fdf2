//! Running a test in a process of its own, since drivers, forks and lost contexts affect a whole one.

use std::process::{Command, Output};

const MARK: &str = "GPU_DEVICE_TEST_CHILD";

/// Runs the current test again in a new process, where `body` is called and `None` returned.
pub(crate) fn output_of(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(MARK).is_some() {
        body();
        return None;
    }
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        thread.name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    prepare(&mut command);
    Some(command.env(MARK, "1").output().unwrap())
}

/// As `output_of`, for a body that must pass with nothing on standard error.
pub(crate) fn isolated(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if let Some(output) = output_of(prepare, body) {
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let passed = output.status.success() && stdout.contains("1 passed") && stderr.is_empty();
        assert!(passed, "{}\n{stdout}\n{stderr}", output.status);
    }
}

/// Forks, and tells whether `check` held in the child.
#[cfg(unix)]
pub(crate) fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `check`, and leaves without returning into the harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit(i32::from(!held.unwrap_or(false)));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}

/// Whether a process ended through `std::process::abort`.
#[allow(dead_code, reason = "only some tests abort")]
pub(crate) fn has_aborted(output: &Output) -> bool {
    #[cfg(unix)]
    return std::os::unix::process::ExitStatusExt::signal(&output.status) == Some(libc::SIGABRT);
    // This is `STATUS_STACK_BUFFER_OVERRUN`, which Windows gives for every fast failure.
    #[cfg(windows)]
    return output.status.code() == Some(0xc000_0409_u32.cast_signed());
}
