//! `cargo xtask wheel`: the wheel and the source archive of a release.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::python::PACKAGE;
use crate::tools::Tools;
use crate::{output, run as execute};

const FOLDER: &str = "target/wheels";
/// The wheel runs with glibc 2.28 or later.
const GLIBC_MINOR: u32 = 28;
const MAX_BYTES: u64 = 15_000_000;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The processor that the wheel is for. Another than this one needs Rust's target for it
    #[arg(long, default_value = ARCH, value_parser = ["x86_64", "aarch64"])]
    pub(crate) arch: String,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    build(&Tools::fetch_for_wheels()?, options).map(drop)
}

/// Returns the wheel and the source archive.
pub(crate) fn build(tools: &Tools, Options { arch }: &Options) -> Result<[PathBuf; 2]> {
    let (triple, compiler) = (format!("{arch}_unknown_linux_gnu"), zig(arch)?);
    let linker = format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase());
    let policy = format!("manylinux_2_{GLIBC_MINOR}");
    let args = "-m build --no-isolation --wheel --sdist --outdir";
    execute(
        tools
            .command("python")?
            .args(args.split(' '))
            .args([FOLDER, PACKAGE])
            .env("CARGO_BUILD_TARGET", format!("{arch}-unknown-linux-gnu"))
            .env(linker, &compiler)
            .env(format!("CC_{triple}"), &compiler)
            .env("MATURIN_PEP517_ARGS", format!("--compatibility {policy}")),
    )?;

    let stem = format!("{FOLDER}/gradwire-{}", env!("CARGO_PKG_VERSION"));
    let wheel = std::path::absolute(format!("{stem}-cp310-abi3-{policy}_{arch}.whl"))?;
    // A wheel that fails a check must not be left where a release would take it.
    let bytes = check(tools, &wheel).inspect_err(|_| drop(fs::remove_file(&wheel)))?;
    println!("{} has {:.1} MB", wheel.display(), bytes as f64 / 1e6);
    Ok([wheel, std::path::absolute(format!("{stem}.tar.gz"))?])
}

/// Writes a script that compiles C and links for the old glibc, and returns its path.
fn zig(arch: &str) -> Result<PathBuf> {
    let target = format!("{arch}-linux-gnu.2.{GLIBC_MINOR}");
    let script = std::path::absolute(format!("target/zig-cc-{target}"))?;
    let line = format!(r#"exec cargo-zigbuild zig cc -- -target {target} "$@""#);
    fs::create_dir_all("target")?;
    fs::write(&script, format!("#!/bin/sh\n{line}\n"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    Ok(script)
}

/// Returns the wheel's size. Maturin has audited only the extension module, and not the commands.
fn check(tools: &Tools, wheel: &Path) -> Result<u64> {
    let mut audit = tools.command("auditwheel")?;
    let audit = output(audit.args(["show", "--json"]).arg(wheel))?;
    let audit: serde_json::Value = serde_json::from_str(&audit)?;
    let tag = audit["overall_tag"].as_str();
    let tag = tag.context("auditwheel named no platform")?;
    let minor = tag.strip_prefix("manylinux_2_");
    let minor = minor.and_then(|rest| rest.split('_').next()?.parse::<u32>().ok());
    ensure!(
        minor.is_some_and(|minor| minor <= GLIBC_MINOR),
        "the wheel needs {tag}, which is more than glibc 2.{GLIBC_MINOR}"
    );
    let bytes = fs::metadata(wheel)?.len();
    ensure!(
        bytes < MAX_BYTES,
        "the wheel has {bytes} bytes, and must stay under {MAX_BYTES}"
    );
    Ok(bytes)
}
