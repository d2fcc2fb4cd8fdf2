//! The `gpu-select` command.

mod args;
mod each;
mod signals;
mod table;
mod terminal;
mod units;

use std::ffi::OsStr;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use gpu_select::{Error, ErrorKind, Selector, Wait};

use crate::args::{Action, Cli, List, Mistake, Run};
use crate::terminal::{printed, say};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

fn main() -> ExitCode {
    dispatch().unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(exit_status(&error))
    })
}

fn dispatch() -> Result<ExitCode> {
    match Cli::try_parse().map(|cli| cli.action) {
        Ok(Action::List(args)) => list(&args)?,
        Ok(Action::Run(args)) => run(&args)?,
        Ok(Action::Each(args)) => return each::run(&args),
        Ok(Action::Supervise(args)) => return each::supervisor::run(&args),
        Ok(Action::Cancel { pid }) => Selector::new().cancel(pid)?,
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => printed(help.print())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(args: &List) -> Result<()> {
    let selector = args.filters.selector();
    let mut survey = selector.survey()?;
    loop {
        let table = || table::render(&survey, args.explain);
        let text = match (args.json, args.watch) {
            (true, false) => serde_json::to_string_pretty(&survey)?,
            (true, true) => serde_json::to_string(&survey)?,
            (false, false) => table(),
            (false, true) if io::stdout().is_terminal() => format!("{CLEAR_SCREEN}{}", table()),
            (false, true) => table() + "\n",
        };
        let written = writeln!(io::stdout(), "{text}");
        if written.is_err() || !args.watch {
            return printed(written);
        }
        std::thread::sleep(REFRESH);
        // Each refresh is a new survey. `Survey::requery` would average the load with all earlier
        // refreshes.
        survey = selector.survey()?;
    }
}

fn run(args: &Run) -> Result<()> {
    let (request, program, arguments) = (&args.request, &args.command[0], &args.command[1..]);
    let export = request.export()?;
    let selector = request.selector(
        Wait::Never,
        request.label(|| label(program, arguments.first())),
    );
    let selection = selector.select_with_progress(|shortage| {
        if !request.quiet {
            say(format_args!("waiting: {shortage}"));
        }
    })?;
    if request.verbose {
        say(format_args!("chose {}", selection.reason()));
    }
    let mut command = Command::new(program);
    signals::pass_on_settings(command.args(arguments));
    let Err(error) = selection.exec(&mut command, export);
    // A failed `exec` leaves `SIGPIPE` at the command's setting. It is ignored again, so that
    // printing the error to a closed pipe cannot kill this process and hide its exit status.
    signals::ignore(libc::SIGPIPE);
    Err(error.into())
}

/// Names the program and its script, as in `python train.py`.
/// Options stay out of the lock files, since they may hold secrets.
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
        None if error.is::<Mistake>() => 2,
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
