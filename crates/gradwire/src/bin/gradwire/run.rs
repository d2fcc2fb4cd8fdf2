//! `gradwire run`, which sets a few variables and then becomes the command.
//!
//! Each Python that inherits them imports the package's `sitecustomize`, which does the rest.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, ChildStdin, Command, ExitCode, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use gradwire::quantize::Codec;
use rustix::io::{FdFlags, fcntl_setfd};
use tempfile::NamedTempFile;

use crate::{python, terminal};

/// Prints the folder of `gradwire._run` without importing the package, which would load NumPy.
const FIND_FOLDER: &str = "import os, sys; from importlib.util import find_spec; \
    folder = os.path.join(find_spec('gradwire').submodule_search_locations[0], '_run'); \
    os.write(1, os.fsencode(os.path.abspath(folder))); sys.exit(not os.path.isdir(folder))";

const NO_JOB: &str = "gradwire: compressed nothing on this host, since no Python process that \
    the command started here called torch.distributed.init_process_group\n";

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Start it on every host, or in front of srun. It finds each DDP, FSDP2 and HSDP model and its
optimizer, and prints a report at the end. Signals and the exit status are the command's.")]
pub(crate) struct Args {
    /// One codec for all gradients, such as rot2 [default: what suits each one's optimizer]
    #[arg(long, value_name = "C")]
    codec: Option<Codec>,
    /// A launcher such as torchrun, or a script that starts its own ranks
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the command cannot be started, with the status that a shell gives for that.
pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let (python, folder) = python::find(FIND_FOLDER).context(
        "run found no Python with the gradwire package, beside this command or as `python3` on \
         the PATH; activate the job's environment",
    )?;
    let folder = Path::new(OsStr::from_bytes(&folder));
    let boot = folder.join("boot");
    let inherited = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = iter::once(boot.clone()).chain(inherited.iter().flat_map(env::split_paths));
    let paths = env::join_paths(paths)
        .with_context(|| format!("cannot put {} on PYTHONPATH", boot.display()))?;

    let mut notice = NamedTempFile::with_prefix("gradwire-run-")?;
    notice.write_all(NO_JOB.as_bytes())?;
    let _lifeline = watch(&python, folder, notice.path())?;
    let codec = args.codec.map(|codec| codec.to_string());
    let failure = Command::new(&args.command[0])
        .args(&args.command[1..])
        .env("PYTHONPATH", paths)
        .env("GRADWIRE_RUN", boot)
        .env("GRADWIRE_RUN_CODEC", codec.unwrap_or_default())
        .env("GRADWIRE_RUN_NOTICE", notice.path())
        .env("GRADWIRE_RUN_PID", process::id().to_string())
        .exec();
    drop(notice);
    let program = args.command[0].display();
    terminal::say(format_args!("cannot run {program}: {failure}"));
    let is_missing = failure.kind() == io::ErrorKind::NotFound;
    Ok(ExitCode::from(if is_missing { 127 } else { 126 }))
}

/// Leaves a process behind that prints the notice, unless a job removes that before the returned
/// pipe closes. The command inherits the pipe.
fn watch(python: &Path, folder: &Path, notice: &Path) -> Result<ChildStdin> {
    let mut watcher = Command::new(python)
        .args(["-I", "-S"])
        .args([&folder.join("watch.py"), notice])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot start {}", python.display()))?;
    let lifeline = watcher.stdin.take().expect("its input is a pipe");
    let status = watcher.wait()?;
    ensure!(status.success(), "{} failed ({status})", python.display());
    fcntl_setfd(&lifeline, FdFlags::empty())?;
    Ok(lifeline)
}
