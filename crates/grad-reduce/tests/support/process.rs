//! Runs the current test again, in processes that are its ranks.

use std::process::Command;

const ROLE: &str = "GRAD_REDUCE_TEST_ROLE";

/// What the parent test told this process, if it is a rank.
pub(crate) fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// `launcher` may be empty. A rank that hangs is ended, and fails the test.
pub(crate) fn this_test(launcher: &[&str], role: &str) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", "--kill-after=5", "240"])
        .args(launcher)
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--exact"])
        .arg(std::thread::current().name().unwrap())
        .env(ROLE, role);
    command
}

pub(crate) fn mpirun(ranks: usize, flags: &[&str]) -> Command {
    let ranks = ranks.to_string();
    let usual = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
    ];
    this_test(&[&usual, flags, &["-n", &ranks]].concat(), "rank")
}

/// Runs a command, and checks how many ranks printed `verdict`. Gives whether it succeeded.
pub(crate) fn expect(command: &mut Command, verdict: &str, count: usize) -> bool {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(text.matches(verdict).count(), count, "{text}");
    assert!(
        !matches!(output.status.code(), Some(124) | None),
        "it hung: {text}"
    );
    output.status.success()
}

pub(crate) fn kill_this_process() {
    Command::new("sh")
        .args(["-c", "kill -9 $PPID"])
        .status()
        .unwrap();
}
