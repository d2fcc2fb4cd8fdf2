//! Runs `tests/downstream` as its user would: with Cargo's plain debug profile, and none of our
//! settings.

use std::path::absolute;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::run as execute;

pub(crate) const MANIFEST: &str = "tests/downstream/Cargo.toml";

/// Half of the 2 MiB that Rust gives a thread. The rest is left for the caller's own frames,
/// and for instruction sets that this processor lacks.
const STACK_BYTES: usize = 1 << 20;

pub(crate) fn check() -> Result<()> {
    fs::copy("Cargo.lock", "tests/downstream/Cargo.lock")?;
    let folder = absolute("target/downstream")?;
    execute(
        Command::new("cargo")
            .args(["build", "--quiet", "--manifest-path"])
            .arg(absolute(MANIFEST)?)
            .arg("--target-dir")
            .arg(&folder)
            // Cargo looks for `.cargo/config.toml` from the current folder up.
            .current_dir(env::temp_dir()),
    )?;
    let program = folder.join("debug/downstream");
    execute(Command::new(program).env("RUST_MIN_STACK", STACK_BYTES.to_string()))
}
