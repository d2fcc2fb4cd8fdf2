//! Runs one line of a sweep, and records how its processes ended. It is a process of its own, so it
//! does that even if the sweep has been killed.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{self, DumpableBehavior, Pid};

use super::children::{self, Ended};
use super::lines::Line;
use super::logs;
use crate::args::Supervise;
use crate::signals;
use crate::terminal::say;

/// How long a program's helpers, such as its data loaders, may take to follow it when it ends.
const TIDYING: Duration = Duration::from_secs(2);

/// The command that starts a supervisor.
pub(super) fn command(line: &Line, log: &Path, is_repeat: bool) -> Command {
    // This name leads to the running program even if its file has been replaced by an upgrade.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gpu-select").arg("supervise");
    command.args(is_repeat.then_some("--repeat"));
    command.arg("--").arg(log).arg(line.command());
    command
}

pub(crate) fn run(args: &Supervise) -> Result<ExitCode> {
    children::adopt_orphans();
    signals::note_interrupts();
    let shell = start_shell(args).context("cannot start bash")?;
    signals::forward_interrupts_to(shell);
    let status = wait_for_all(shell);

    // A command that ends after an interrupt has not done its work, whatever its status.
    let succeeded = signals::interrupt().is_none().then(|| status.success());
    logs::end(&args.log, args.line.as_bytes(), args.repeat, succeeded)?;

    // The signal that ends this process must not leave a core file of it.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    if let Some(signal) = signals::interrupt().or(status.signal()) {
        signals::die_of(signal);
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}

fn start_shell(args: &Supervise) -> Result<Pid> {
    let mut script = File::from(memfd_create("line.bash", MemfdFlags::CLOEXEC)?);
    script.write_all(include_bytes!("line.bash"))?;
    script.rewind()?;
    let mut shell = Command::new("bash");
    shell.args(["-s", "--"]).arg(&args.line);
    signals::pass_on_settings(shell.stdin(script).process_group(0));
    Ok(Pid::from_child(&shell.spawn()?))
}

/// Waits for the shell and for what it leaves running, and gives the first failure among them.
/// A daemon, which has started a session of its own, is not waited for.
fn wait_for_all(shell: Pid) -> ExitStatus {
    let mut failure = None;
    let mut note = |orphan: Ended, since_shell: Duration| {
        // A helper has run beside its program for a while and ends with it, often untidily. Work
        // that was put in the background either fails at its start, or outlasts the shell.
        let is_helper = since_shell < TIDYING && orphan.age > 2 * TIDYING;
        let was_told_to_end = matches!(orphan.status.signal(), Some(libc::SIGPIPE | libc::SIGTERM));
        if !(orphan.status.success() || is_helper || (was_told_to_end && since_shell < TIDYING)) {
            say(format_args!(
                "process {}, which the line left running, failed ({})",
                orphan.pid, orphan.status
            ));
            failure.get_or_insert(orphan.status);
        }
    };
    let status = loop {
        match children::wait().expect("the shell is a child") {
            ended if ended.pid == shell => break ended.status,
            orphan => note(orphan, Duration::ZERO),
        }
    };
    let (shell_ended, mut running) = (Instant::now(), None);
    loop {
        while let Some(orphan) = children::reap() {
            note(orphan, shell_ended.elapsed());
        }
        running = running.filter(children::is_in_our_session);
        running = running.or_else(|| children::all().find(children::is_in_our_session));
        if running.is_none() {
            return failure.filter(|_| status.success()).unwrap_or(status);
        }
        std::thread::sleep(children::POLL);
    }
}
