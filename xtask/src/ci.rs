//! `cargo xtask ci`: every check that needs no GPU. To add one, add a line to [`STEPS`].

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use walkdir::WalkDir;

use crate::python::Python;
use crate::tools::{Group, Tools};
use crate::{api, features, installs, ptx, run as execute, shaped, workspace};

type Step = fn(&Options) -> Result<()>;

const STEPS: &[(&str, Step)] = &[
    ("fmt", fmt),
    ("ruff", ruff),
    ("clippy", clippy),
    ("features", |options| features::check(&options.packages)),
    ("doc", doc),
    ("api", |options| api::check(&options.packages)),
    ("ptx", |_| ptx::run(&ptx::Options::check())),
    ("test", test),
    ("libs", libs),
    ("train", train),
    ("mypy", mypy),
    ("pytest", pytest),
    ("hosts", |_| shaped::check_hosts()),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only these steps
    #[arg(value_parser = PossibleValuesParser::new(STEPS.iter().map(|step| step.0)))]
    steps: Vec<String>,
    /// Limit the Cargo steps to this package
    #[arg(short, long = "package", value_name = "PACKAGE")]
    packages: Vec<String>,
}

/// Goes on after a failure, so that one run shows all that is wrong.
pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut summary, mut failed) = (String::new(), Vec::new());
    for &(name, step) in STEPS {
        if !options.steps.is_empty() && !options.steps.iter().any(|chosen| chosen == name) {
            continue;
        }
        eprintln!("== {name}");
        let start = Instant::now();
        let outcome = step(options);
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        summary += &format!(
            "{name:8} {verdict:8} {:6.1} s\n",
            start.elapsed().as_secs_f64()
        );
        if let Err(error) = outcome {
            eprintln!("error: {error:#}");
            failed.push(name);
        }
    }
    eprint!("\n{summary}");
    ensure!(
        failed.is_empty(),
        "repeat what failed with `cargo xtask ci {}`",
        failed.join(" ")
    );
    Ok(())
}

impl Options {
    fn scope(&self, everything: &str) -> Vec<String> {
        if self.packages.is_empty() {
            return vec![everything.to_owned()];
        }
        self.packages
            .iter()
            .map(|name| format!("--package={name}"))
            .collect()
    }
}

/// With every tool, since the build scripts of some features need them.
fn tool(program: &str) -> Result<Command> {
    Tools::fetch(Group::ALL)?.command(program)
}

fn fmt(options: &Options) -> Result<()> {
    execute(
        Command::new("cargo")
            .args(["fmt", "--check"])
            .args(options.scope("--all")),
    )?;
    // The fuzz targets are outside the workspace.
    if options.packages.is_empty() {
        execute(Command::new("cargo").args(["fmt", "--check", "--manifest-path=fuzz/Cargo.toml"]))?;
    }
    Ok(())
}

fn clippy(options: &Options) -> Result<()> {
    let args = [
        "--locked",
        "--all-targets",
        "--all-features",
        "--",
        "--deny=warnings",
    ];
    execute(
        tool("cargo")?
            .arg("clippy")
            .args(options.scope("--workspace"))
            .args(args),
    )
}

fn doc(options: &Options) -> Result<()> {
    let args = ["doc", "--locked", "--no-deps", "--all-features"];
    execute(
        tool("cargo")?
            .args(args)
            .args(options.scope("--workspace"))
            .env("RUSTDOCFLAGS", "--deny=warnings"),
    )
}

/// Without the tools, as these tests must pass with Rust alone.
fn test(options: &Options) -> Result<()> {
    execute(
        Command::new("cargo")
            .args(["test", "--locked", "--no-fail-fast"])
            .args(options.scope("--workspace")),
    )
}

fn libs(options: &Options) -> Result<()> {
    let packages = workspace::packages(&options.packages)?;
    let targets = workspace::select(&packages, "libs-features", |target| {
        target.is("test") && target.name == "libs"
    });
    if targets.is_empty() {
        eprintln!("there are no `libs` tests");
        return Ok(());
    }
    execute(
        tool("cargo")?
            .args(["test", "--locked", "--no-fail-fast"])
            .args(targets)
            .args(["--", "--ignored"]),
    )
}

/// The example fails if one bit with error feedback costs accuracy, or without it does not.
fn train(_: &Options) -> Result<()> {
    let runner = "target.'cfg(all())'.runner='mpirun --allow-run-as-root --oversubscribe -n 4'";
    let args = "run --locked --release --package=grad-reduce --features=mpi --example=train";
    execute(tool("cargo")?.args(args.split(' ')))?;
    execute(
        tool("cargo")?
            .args(args.split(' '))
            .args(["--config", runner, "--", "--mpi"]),
    )
}

fn ruff(_: &Options) -> Result<()> {
    let tools = Tools::fetch(&[Group::LINT])?;
    let checked = execute(tools.command("ruff")?.arg("check"));
    checked.and(execute(tools.command("ruff")?.args(["format", "--check"])))
}

fn mypy(_: &Options) -> Result<()> {
    on_python_files(Tools::fetch_torch()?.command("mypy")?, |path| {
        !is_test(path) && !path.iter().any(|part| part == "tests")
    })
}

/// The bundle runs the tests in `scripts/gpu`, and `cargo xtask installs` its own.
fn pytest(_: &Options) -> Result<()> {
    on_python_files(Python::build()?.command("pytest")?, |path| {
        is_test(path) && !path.starts_with("./scripts/gpu") && !path.ends_with(installs::TESTS)
    })
}

fn is_test(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"test_"))
}

fn on_python_files(mut command: Command, wanted: impl Fn(&Path) -> bool) -> Result<()> {
    let is_ours = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_made = name.starts_with('.') || ["target", "gpu-bundle"].contains(&&*name);
        entry.depth() == 0 || !(is_made || entry.path().join("pyvenv.cfg").exists())
    };
    let mut files: Vec<PathBuf> = Vec::new();
    for entry in WalkDir::new(".")
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_ours)
    {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "py") && wanted(&path) {
            files.push(path);
        }
    }
    execute(command.args(files))
}
