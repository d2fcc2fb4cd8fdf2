//! The time from starting `gpu-select run -- true` to its end, beside nvitop's `nvisel` if that is on `PATH`.

#[path = "../tests/support/installed.rs"]
mod installed;

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// The median of `runs` runs after a first, in milliseconds. Each must print what `expected` accepts.
fn median_ms(command: &mut Command, runs: usize, expected: fn(&str) -> bool) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..=runs {
        let started = Instant::now();
        let output = command
            .output()
            .with_context(|| format!("cannot start {command:?}"))?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
        let printed = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success() && expected(printed.trim()),
            "{command:?}: {output:?}"
        );
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[1 + runs / 2])
}

fn main() -> Result<()> {
    let locks = tempfile::tempdir()?;
    let run = |job: &[&str]| {
        let mut command = installed::gpu_select(locks.path());
        command.args(["run", "--"]).args(job);
        command
    };
    median_ms(&mut run(&["printenv", "CUDA_VISIBLE_DEVICES"]), 1, |uuid| {
        uuid.len() == 40
    })?;
    let ours = median_ms(&mut run(&["true"]), 21, str::is_empty)?;
    println!("{:<24}{:>10}{:>8}", "command", "median ms", "ratio");
    println!("{:<24}{ours:>10.1}{:>8.2}", "gpu-select run -- true", 1.0);
    let mut nvisel = Command::new("nvisel");
    match median_ms(nvisel.args(["-n", "1"]), 7, |index| {
        index.parse::<u32>().is_ok()
    }) {
        Ok(peer) => println!("{:<24}{peer:>10.1}{:>8.2}", "nvisel -n 1", peer / ours),
        Err(error) => println!("nvisel was not measured (pip install nvitop): {error:#}"),
    }
    Ok(())
}
