//! The `gradwire` command.

#![allow(dead_code, reason = "the subcommands that use these helpers follow")]

mod bench;
mod device;
mod terminal;
mod timing;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Compress gradients on the best GPU of this machine, or on its CPU.
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure each codec's speed against the limit of the device's memory
    Bench(bench::Args),
    /// Report which device is used
    Doctor(device::DeviceArg),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Bench(args) => bench::run(&args),
        Command::Doctor(args) => args.open().and_then(terminal::print),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
