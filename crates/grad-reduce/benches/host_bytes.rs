//! Reads the bytes that leave each host in an all-reduce from its interface, and fails unless they
//! are within 5% of `2 (H - 1) / H` packed gradients for `H` hosts.
//!
//! `cargo xtask ci hosts` runs it on hosts with several ranks.

#[path = "../tests/support/data.rs"]
#[allow(dead_code)]
mod data;

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use grad_reduce::mpi::{self, traits::*};
use grad_reduce::quantize::Cpu;
use grad_reduce::{CpuReducer, Group, Setup, Tensor};

const LEN: usize = 1 << 21;
const PACKED: usize = LEN / 1024 * 516;
const STEPS: usize = 3;

/// The bytes that the interface of `cargo xtask shaped` has sent, once every rank has come here.
fn sent(world: &impl Communicator) -> Result<f64> {
    world.barrier();
    let table = fs::read_to_string("/proc/self/net/dev")?;
    world.barrier();
    let row = table
        .lines()
        .find_map(|line| line.trim().strip_prefix("wire:"));
    let bytes = row.and_then(|row| row.split_whitespace().nth(8));
    Ok(bytes
        .context("run this under `cargo xtask shaped`")?
        .parse()?)
}

fn main() -> Result<()> {
    let universe = mpi::initialize().context("MPI was initialised twice")?;
    let (world, cpu) = (universe.world(), Cpu::new().with_threads(1)?);
    let name = fs::read_to_string("/proc/sys/kernel/hostname")?;
    let own: u8 = name.trim().trim_start_matches("host").parse()?;
    let mut all = vec![0; world.size() as usize];
    world.all_gather_into(&own, &mut all[..]);
    let hosts = all.iter().collect::<HashSet<_>>().len() as f64;

    let setup = Setup::new([Tensor::new(&[LEN])]);
    let mut reducer = CpuReducer::new(&setup, Group::mpi(&world)?, &cpu)?;
    let pattern = data::noise(0, LEN);
    let times = |factor: f32| {
        pattern
            .iter()
            .map(|value| value * factor)
            .collect::<Vec<_>>()
    };
    let (before, mean) = (sent(&world)?, times((world.size() - 1) as f32 / 2.0));
    for _ in 0..STEPS {
        let mut values = times(world.rank() as f32);
        reducer.all_reduce(&mut values)?;
        ensure!(data::error(&values, &mean) < 0.024, "the mean is wrong");
    }
    let measured = (sent(&world)? - before) / (STEPS * PACKED) as f64;
    let least = 2.0 * (hosts - 1.0) / hosts;
    if all.iter().position(|&host| host == own) == Some(world.rank() as usize) {
        println!(
            "MPI, host {own} of {all:?}: {measured:.3} packed gradients, where {least:.3} would do"
        );
    }
    ensure!(
        (measured / least - 1.0).abs() < 0.05,
        "host {own} sent {measured} packed gradients"
    );
    Ok(())
}
