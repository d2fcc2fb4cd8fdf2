//! The command line.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use gpu_select::{Count, GpuId, Selector};

use crate::units;

const AFTER_HELP: &str = "\
Locks live in /tmp/gpu-select, or in GPU_SELECT_LOCK_DIR, which must be the same for all users.

Exit status: the command's own, or
  75   the GPUs are busy, or the wait timed out
  69   this machine has no GPU that could serve the request
  125  the driver, a GPU or the lock folder is broken, or a disk is full
  126  the command cannot be run
  127  the command was not found
  2    a mistake on the command line";

/// Share a GPU machine fairly, with no daemon
#[derive(Debug, Parser)]
#[command(name = "gpu-select", version, after_help = AFTER_HELP)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Show the GPUs, who holds them and who waits
    List(List),
    /// Lock the best GPUs and run a command on them
    #[command(after_help = AFTER_HELP)]
    Run(Run),
}

#[derive(Debug, Args)]
pub(crate) struct List {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Also show each GPU's UUID and the terms of its score
    #[arg(long, conflicts_with = "json")]
    pub(crate) explain: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    /// How many GPUs, or `all`
    #[arg(short = 'n', long, value_name = "N", default_value = "1", value_parser = units::count)]
    pub(crate) gpus: Count,
    /// Queue until enough GPUs are free
    #[arg(short, long)]
    pub(crate) wait: bool,
    /// Queue for at most this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub(crate) timeout: Option<Duration>,
    /// How CUDA_VISIBLE_DEVICES names the GPUs
    #[arg(long, value_enum, ignore_case = true, default_value = "uuid")]
    pub(crate) export: Export,
    /// Avoid locked GPUs, but take no lock
    #[arg(long)]
    pub(crate) no_lock: bool,
    /// What others see beside the lock [default: the program and its script]
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,
    /// Say which GPUs were chosen and why
    #[arg(short, long)]
    pub(crate) verbose: bool,
    /// Wait in silence
    #[arg(short, long)]
    pub(crate) quiet: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Choosing")]
pub(crate) struct Filters {
    /// The least free memory on each GPU, such as 20G or 20GiB
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    min_free: Option<u64>,
    /// The least compute capability, such as 8.0
    #[arg(long, value_name = "X.Y", value_parser = units::capability)]
    min_capability: Option<(u32, u32)>,
    /// Only GPUs that nothing is using
    #[arg(long)]
    idle: bool,
    /// Only these GPUs: by their numbers in `list` and nvidia-smi, by UUID, or as cuda:N
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    only: Vec<GpuId>,
    /// Not these GPUs
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    exclude: Vec<GpuId>,
    /// How to rank the GPUs
    #[arg(long, value_enum, ignore_case = true, default_value = "balanced")]
    policy: Policy,
    /// What the balanced policy weighs more
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_name = "WHAT,...",
        value_delimiter = ','
    )]
    prefer: Vec<Preference>,
    /// Average the load over this long first
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    sample: Option<Duration>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum Export {
    Uuid,
    Index,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Policy {
    Balanced,
    FreeShare,
    PeakFlops,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Preference {
    NoSharing,
    Memory,
    LowLoad,
    Speed,
}

impl From<Export> for gpu_select::Export {
    fn from(export: Export) -> Self {
        match export {
            Export::Uuid => Self::Uuid,
            Export::Index => Self::Index,
        }
    }
}

impl Filters {
    pub(crate) fn selector(&self) -> Selector {
        let (major, minor) = self.min_capability.unwrap_or_default();
        let mut selector = Selector::new()
            .min_free(self.min_free.unwrap_or_default())
            .min_capability(major, minor)
            .idle_only(self.idle)
            .sample_for(self.sample.unwrap_or_default())
            .policy(match self.policy {
                Policy::Balanced => gpu_select::Policy::Balanced,
                Policy::FreeShare => gpu_select::Policy::FreeShare,
                Policy::PeakFlops => gpu_select::Policy::PeakFlops,
            });
        for preference in &self.prefer {
            selector = selector.prefer(match preference {
                Preference::NoSharing => gpu_select::Preference::NoSharing,
                Preference::Memory => gpu_select::Preference::Memory,
                Preference::LowLoad => gpu_select::Preference::LowLoad,
                Preference::Speed => gpu_select::Preference::Speed,
            });
        }
        if !self.only.is_empty() {
            selector = selector.only(&self.only);
        }
        selector.exclude(&self.exclude)
    }
}
