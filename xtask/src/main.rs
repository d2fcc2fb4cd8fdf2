//! Project automation: `cargo xtask --help`.

mod api;
mod bundle;
mod ci;
mod downstream;
mod features;
mod installs;
mod ptx;
mod python;
mod shaped;
mod systems;
mod tools;
mod wheel;
mod workspace;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::tools::{Group, Tools};

/// Builds and checks gradwire. Tools are fetched into target/tools, or into GRADWIRE_TOOLS.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile kernels/CRATE/*.cu into crates/CRATE/ptx/, and check that no kernel spills
    Ptx(ptx::Options),
    /// Run every check and every test that needs no GPU
    Ci(ci::Options),
    /// Write each library's public interface into tests/api/
    Api(api::Options),
    /// Build the manylinux wheel and the source archive into target/wheels/
    Wheel(wheel::Options),
    /// Install the project in every documented way, outside the checkout, and run what that gives
    Installs(installs::Options),
    /// Make gpu-bundle/, which runs the GPU tests and benchmarks on a machine without Rust
    GpuBundle(bundle::Options),
    /// Run ranks over slow links between network namespaces; by default, the all-reduce benchmark
    Shaped(shaped::Options),
    /// Run a command with the tools and the environment that `ci` gives its tests
    Exec {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

/// This program's file. It is looked up at the start, because a task may make Cargo replace the
/// file, and Linux then reports the running one as deleted.
static THIS_PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::current_exe().expect("/proc is mounted"));

fn main() -> ExitCode {
    LazyLock::force(&THIS_PROGRAM);
    match dispatch(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(task: Task) -> Result<()> {
    // Every path is relative to the root, so that no output names this machine's folders.
    match std::env::var_os("CARGO_MANIFEST_DIR") {
        Some(xtask) => std::env::set_current_dir(Path::new(&xtask).join(".."))?,
        // The GPU bundle carries this program for its shaped links.
        None => ensure!(matches!(task, Task::Shaped(_)), "run this as `cargo xtask`"),
    }
    match task {
        Task::Ptx(options) => ptx::run(&options),
        Task::Ci(options) => ci::run(&options),
        Task::Api(options) => api::run(&options),
        Task::Wheel(options) => wheel::run(&options),
        Task::Installs(options) => installs::run(&options),
        Task::GpuBundle(options) => bundle::run(&options),
        Task::Shaped(options) => shaped::run(&options),
        Task::Exec { command } => run(Tools::fetch(Group::ALL)?
            .command(&command[0])?
            .args(&command[1..])),
    }
}

/// Runs a command to its end, with our terminal.
fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot start {}", describe(command)))?;
    ensure!(status.success(), "{} failed ({status})", describe(command));
    Ok(())
}

/// Runs a command to its end, and gives its standard output.
fn output(command: &mut Command) -> Result<String> {
    let command = command.stderr(std::process::Stdio::inherit());
    let output = command
        .output()
        .with_context(|| format!("cannot start {}", describe(command)))?;
    ensure!(
        output.status.success(),
        "{} failed ({})",
        describe(command),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn describe(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .collect();
    format!("`{}`", words.join(" ".as_ref()).display())
}
