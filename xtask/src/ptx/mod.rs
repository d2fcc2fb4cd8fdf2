//! `cargo xtask ptx`: compiles `kernels/CRATE/NAME.cu` into `crates/CRATE/ptx/NAME.ptx`.
//!
//! Each line `// variant SUFFIX: A=1 B=float` in a source makes `NAME_SUFFIX.ptx` instead, with
//! those macros defined. Modules are for compute capability 7.0.

#[path = "../../../crates/quantize/src/gpu/ampere.rs"]
mod ampere;
mod assemble;
mod sources;
mod stamp;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, bail, ensure};
use ptx_jit::{Arch, Cache, Compiler, Program, Target};
use rayon::prelude::*;

use self::assemble::{Assembler, Usage};
use self::sources::Module;
use crate::tools::{Group, NVRTC_12, Tools};

const OLDEST: u32 = 70;
/// A fused multiply-add rounds differently from the CPU, and every path must decode to the same bits.
const COMPILER_OPTIONS: [&str; 2] = ["--std=c++17", "--fmad=false"];
/// The card that the kernels are tuned on.
const NEWEST: u32 = 90;
/// Seven thread blocks on a multiprocessor leave too few registers for the code without tensor cores.
const TIGHTEST_BOUND: &str = ".minnctapersm 7";
/// NVRTC recurses deeply on templates.
const STACK_BYTES: usize = 64 << 20;

#[derive(clap::Args, Default)]
pub(crate) struct Options {
    /// Only the modules whose path contains this
    filter: Option<String>,
    /// Change nothing, and fail if a file is stale
    #[arg(long)]
    check: bool,
    /// Compile unchanged modules too, and print each kernel's registers, shared memory and stack
    #[arg(short, long)]
    verbose: bool,
}

impl Options {
    pub(crate) fn check() -> Self {
        Self {
            check: true,
            ..Self::default()
        }
    }
}

struct Built {
    ptx: String,
    warnings: String,
    usage: Vec<(String, Usage)>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut modules = sources::modules()?;
    let mut orphans = sources::orphans(&modules)?;
    if let Some(filter) = &options.filter {
        let matches = |path: &std::path::Path| path.to_string_lossy().contains(filter);
        modules.retain(|module| matches(&module.output) || matches(&module.source));
        orphans.retain(|orphan| matches(orphan));
        ensure!(
            !modules.is_empty() || !orphans.is_empty(),
            "no module matches {filter:?}"
        );
    }

    let count = modules.len();
    if !options.verbose {
        modules.retain(|module| !stamp::is_current(module));
    }

    let mut problems = Vec::new();
    // The variants of a source tend to have the same complaint, which is shown once.
    let mut shown = BTreeSet::new();
    for (module, built) in modules.iter().zip(build_all(&modules)?) {
        let name = module.output.display();
        match built {
            Ok(built) => {
                if !built.warnings.is_empty() && shown.insert(built.warnings.clone()) {
                    eprintln!("{name}:\n{}", built.warnings);
                }
                problems.extend(settle(module, &built, options)?);
            }
            Err(error) if shown.insert(format!("{error:#}")) => {
                problems.push(format!("{name}: {error:#}"))
            }
            Err(_) => {}
        }
    }
    for orphan in orphans {
        if options.check {
            problems.push(format!(
                "{} has no source: run `cargo xtask ptx`",
                orphan.display()
            ));
        } else {
            fs::remove_file(&orphan)?;
            println!("removed {}", orphan.display());
        }
    }
    if !problems.is_empty() {
        bail!("{}", problems.join("\nerror: "));
    }
    println!("{count} modules are up to date, and none spills");
    Ok(())
}

fn build_all(modules: &[Module]) -> Result<Vec<Result<Built>>> {
    if modules.is_empty() {
        return Ok(Vec::new());
    }
    let tools = Tools::fetch(&[Group::PTX])?;
    // SAFETY: the library is from NVIDIA's pinned wheel.
    let compiler = unsafe { Compiler::open(tools.wheel_path(NVRTC_12)) }?;
    let compiler = compiler.with_cache(Cache::new(tools.cache("nvrtc")));
    let assembler = Assembler::new(&tools)?;
    let threads = rayon::ThreadPoolBuilder::new()
        .stack_size(STACK_BYTES)
        .build()?;
    Ok(threads.install(|| {
        modules
            .par_iter()
            .with_max_len(1)
            .map(|module| build(module, &compiler, &assembler))
            .collect()
    }))
}

fn build(module: &Module, compiler: &Compiler, assembler: &Assembler) -> Result<Built> {
    let program = COMPILER_OPTIONS
        .into_iter()
        .fold(Program::from_file(&module.source)?, Program::option);
    let program = module
        .defines
        .iter()
        .fold(program, |program, (name, value)| {
            program.define(name, value)
        });
    let compiled = compiler.compile(&program, Target::Ptx(Arch::sm(OLDEST)))?;
    let ptx = without_target_constants(compiled.ptx())
        .replace(TIGHTEST_BOUND, &format!("//sm_80 {TIGHTEST_BOUND}"));
    let mut usage = Vec::new();
    for (number, ptx) in [(OLDEST, &ptx), (NEWEST, &ampere::for_ampere(&ptx))] {
        let arch = format!("sm_{number}");
        usage.extend(
            assembler
                .usage(ptx, &arch)?
                .into_iter()
                .map(|function| (arch.clone(), function)),
        );
    }
    usage.sort_by(|(_, a), (_, b)| a.function.cmp(&b.function));
    let spills = usage.iter().any(|(_, function)| function.spilled > 0);
    Ok(Built {
        ptx: stamp::with_header(module, &ptx, spills)?,
        warnings: compiled.log().to_owned(),
        usage,
    })
}

/// NVRTC 12.0 defines some forty `nv::target` constants in every module. If a kernel ever used one,
/// `ptxas` would miss it.
fn without_target_constants(ptx: &str) -> String {
    let is_constant = |line: &str| line.starts_with(".global ") && line.contains("2nv6target");
    ptx.trim_end()
        .lines()
        .filter(|line| !is_constant(line))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Writes or checks a module's file, and lists what is wrong with it.
fn settle(module: &Module, built: &Built, options: &Options) -> Result<Vec<String>> {
    let name = module.output.display();
    let mut problems = Vec::new();
    if !fs::read_to_string(&module.output).is_ok_and(|old| old.lines().eq(built.ptx.lines())) {
        if options.check {
            problems.push(format!("{name} is stale: run `cargo xtask ptx`"));
        } else {
            module.output.parent().map(fs::create_dir_all).transpose()?;
            fs::write(&module.output, &built.ptx)
                .with_context(|| format!("cannot write {name}"))?;
            println!("wrote {name}");
        }
    }
    for (
        arch,
        Usage {
            function,
            registers,
            shared,
            stack,
            spilled,
        },
    ) in &built.usage
    {
        if options.verbose {
            let stem = module.output.file_stem().unwrap_or_default().display();
            println!(
                "{arch} {registers:4} registers {shared:6} shared {stack:5} stack  {stem}: {function}"
            );
        }
        if *spilled > 0 {
            problems.push(format!(
                "{name}: `{function}` spills {spilled} bytes on {arch}, with {registers} registers"
            ));
        }
    }
    Ok(problems)
}
