//! Full and closed outputs, and Ctrl-C. A full lock folder is in `tests/privileged`.

use std::fs::File;
use std::io::PipeWriter;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;
use crate::{BROKEN, BUSY, MISUSE};

const PRINTERS: [&str; 7] = [
    "list --watch",
    "list",
    "list --json",
    "--help",
    "list --help",
    "run --help",
    "--version",
];

fn full() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

fn closed() -> PipeWriter {
    let (_, writer) = std::io::pipe().unwrap();
    // Another test's child holds the reading end until it starts its program.
    eventually(|| std::io::Write::write(&mut &writer, b"x").is_err());
    writer
}

fn dead_ends() -> [Stdio; 2] {
    [full().into(), closed().into()]
}

/// Starts it as a terminal would, even if the tests were started with `&`.
pub(crate) fn in_foreground(mut command: Command) -> Job {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    Job::start(&mut command)
}

#[track_caller]
fn interrupt(job: Job) {
    job.signal(Signal::INT);
    assert_eq!(job.end().signal(), Some(libc::SIGINT));
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_output_is_one() {
    let machine = Machine::new(&[H100]);
    for arguments in PRINTERS {
        let outcome = Outcome::of(machine.gpu_select(arguments).stdout(closed()));
        assert!(
            outcome.status.success() && outcome.stderr().is_empty(),
            "{outcome:?}"
        );
        Outcome::of(machine.gpu_select(arguments).stdout(full()))
            .fails(BROKEN, "cannot write to standard output: No space left");
    }
}

#[test]
fn the_command_meets_a_full_or_closed_output_as_it_would_alone() {
    let machine = Machine::new(&[H100]);
    let status =
        |output: Stdio| Outcome::of(machine.gpu_select("run -- yes").stdout(output)).status;
    assert_eq!(status(full().into()).code(), Some(1));
    assert_eq!(status(closed().into()).signal(), Some(libc::SIGPIPE));
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn a_message_that_cannot_be_written_changes_no_status() {
    let machine = Machine::new(&[BUSY_H100]);
    for (arguments, status) in [
        ("run --verbose -- true", 0),
        ("run --idle --timeout 50ms -- true", BUSY),
        ("run -- ./missing", 127),
        ("run --wiat", MISUSE),
        ("list --only 7", MISUSE),
    ] {
        for output in dead_ends() {
            let outcome = Outcome::of(machine.gpu_select(arguments).stderr(output));
            assert_eq!(
                outcome.status.code(),
                Some(status),
                "{arguments}: {outcome:?}"
            );
        }
    }
}

#[test]
fn ctrl_c_ends_a_wait_and_gives_up_the_place() {
    let machine = Machine::new(&[H100; 2]);
    let _holder = machine.hold("");
    let mut waiter = in_foreground(machine.gpu_select("run --wait --gpus 2 -- touch ran"));
    assert!(waiter.message().contains("waiting"));
    interrupt(waiter);
    assert_eq!(machine.list("")["queue"], json!([]));
    assert_eq!(machine.choice(""), uuid(1));
    assert!(!machine.path().join("ran").exists());
}

#[test]
fn ctrl_c_goes_to_the_command_and_the_lock_ends_with_it() {
    let machine = Machine::new(&[H100]);
    let start = |script: &str| {
        let mut job = in_foreground(machine.script("", script));
        job.line();
        job
    };
    interrupt(start(Job::SCRIPT));

    let mut saving =
        start("trap 'echo saving; exec cat' INT; echo started; while sleep 0.01; do :; done");
    saving.signal(Signal::INT);
    assert_eq!(saving.line(), "saving");
    machine.run("").fails(BUSY, "locked by one");
    assert!(saving.end().success());
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn ctrl_c_ends_the_sampling_of_either_subcommand() {
    let machine = Machine::new(&[H100]);
    for arguments in ["list --sample 1h", "run --sample 1h -- true"] {
        let job = in_foreground(machine.gpu_select(arguments));
        let maps = format!("/proc/{}/maps", job.child.id());
        eventually(|| {
            std::fs::read_to_string(&maps)
                .unwrap()
                .contains("libnvidia-ml")
        });
        interrupt(job);
    }
    assert_eq!(machine.choice(""), uuid(0));
}
