//! The `gradwire` command.

#[cfg(not(target_os = "linux"))]
compile_error!("the `gradwire` command needs Linux; the library builds here with `--lib`");

mod bench;
mod compare;
mod device;
mod distortion;
mod doctor;
mod element;
mod files;
mod host;
mod lossless;
mod output;
mod pack;
mod pieces;
mod probe;
mod python;
mod rendezvous;
mod rewrite;
mod run;
mod terminal;
mod timing;
mod unpack;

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
    /// Start a PyTorch job unedited, and compress what it sends between hosts
    Run(run::Args),
    /// Show each codec's size, error and speed on your gradients
    Compare(compare::Args),
    /// Shrink a file of tensors without loss, to its changes from another, or with a lossy codec
    Pack(pack::Args),
    /// Restore a packed file
    Unpack(unpack::Args),
    /// Measure each codec's speed against the limit of the device's memory
    Bench(bench::Args),
    /// Check the driver, the GPUs, the lock folder and NVIDIA's libraries
    Doctor(doctor::Args),
    /// Measure a job's links and recommend a way to train; start it with torchrun, mpirun or srun
    Probe(probe::Args),
    /// Serve the meeting point of training sites that come and go
    Rendezvous(rendezvous::Args),
}

fn main() -> ExitCode {
    let result = match Cli::try_parse().map(|cli| cli.command) {
        Ok(Command::Run(args)) => match run::run(&args) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Ok(Command::Compare(args)) => compare::run(&args),
        Ok(Command::Pack(args)) => pack::run(&args),
        Ok(Command::Unpack(args)) => unpack::run(&args),
        Ok(Command::Bench(args)) => bench::run(&args),
        Ok(Command::Doctor(args)) => doctor::run(&args),
        Ok(Command::Probe(args)) => probe::run(&args),
        Ok(Command::Rendezvous(args)) => rendezvous::run(&args),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => terminal::printed(help.print()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::interrupt::resume();
            terminal::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
