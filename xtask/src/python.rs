//! Builds the Python package, and runs commands that can import it and PyTorch.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;

use crate::run as execute;
use crate::tools::{Group, Tools};

pub(crate) const PACKAGE: &str = "crates/gradwire-py";

static IS_INSTALLED: Mutex<bool> = Mutex::new(false);

/// Installs the package into `folder` with pip, as a user would, but with the pinned maturin and
/// without the commands, which Cargo's tests build.
pub(crate) fn install(folder: &Path, profile: &str) -> Result<()> {
    let args = "-m pip install --quiet --disable-pip-version-check --no-build-isolation \
                --no-deps --no-compile --upgrade --target";
    execute(
        Tools::fetch(&[Group::TEST])?
            .command("python")?
            .args(args.split(' '))
            .args([folder, &Path::new(".").join(PACKAGE)])
            .env("GRADWIRE_BUILD_COMMANDS", "0")
            .env("MATURIN_PEP517_ARGS", format!("--profile {profile}")),
    )
}

/// PyTorch's environment, with this checkout's package beside it: checkouts may share the tools.
pub(crate) struct Python {
    tools: Tools,
    package: PathBuf,
}

impl Python {
    pub(crate) fn build() -> Result<Self> {
        let package = std::path::absolute("target/python")?;
        let tools = Tools::fetch_torch()?;
        // Several steps of one `ci` need the package, and pip takes seconds even if it is built.
        let mut is_installed = IS_INSTALLED.lock().expect("an installation panicked");
        if !*is_installed {
            install(&package, "release")?;
            *is_installed = true;
        }
        Ok(Self { tools, package })
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.tools.command(program)?;
        command.env("PYTHONPATH", &self.package);
        Ok(command)
    }
}
