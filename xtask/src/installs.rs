//! `cargo xtask installs`: the tests that install the project as users do.

use anyhow::Result;

use crate::run as execute;
use crate::tools::Tools;

pub(crate) const TESTS: &str = "tests/test_installs.py";

/// They take PyTorch from the environment that they run in.
pub(crate) fn run() -> Result<()> {
    execute(
        Tools::fetch_torch()?
            .command("pytest")?
            .args(["--verbose", "--durations=0", TESTS]),
    )
}
