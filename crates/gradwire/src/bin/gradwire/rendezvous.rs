//! `gradwire rendezvous`, which becomes the Python package's server.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::python;

const MODULE: &str = "gradwire._rendezvous";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where to listen. Any address but loopback needs the variable `GRADWIRE_SECRET`
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:29400")]
    bind: String,
}

/// Returns only if Python cannot be started.
pub(crate) fn run(args: &Args) -> Result<()> {
    let check = format!("import importlib.util as u, {MODULE}; exit(not u.find_spec('torch'))");
    let (python, _) = python::find(&check).context(
        "the rendezvous is PyTorch's, and there is no Python with both torch and gradwire, \
         beside this command or as `python3` on the PATH",
    )?;
    let mut server = python::start(&python);
    let failure = server.args(["-m", MODULE, &args.bind]).exec();
    Err(failure).with_context(|| format!("cannot start {}", python.display()))
}
