//! `cargo xtask ci`: every check that needs no GPU. To add one, add a line to [`STEPS`].
//!
//! Cargo compiles a crate again for every new set of features, and the set depends on the packages
//! that are named. So the steps name the whole workspace wherever they can, and share their builds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use walkdir::WalkDir;

use crate::python::Python;
use crate::tools::{Group, Tools};
use crate::{api, downstream, features, installs, ptx, run as execute, shaped, systems, workspace};

struct Step {
    name: &'static str,
    check: fn(&Options) -> Result<()>,
    lane: Lane,
}

/// The lanes run at once. Some tests expect an answer within seconds, so the lanes beside them have
/// the lowest priority, and use only the time in which the tests leave a core idle.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Main,
    BesideRust,
    BesidePython,
}

const fn step(lane: Lane, name: &'static str, check: fn(&Options) -> Result<()>) -> Step {
    Step { name, check, lane }
}

const STEPS: &[Step] = &[
    step(Lane::Main, "fmt", fmt),
    step(Lane::Main, "ruff", ruff),
    step(Lane::Main, "clippy", clippy),
    step(Lane::Main, "ptx", |_| ptx::run(&ptx::Options::check())),
    step(Lane::Main, "test", test),
    step(Lane::Main, "libs", libs),
    step(Lane::Main, "train", train),
    step(Lane::Main, "pytest", pytest),
    step(Lane::Main, "hosts", |_| shaped::check_hosts()),
    step(Lane::BesideRust, "features", |on| {
        features::check(&on.packages)
    }),
    step(Lane::BesideRust, "doc", doc),
    step(Lane::BesideRust, "api", |on| api::check(&on.packages)),
    step(Lane::BesideRust, "downstream", |_| downstream::check()),
    step(Lane::BesideRust, "systems", |_| systems::check()),
    step(Lane::BesidePython, "package", |_| Python::build().map(drop)),
    step(Lane::BesidePython, "mypy", mypy),
];

const QUICK: [&str; 5] = ["fmt", "ruff", "clippy", "ptx", "test"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only these steps
    #[arg(value_parser = PossibleValuesParser::new(STEPS.iter().map(|step| step.name)))]
    steps: Vec<String>,
    /// Run only fmt, ruff, clippy, ptx and test, which need neither PyTorch nor namespaces
    #[arg(long, conflicts_with = "steps")]
    quick: bool,
    /// Limit the Cargo steps to this package
    #[arg(short, long = "package", value_name = "PACKAGE")]
    packages: Vec<String>,
}

struct Outcome {
    name: &'static str,
    passed: bool,
    seconds: f64,
}

/// Goes on after a failure, so that one run shows all that is wrong.
pub(crate) fn run(options: &Options) -> Result<()> {
    let start = Instant::now();
    let outcomes: Vec<_> = thread::scope(|scope| {
        let lanes = [Lane::Main, Lane::BesideRust, Lane::BesidePython];
        let lanes = lanes.map(|lane| scope.spawn(move || run_lane(lane, options)));
        let outcomes = lanes.map(|lane| lane.join().expect("a step panicked"));
        outcomes.into_iter().flatten().collect()
    });

    eprintln!();
    for each in &outcomes {
        let verdict = if each.passed { "ok" } else { "FAILED" };
        eprintln!("{:10} {verdict:8} {:6.1} s", each.name, each.seconds);
    }
    eprintln!("{:19} {:6.1} s", "in all", start.elapsed().as_secs_f64());
    let failed = outcomes.iter().filter(|each| !each.passed);
    let failed: Vec<_> = failed.map(|each| each.name).collect();
    ensure!(
        failed.is_empty(),
        "repeat what failed with `cargo xtask ci {}`",
        failed.join(" ")
    );
    Ok(())
}

fn run_lane(lane: Lane, options: &Options) -> Vec<Outcome> {
    if lane != Lane::Main {
        // On Linux this holds for the calling thread, and for the programs that it starts.
        rustix::process::nice(19).expect("a thread may always lower its priority");
    }
    let run_step = |&Step { name, check, .. }: &Step| {
        eprintln!("== {name}");
        let start = Instant::now();
        let result = check(options).inspect_err(|error| eprintln!("error: {name}: {error:#}"));
        Outcome {
            name,
            passed: result.is_ok(),
            seconds: start.elapsed().as_secs_f64(),
        }
    };
    let is_chosen = |step: &&Step| step.lane == lane && options.chooses(step.name);
    STEPS.iter().filter(is_chosen).map(run_step).collect()
}

impl Options {
    fn chooses(&self, step: &str) -> bool {
        if self.quick {
            return QUICK.contains(&step);
        }
        self.steps.is_empty() || self.steps.iter().any(|chosen| chosen == step)
    }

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
    // These are outside the workspace.
    if options.packages.is_empty() {
        for manifest in [
            "fuzz/Cargo.toml",
            "examples/candle/Cargo.toml",
            downstream::MANIFEST,
        ] {
            execute(Command::new("cargo").args(["fmt", "--check", "--manifest-path", manifest]))?;
        }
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
    let is_libs = |target: &workspace::Target| target.is("test") && target.name == "libs";
    let targets = workspace::select(&packages, "libs-features", is_libs);
    if targets.is_empty() {
        eprintln!("there are no `libs` tests");
        return Ok(());
    }
    execute(
        tool("cargo")?
            .args(["test", "--locked", "--no-fail-fast"])
            .args(options.packages.is_empty().then_some("--workspace"))
            .args(targets)
            .args(["--", "--ignored"]),
    )
}

/// The example fails if one bit with error feedback costs accuracy, or without it does not.
fn train(_: &Options) -> Result<()> {
    // The model needs the optimiser, and `--release` would compile every dependency again.
    let optimised = "--config=profile.dev.package.grad-reduce.opt-level=3";
    let example = workspace::build_with_mpi(&["--example=train", optimised])?;
    execute(&mut Tools::fetch(Group::ALL)?.command(&example)?)?;
    let mpirun = ["--allow-run-as-root", "--oversubscribe", "-n", "4"];
    execute(tool("mpirun")?.args(mpirun).arg(example).arg("--mpi"))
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
