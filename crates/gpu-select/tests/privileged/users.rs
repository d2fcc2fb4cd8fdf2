//! The list of tests, and those that switch users.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

use crate::support::*;
use crate::{container, full_disk};

const FIRST_USER: u32 = 65533;
const SECOND_USER: u32 = 65534;

pub(crate) fn run_all() -> ExitCode {
    let can_switch = [FIRST_USER, SECOND_USER].map(|id| {
        Command::new("/bin/sh")
            .args(["-c", ""])
            .uid(id)
            .gid(id)
            .status()
    });
    let can_switch = can_switch.iter().all(Result::is_ok);
    let is_root = rustix::process::geteuid().is_root();
    let trial = |name: &str, possible: bool, test: fn()| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!possible)
    };
    let trials = vec![
        trial(
            "a_folder_that_is_not_writable_is_an_error",
            can_switch || !is_root,
            unwritable_folder,
        ),
        trial(
            "two_users_lock_and_queue_under_umask_077",
            can_switch,
            two_users,
        ),
        trial(
            "a_full_lock_folder_stops_new_jobs_and_no_running_one",
            full_disk::can_mount(),
            full_disk::test,
        ),
        trial(
            "a_share_in_a_container_is_counted_once_from_inside_and_outside",
            container::can_start(),
            container::test,
        ),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A machine with a copy of the command, since others may be unable to reach the build folder.
fn shared_machine() -> Machine {
    let machine = Machine::new(&[H100]);
    let mut install = machine.command("install");
    Outcome::of(install.args(["-m", "755", GPU_SELECT, "gpu-select"])).success();
    machine
}

/// `gpu-select run` under umask 077.
fn run_as(machine: &Machine, user: Option<u32>, options: &str) -> Command {
    let mut command = machine.command("/bin/sh");
    let script = format!(
        "umask 077; exec ./gpu-select run {options} -- sh -c '{}'",
        Job::SCRIPT
    );
    command.args(["-c", &script]).env_remove("USER");
    if let Some(id) = user {
        command.uid(id).gid(id);
    }
    command
}

fn unwritable_folder() {
    let machine = shared_machine();
    std::fs::create_dir(machine.locks()).unwrap();
    set_mode(&machine.locks(), 0o555);
    // Root may write anywhere.
    let user = rustix::process::geteuid().is_root().then_some(SECOND_USER);
    Outcome::of(&mut run_as(&machine, user, "--wait"))
        .fails(125, machine.locks().to_str().unwrap())
        .fails(125, "Permission denied")
        .fails(125, "GPU_SELECT_LOCK_DIR");
}

fn two_users() {
    let machine = shared_machine();
    let start = |user, options| Job::start(&mut run_as(&machine, Some(user), options));
    let mut holder = start(FIRST_USER, "");
    assert_eq!(holder.line(), uuid(0));
    // Each user in turn waits in, and locks, files that the other made.
    for (user, other) in [(SECOND_USER, FIRST_USER), (FIRST_USER, SECOND_USER)] {
        Outcome::of(&mut run_as(&machine, Some(user), "")).fails(75, &format!("by uid {other}"));
        let mut waiter = start(user, "--wait");
        waiter.message();
        let slot = machine.locks().join("waiter-0.lock");
        let touched = || slot.metadata().unwrap().modified().unwrap();
        let joined = touched();
        eventually(|| touched() > joined);
        holder.end();
        assert_eq!(waiter.line(), uuid(0));
        holder = waiter;
    }
}
