//! Predicts the time that an all-reduce of 64 MiB of f32 spends on the links between hosts.
//!
//! Nothing is timed. The bytes are those of the schedules of one host's ranks, which share its link.

use anyhow::Result;
use grad_reduce::schedule::{Pace, Recipe, Schedule, Topology};
use grad_reduce::{Levels, Policy, Tensor};

const LEN: usize = 1 << 24;
/// TCP over Ethernet carries 1,448 bytes in a frame of 1,514.
const FRAMING: f64 = 1514.0 / 1448.0;

fn bytes_leaving_a_host(levels: Levels, hosts: usize, ranks_each: usize) -> Result<f64> {
    let recipe = Recipe::new::<f32>(&Policy::default(), &[Tensor::new(&[LEN])])?;
    let recipe = recipe.levels(levels).pace(Pace::new(1).chunk_len(1 << 21));
    let topology = Topology::new((0..hosts * ranks_each).map(|rank| rank / ranks_each));
    let sent = |rank| {
        Ok(Schedule::new(&recipe, &topology, rank)?
            .traffic()
            .between_hosts as f64)
    };
    (0..ranks_each).map(sent).sum()
}

fn main() -> Result<()> {
    println!(
        "| hosts x ranks | MB leaving a host | MB if flat | ms at 1, 10 and 25 Gbit/s | against a ring |"
    );
    println!("| --- | --- | --- | --- | --- |");
    for (hosts, ranks_each) in [(2, 1), (2, 8), (8, 8), (32, 8), (128, 8)] {
        let bytes = bytes_leaving_a_host(Levels::Auto, hosts, ranks_each)?;
        let flat = bytes_leaving_a_host(Levels::Flat, hosts, ranks_each)?;
        // An exact ring passes through each host once, so one rank's messages cross its link.
        let ranks = (hosts * ranks_each) as f64;
        let ring = 2.0 * (ranks - 1.0) / ranks * (4 * LEN) as f64;
        let times = [1.0, 10.0, 25.0].map(|gbit| format!("{:.1}", bytes * FRAMING * 8e-6 / gbit));
        let (times, [sent, flat]) = (times.join(", "), [bytes, flat].map(|bytes| bytes / 1e6));
        println!(
            "| {hosts} x {ranks_each} | {sent:.1} | {flat:.1} | {times} | {:.1}x |",
            ring / bytes
        );
    }
    Ok(())
}
