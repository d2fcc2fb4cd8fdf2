//! Checks the libraries and their tests for Windows and macOS, where Rust's target is installed.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{output, run as execute};

/// Of the two for Windows one is enough, since no code here tells them apart.
const SYSTEMS: [&[&str]; 2] = [
    &["x86_64-pc-windows-gnu", "x86_64-pc-windows-msvc"],
    &["aarch64-apple-darwin"],
];

/// The same packages and features as the alias `test-portable` has.
const PORTABLE: &str = "--workspace --exclude=xtask --exclude=gradwire-py --exclude=docs \
    --no-default-features \
    --features=gradwire/dynamic-loading,gradwire/cuda-12000,gradwire/threads,gpu-select/cli";

pub(crate) fn check() -> Result<()> {
    let sysroot = output(Command::new("rustc").arg("--print=sysroot"))?;
    let installed = Path::new(sysroot.trim_end()).join("lib/rustlib");
    for targets in SYSTEMS {
        let Some(target) = targets.iter().find(|name| installed.join(name).is_dir()) else {
            eprintln!("not checked; that needs `rustup target add {}`", targets[0]);
            continue;
        };
        execute(
            Command::new("cargo")
                .args([
                    "clippy",
                    "--locked",
                    "--lib",
                    "--bins",
                    "--tests",
                    "--examples",
                ])
                .args(PORTABLE.split_whitespace())
                .args(["--target", target, "--", "--deny=warnings"])
                // For MinGW, clippy reports this of initialisers that are `const` already.
                .arg("--allow=clippy::missing_const_for_thread_local"),
        )?;
    }
    Ok(())
}
