//! `cargo xtask gpu-bundle`: a folder that runs the GPU tests and benchmarks without Rust.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::workspace::{self, Package, Target};
use crate::{output, python, run as execute};

const FOLDER: &str = "gpu-bundle";
/// Folders of scripts, and their places in the bundle.
const SCRIPTS: [(&str, &str); 2] = [("scripts/gpu", "scripts"), ("scripts/links", "links")];
/// It uses no GPU, and `ci` runs it.
const CPU_EXAMPLE: &str = "train";
const MAX_BYTES: u64 = 50_000_000;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Bundle only this package
    #[arg(short, long = "package", value_name = "PACKAGE")]
    packages: Vec<String>,
    /// Bundle only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Cargo's profile. `dev` builds sooner, and is enough for tests
    #[arg(long, default_value = "release")]
    profile: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Tests,
    Examples,
    Benches,
    Commands,
    Scripts,
    Python,
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }

    /// Where in the bundle a target of `package` goes, if anywhere.
    fn place(&self, package: &str, target: &Target) -> Option<String> {
        let name = &target.name;
        if target.is("test") && name == "gpu" && self.wants(Part::Tests) {
            Some(format!("tests/{package}"))
        } else if target.is("example") && name != CPU_EXAMPLE && self.wants(Part::Examples) {
            Some(format!("examples/{package}-{name}"))
        } else if target.is("bench") && name.starts_with("gpu_") && self.wants(Part::Benches) {
            Some(format!("benches/{package}-{name}"))
        } else if target.is("bin") && name != "xtask" && self.wants(Part::Commands) {
            Some(format!("bin/{name}"))
        } else {
            None
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let binaries = build(options, &workspace::packages(&options.packages)?)?;
    if Path::new(FOLDER).exists() {
        fs::remove_dir_all(FOLDER)?;
    }
    fs::create_dir(FOLDER)?;
    let contents = tempfile::tempdir_in("target")?;
    let folder = contents.path();
    for part in ["tests", "examples", "benches", "bin", "scripts", "links"] {
        fs::create_dir_all(folder.join(part))?;
    }
    for (binary, place) in binaries {
        execute(
            Command::new("strip")
                .arg("-o")
                .arg(folder.join(place))
                .arg(binary),
        )?;
    }
    if options.wants(Part::Scripts) {
        for (from, to) in SCRIPTS {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                if entry.path().extension() == Some("py".as_ref()) {
                    fs::copy(entry.path(), folder.join(to).join(entry.file_name()))?;
                }
            }
        }
        // The scripts in `links` run under this program's `shaped`.
        execute(
            Command::new("strip")
                .arg("-o")
                .arg(folder.join("bin/xtask"))
                .arg(&*crate::THIS_PROGRAM),
        )?;
    }
    let chosen = |name: &String| python::PACKAGE.ends_with(&format!("/{name}"));
    if options.wants(Part::Python)
        && (options.packages.is_empty() || options.packages.iter().any(chosen))
    {
        add_python_package(&folder.join("python"), &options.profile)?;
    }
    // Most binaries embed the same megabytes of PTX, which compresses tenfold.
    let archive = Path::new(FOLDER).join("contents.tar.gz");
    execute(
        Command::new("tar")
            .arg("-czf")
            .arg(&archive)
            .arg("-C")
            .arg(folder)
            .arg("."),
    )?;
    let script = Path::new(FOLDER).join("run.sh");
    fs::write(&script, include_str!("run.sh"))?;
    fs::set_permissions(script, fs::Permissions::from_mode(0o755))?;

    let total = fs::metadata(archive)?.len();
    println!(
        "{FOLDER} has {} KB. Copy it to a GPU machine, and start its run.sh",
        total / 1000
    );
    ensure!(
        total <= MAX_BYTES,
        "the bundle is over {} MB: choose less with --package or --only",
        MAX_BYTES / 1_000_000
    );
    Ok(())
}

/// The installed package in `site`, with its tests and the example that they run.
fn add_python_package(folder: &Path, profile: &str) -> Result<()> {
    python::install(&folder.join("site"), profile)?;
    let parts = ["tests", "examples"].map(|part| Path::new(python::PACKAGE).join(part));
    execute(Command::new("cp").arg("-R").args(parts).arg(folder))
}

/// A folder with a `libcuda.so` to link against, which the test of `cuda-driver-sys` needs.
fn stand_in_toolkit() -> Result<PathBuf> {
    let toolkit = std::path::absolute("target/stand-in-toolkit")?;
    fs::create_dir_all(toolkit.join("lib64"))?;
    execute(
        Command::new("rustc")
            .args([
                "--edition=2021",
                "--crate-type=cdylib",
                "-Clink-arg=-Wl,-soname,libcuda.so.1",
            ])
            .args(["crates/gpu-device/tests/support/fake_driver.rs", "-o"])
            .arg(toolkit.join("lib64/libcuda.so")),
    )?;
    Ok(toolkit)
}

/// Builds the binaries, and gives each one's path and its place in the bundle.
fn build(options: &Options, packages: &[Package]) -> Result<Vec<(PathBuf, String)>> {
    #[derive(Deserialize)]
    struct Artifact {
        package_id: String,
        target: Target,
        executable: PathBuf,
    }
    let targets = workspace::select(packages, "gpu-features", |target| {
        options.place("", target).is_some()
    });
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let args = [
        "build",
        "--message-format=json-render-diagnostics",
        "--profile",
        &options.profile,
    ];
    let messages = output(
        Command::new("cargo")
            .args(args)
            .args(targets)
            .env("CUDA_LIBRARY_PATH", stand_in_toolkit()?),
    )?;
    let mut binaries = Vec::new();
    for artifact in messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Artifact>(line).ok())
    {
        let package = packages
            .iter()
            .find(|package| package.id == artifact.package_id);
        let package =
            package.with_context(|| format!("{} was built unasked", artifact.package_id))?;
        binaries.extend(
            options
                .place(&package.name, &artifact.target)
                .map(|place| (artifact.executable, place)),
        );
    }
    Ok(binaries)
}
