//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use gpu_select::{Count, GpuId, Selector, Wait};

use crate::units;

const AFTER_HELP: &str = "\
Locks live in /tmp/gpu-select, or in GPU_SELECT_LOCK_DIR, which must be the same for all users.
GPU_SELECT_EXPORT=index makes that the default of --export, for programs that cannot read UUIDs.

Exit status: the command's own, or
  75   the GPUs are busy, or the wait timed out
  69   this machine has no GPU that could serve the request
  125  the driver, a GPU or the lock folder is broken, or a disk is full
  126  the command cannot be run
  127  the command was not found
  2    a mistake on the command line";

const AFTER_EACH_HELP: &str = "\
A sweep always waits for its GPUs, and --timeout limits the wait of each command.

Exit status: 0 if every command succeeded, 1 if some failed, and else as for `run`.";

/// A mistake in the options or in a file that they name, which clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Mistake(pub(crate) String);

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
    /// Run each line of a file as a command, as GPUs come free
    #[command(after_help = AFTER_EACH_HELP)]
    Each(Each),
    /// End a waiter of yours
    Cancel {
        /// Its process id, as `list` shows it
        pid: u32,
    },
    // `each` starts this for each of its lines.
    #[command(hide = true)]
    Supervise(Supervise),
}

#[derive(Debug, Args)]
pub(crate) struct List {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Also show each GPU's UUID and the terms of its score
    #[arg(long, conflicts_with = "json")]
    pub(crate) explain: bool,
    /// Refresh every second, until Ctrl-C
    #[arg(long)]
    pub(crate) watch: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) request: Request,
}

#[derive(Debug, Args)]
pub(crate) struct Each {
    /// One bash command a line; blank lines and lines that start with # are skipped
    pub(crate) file: PathBuf,
    /// Skip the commands that have succeeded before
    #[arg(long)]
    pub(crate) resume: bool,
    /// Where the commands' output goes [default: FILE.logs]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) logs: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) request: Request,
}

#[derive(Debug, Args)]
pub(crate) struct Supervise {
    /// The command has succeeded before
    #[arg(long)]
    pub(crate) repeat: bool,
    pub(crate) log: PathBuf,
    pub(crate) line: OsString,
}

// The options that `run` and `each` share. Clap would print a doc comment as their description.
#[derive(Debug, Args)]
pub(crate) struct Request {
    /// How many GPUs, or `all`
    #[arg(short = 'n', long, value_name = "N", default_value = "1", value_parser = units::count)]
    gpus: Count,
    /// Queue until enough GPUs are free
    #[arg(short, long)]
    wait: bool,
    /// Queue for at most this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// How CUDA_VISIBLE_DEVICES names the GPUs [default: uuid]
    #[arg(long, value_enum, ignore_case = true)]
    export: Option<Export>,
    /// Avoid locked GPUs, but take no lock
    #[arg(long)]
    pub(crate) no_lock: bool,
    /// What others see beside the lock [default: the program and its script]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// Say which GPUs were chosen and why
    #[arg(short, long)]
    pub(crate) verbose: bool,
    /// Wait in silence
    #[arg(short, long)]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Choosing")]
pub(crate) struct Filters {
    /// Reserve this much of each GPU, and share the rest with other such jobs
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub(crate) memory: Option<u64>,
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
enum Export {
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

impl Request {
    pub(crate) fn export(&self) -> Result<gpu_select::Export, Mistake> {
        let setting = std::env::var_os("GPU_SELECT_EXPORT").unwrap_or_default();
        let export = match self.export {
            Some(export) => export,
            None if setting.is_empty() => Export::Uuid,
            None => Export::from_str(setting.to_string_lossy().trim(), true).map_err(|_| {
                Mistake(format!(
                    "GPU_SELECT_EXPORT is {setting:?}: give uuid or index"
                ))
            })?,
        };
        Ok(match export {
            Export::Uuid => gpu_select::Export::Uuid,
            Export::Index => gpu_select::Export::Index,
        })
    }

    pub(crate) fn label(&self, default: impl FnOnce() -> String) -> String {
        self.label.clone().unwrap_or_else(default)
    }

    /// `wait` applies where the options give none.
    pub(crate) fn selector(&self, wait: Wait, label: String) -> Selector {
        let wait = match self.timeout {
            Some(timeout) => Wait::For(timeout),
            None if self.wait => Wait::Forever,
            None => wait,
        };
        let selector = self.filters.selector().count(self.gpus).lock(!self.no_lock);
        selector.wait(wait).label(label)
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
        if let Some(bytes) = self.memory {
            selector = selector.memory(bytes);
        }
        if !self.only.is_empty() {
            selector = selector.only(&self.only);
        }
        selector.exclude(&self.exclude)
    }
}
