//! The all-reduce against `MPI_Allreduce`, on 64 MiB of f32, with one coding thread for each rank.
//!
//! `cargo xtask shaped` runs it over shaped links, and `mpirun` over real ones.

#[path = "../tests/support/data.rs"]
#[allow(dead_code)]
mod data;

use std::io;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use grad_reduce::mpi::{self, collective::SystemOperation, traits::*};
use grad_reduce::quantize::Cpu;
use grad_reduce::{Codec, CpuReducer, Group, Policy, Setup, Tensor, Transport};

const LEN: usize = 1 << 24;

/// Codecs, each with the most squared error that its two stages may add.
const CODECS: [(Codec, f64); 6] = [
    (Codec::Exact, 1e-12),
    (Codec::Rot8, 0.0002),
    (Codec::Rot4, 0.024),
    (Codec::Rot2, 0.3),
    (Codec::Rot1, 1.5),
    (Codec::Cntk1, 0.7),
];

/// The best time of the slowest rank, in ms, over three runs at least and about two seconds.
fn best(world: &impl Communicator, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    while times.len() < 3 || times.iter().sum::<f64>() < 2000.0 {
        world.barrier();
        let began = Instant::now();
        run()?;
        let (own, mut slowest) = (began.elapsed().as_secs_f64() * 1e3, 0.0);
        world.all_reduce_into(&own, &mut slowest, SystemOperation::max());
        times.push(slowest);
    }
    Ok(times.into_iter().fold(f64::INFINITY, f64::min))
}

/// Gives a rank its own bytes in place of the others', so that its codings can be timed alone.
struct Echo;

impl Transport for Echo {
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()> {
        for ((_, sent), (_, received)) in sends.iter().zip(receives) {
            received.copy_from_slice(sent);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let universe = mpi::initialize().context("MPI was initialised twice")?;
    let (world, cpu) = (universe.world(), Cpu::new().with_threads(1)?);
    let (ranks, prints) = (world.size(), world.rank() == 0);
    let mbit: f64 = std::env::var("SHAPED_MBIT").map_or(Ok(0.0), |text| text.parse())?;

    let (input, mut exact) = (data::noise(world.rank() as u64, LEN), vec![0.0_f32; LEN]);
    let baseline = best(&world, || {
        world.all_reduce_into(&input[..], &mut exact[..], SystemOperation::sum());
        Ok(())
    })?;
    exact.iter_mut().for_each(|sum| *sum /= ranks as f32);
    if prints {
        let link = if mbit > 0.0 {
            format!("{mbit} Mbit/s")
        } else {
            "unshaped".into()
        };
        println!("\n{ranks} ranks, {link}: MPI_Allreduce takes {baseline:.1} ms");
        println!("codec  MB sent  coding ms  wire ms   all ms  over MPI  over exact");
    }

    let mut uncompressed = None;
    for (codec, most_error) in CODECS {
        let setup = Setup::new([Tensor::new(&[LEN])]).policy(Policy::new(codec));
        let mut reducer = CpuReducer::new(&setup, Group::mpi(&world)?, &cpu)?;
        let mut values = input.clone();
        reducer.all_reduce(&mut values)?;
        let (error, traffic) = (data::error(&values, &exact), reducer.traffic());
        let sent = (traffic.between_hosts + traffic.inside_host) as f64;
        ensure!(error < most_error, "{codec} has an error of {error}");
        let all = best(&world, || Ok(reducer.all_reduce(&mut values)?))?;
        let mut alone = CpuReducer::new(&setup, Group::over(Echo, 0, ranks as usize)?, &cpu)?;
        let coding = best(&world, || Ok(alone.all_reduce(&mut values)?))?;
        // TCP over Ethernet carries 1,448 bytes in a frame of 1,514.
        let wire = if mbit > 0.0 {
            sent * 8e-3 / mbit * 1514.0 / 1448.0
        } else {
            0.0
        };
        let speedups = [baseline, *uncompressed.get_or_insert(all)].map(|time| time / all);
        if prints {
            println!(
                "{codec:6} {:7.2} {coding:10.1} {wire:8.1} {all:8.1} {:8.2}x {:10.2}x",
                sent / 1e6,
                speedups[0],
                speedups[1]
            );
        }
    }
    Ok(())
}
