//! `gradwire probe`, which checks its arguments and then becomes the Python package's probe.
//!
//! A job's gradients travel through PyTorch's NCCL or gloo, which get another speed out of a link
//! than plain TCP does, and may use InfiniBand. So only PyTorch can measure what a job will see.

mod units;

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::python;

const MODULE: &str = "gradwire._probe";

/// The Python side reads these fields as JSON, into its `Settings`.
#[derive(Debug, clap::Args, Serialize)]
pub(crate) struct Args {
    /// The model's size, such as 124M or 1.5B
    #[arg(long, value_name = "N", value_parser = units::count)]
    parameters: Option<u64>,
    /// How long a step takes with no communication, such as 350ms or 1.2s
    #[arg(long, value_name = "DURATION", value_parser = units::seconds, requires = "parameters")]
    step_time: Option<f64>,
    /// Measure NCCL on each rank's GPU, or gloo on the CPU
    #[arg(long, value_name = "D", default_value = "auto", ignore_case = true)]
    device: Device,
    /// How long to wait for another rank
    #[arg(long, value_name = "DURATION", value_parser = units::seconds, default_value = "2m")]
    timeout: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Device {
    Auto,
    Cpu,
    Gpu,
}

/// Returns only if Python cannot be started.
pub(crate) fn run(args: &Args) -> Result<()> {
    // This looks for PyTorch without importing it, which would take seconds.
    let check = format!(
        "import sys; from importlib.util import find_spec; \
         sys.exit(not (find_spec('torch') and find_spec('{MODULE}')))"
    );
    let (python, _) = python::find(&check).context(
        "probe measures through PyTorch, and found no Python with both torch and gradwire, \
         beside this command or as `python3` on the PATH; activate the job's environment",
    )?;
    let settings = serde_json::to_string(args)?;
    let failure = python::start(&python)
        .args(["-m", MODULE, &settings])
        .exec();
    Err(failure).with_context(|| format!("cannot start {}", python.display()))
}
