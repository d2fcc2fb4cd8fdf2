//! The `gpu-select` command.
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "only `list` works without locks")
)]

mod args;
#[cfg(target_os = "linux")]
mod each;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod signals;
mod table;
mod terminal;
mod units;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use gpu_select::{Error, ErrorKind};

use crate::args::{Action, Cli, List, Mistake};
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
        #[cfg(target_os = "linux")]
        Ok(Action::Run(args)) => run::run(&args)?,
        #[cfg(target_os = "linux")]
        Ok(Action::Each(args)) => return each::run(&args),
        #[cfg(target_os = "linux")]
        Ok(Action::Supervise(args)) => return each::supervisor::run(&args),
        #[cfg(target_os = "linux")]
        Ok(Action::Cancel { pid }) => gpu_select::Selector::new().cancel(pid)?,
        #[cfg(not(target_os = "linux"))]
        Ok(_) => anyhow::bail!(Mistake(
            "GPUs can be locked only on Linux, so only `list` works here".into()
        )),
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
