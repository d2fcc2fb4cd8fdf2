//! `cargo xtask installs`: the tests that install the project as users do.

use std::env::consts::ARCH;

use anyhow::Result;

use crate::tools::Tools;
use crate::{run as execute, wheel};

pub(crate) const TESTS: &str = "tests/test_installs.py";

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Run only the tests that pytest's `-k` picks by this, such as `wheel`
    #[arg(default_value = "")]
    filter: String,
    #[command(flatten)]
    wheel: wheel::Options,
}

/// The tests take PyTorch from the environment that they run in.
pub(crate) fn run(options: &Options) -> Result<()> {
    let installers = Tools::fetch_for_wheels()?;
    let [wheel, archive] = wheel::build(&installers, &options.wheel)?;
    let emulated = format!("{TESTS}::test_the_wheel_of_another_processor_under_emulation");
    let tests: &[&str] = match &*options.wheel.arch {
        ARCH => &[TESTS, "--deselect", &emulated],
        _ => &[&emulated],
    };
    execute(
        Tools::fetch_torch()?
            .command("pytest")?
            .args(["--verbose", "--durations=0", "-k", &options.filter])
            .args(tests)
            .env("TEST_WHEEL", wheel)
            .env("TEST_SOURCE_ARCHIVE", archive)
            .env("TEST_INSTALLERS", installers.programs()),
    )
}
