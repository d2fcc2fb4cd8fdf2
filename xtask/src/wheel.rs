//! `cargo xtask wheel`: the wheel and the source archive of a release.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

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
    // A wheel that fails a check must not be left where a release would take it.
    let drafts = tempfile::tempdir_in("target")?;
    execute(
        tools
            .command("python")?
            .args(args.split(' '))
            .args([drafts.path(), Path::new(PACKAGE)])
            .env("CARGO_BUILD_TARGET", format!("{arch}-unknown-linux-gnu"))
            .env(linker, &compiler)
            .env(format!("CC_{triple}"), &compiler)
            .env("MATURIN_PEP517_ARGS", format!("--compatibility {policy}")),
    )?;

    let ending = format!("-cp310-abi3-{policy}_{arch}.whl");
    let bytes = check(tools, &find(drafts.path(), &ending)?)?;
    fs::create_dir_all(FOLDER)?;
    let keep = |ending: &str| -> Result<PathBuf> {
        let draft = find(drafts.path(), ending)?;
        let path = Path::new(FOLDER).join(draft.strip_prefix(drafts.path())?);
        fs::rename(draft, &path)?;
        Ok(std::path::absolute(path)?)
    };
    let wheel = keep(&ending)?;
    println!("{} has {:.1} MB", wheel.display(), bytes as f64 / 1e6);
    Ok([wheel, keep(".tar.gz")?])
}

/// Finds a built file by the end of its name. The start has Python's spelling of the version, which
/// differs from Cargo's: `0.2.0rc1` for `0.2.0-rc.1`.
fn find(folder: &Path, ending: &str) -> Result<PathBuf> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(ending) {
            return Ok(path);
        }
    }
    bail!("the build made no file whose name ends in {ending}")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_a_release_candidate_are_found() {
        let folder = tempfile::tempdir().unwrap();
        let endings = [".tar.gz", "-cp310-abi3-manylinux_2_28_x86_64.whl"];
        let path = |ending| folder.path().join(format!("gradwire-0.2.0rc1{ending}"));
        for ending in endings {
            assert!(find(folder.path(), ending).is_err());
            fs::write(path(ending), "").unwrap();
            assert_eq!(find(folder.path(), ending).unwrap(), path(ending));
        }
    }
}
