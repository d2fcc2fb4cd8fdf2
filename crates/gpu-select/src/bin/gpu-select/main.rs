//! The `gpu-select` command.

mod args;
mod json;
mod table;
mod units;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Context;
use clap::Parser;
use gpu_select::{Error, ErrorKind, Wait};

use crate::args::{Action, Cli, List, Run};

fn main() -> ExitCode {
    let result = match Cli::try_parse().map(|cli| cli.action) {
        Ok(Action::List(args)) => list(&args),
        Ok(Action::Run(args)) => run(&args),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => printed(help.print()),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    say(format_args!("{error:#}"));
    ExitCode::from(exit_status(&error))
}

/// A reader that has seen enough, such as `head`, is no error.
fn printed(result: io::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Unlike `eprintln!`, this lets a waiter outlive its terminal.
fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("gpu-select: {message}\n").as_bytes());
}

fn list(args: &List) -> anyhow::Result<()> {
    let survey = args.filters.selector().survey()?;
    let text = if args.json {
        json::render(&survey)
    } else {
        table::render(&survey, args.explain)
    };
    printed(writeln!(io::stdout(), "{text}"))
}

fn run(args: &Run) -> anyhow::Result<()> {
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let wait = match args.timeout {
        Some(timeout) => Wait::For(timeout),
        None if args.wait => Wait::Forever,
        None => Wait::Never,
    };
    let label = args
        .label
        .clone()
        .unwrap_or_else(|| label(program, arguments.first()));
    let selector = args
        .filters
        .selector()
        .count(args.gpus)
        .lock(!args.no_lock)
        .wait(wait)
        .label(label);
    let selection = selector.select_with_progress(|shortage| {
        if !args.quiet {
            say(format_args!("waiting: {shortage}"));
        }
    })?;
    if args.verbose {
        say(format_args!("chose {}", selection.reason()));
    }
    let Err(error) = selection.exec(Command::new(program).args(arguments), args.export.into());
    // SAFETY: no handler is run. The attempt has made a closed pipe fatal, for the command's sake.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    Err(error.into())
}

/// Such as `python train.py`. Options stay out of the lock files, since they may hold secrets.
fn label(program: &OsStr, argument: Option<impl AsRef<Path>>) -> String {
    let script = argument
        .as_ref()
        .map(AsRef::as_ref)
        .filter(|path| path.is_file());
    let names = [Some(Path::new(program)), script]
        .into_iter()
        .filter_map(|path| path?.file_name());
    names
        .map(OsStr::to_string_lossy)
        .collect::<Vec<_>>()
        .join(" ")
}

/// 69 and 75 are those of `sysexits.h`, and 125 to 127 those of `env` and `timeout`.
fn exit_status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<Error>() {
        Some(Error::Exec { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => 127,
        Some(Error::Exec { .. }) => 126,
        error => match error.map(Error::kind) {
            Some(ErrorKind::Busy) => 75,
            Some(ErrorKind::NoGpu | ErrorKind::Unsuitable) => 69,
            Some(ErrorKind::Invalid) => 2,
            _ => 125,
        },
    }
}
