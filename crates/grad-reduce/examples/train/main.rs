//! Trains a small language model on four ranks with plain SGD, once for each way to average the
//! gradients. It tests the claim of Seide and others (2014): that one bit costs almost no accuracy
//! with error feedback, and does without.
//!
//!     cargo run --release -p grad-reduce --example train
//!     cargo build --release -p grad-reduce --example train --features mpi
//!     mpirun -n 4 target/release/examples/train --mpi
//!
//! The text is the start of Newton's Opticks (1730 edition), which is in the public domain. It was
//! transcribed by Project Gutenberg's Distributed Proofreaders.

mod model;

use anyhow::{Result, bail, ensure};
use grad_reduce::{Codec, CpuReducer, Group, Policy, Setup, quantize::Cpu};
use model::{CONTEXT, Model};

const STEPS: usize = 2000;
const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.5;

fn uniform(mut state: u64) -> impl FnMut() -> f32 {
    move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32
    }
}

/// One rank's run. Gives the loss on held-out text, and the bytes that it sent.
fn train(group: Group, policy: Policy) -> Result<(f32, u64)> {
    let text = model::symbols(include_str!("opticks.txt"));
    let (training, held_out) = text.split_at(text.len() / 10 * 9);
    let samples: Vec<_> = training.windows(CONTEXT + 1).collect();
    let mut draw = uniform(1 + group.rank() as u64);
    let (mut model, mut gradient) = (Model::new(uniform(0)), Model::zeros());

    let setup = Setup::new(model::tensors()).policy(policy);
    let mut reducer = CpuReducer::new(&setup, group, &Cpu::new().with_threads(1)?)?;
    for step in 0..STEPS {
        gradient.0.fill(0.0);
        for _ in 0..BATCH {
            let sample = samples[(draw() * (samples.len() - 1) as f32) as usize];
            model.loss(sample, Some(&mut gradient));
        }
        reducer.all_reduce(&mut gradient.0)?;
        let rate = LEARNING_RATE * (1.0 - step as f32 / STEPS as f32);
        model::add(&mut model.0, -rate / BATCH as f32, &gradient.0);
    }

    let samples = held_out.windows(CONTEXT + 1);
    let count = samples.len() as f32;
    let loss: f32 = samples.map(|sample| model.loss(sample, None)).sum();
    let traffic = reducer.traffic();
    Ok((loss / count, traffic.between_hosts + traffic.inside_host))
}

fn compare(prints: bool, run: impl Fn(Policy) -> Result<(f32, u64)>) -> Result<()> {
    let mut losses = Vec::new();
    for (name, policy) in [
        ("exact", Policy::new(Codec::Exact)),
        ("rot4", Policy::new(Codec::Rot4)),
        ("cntk1", Policy::new(Codec::Cntk1)),
        (
            "cntk1, no feedback",
            Policy::new(Codec::Cntk1).error_feedback(false),
        ),
    ] {
        let (loss, bytes) = run(policy)?;
        losses.push(loss);
        let (excess, megabytes) = (100.0 * (loss / losses[0] - 1.0), bytes as f64 / 1e6);
        if prints {
            println!(
                "{name:18}  loss {loss:.4} ({excess:+5.1}%)  {megabytes:5.1} MB sent by a rank"
            );
        }
    }
    ensure!(
        losses[2] < 1.02 * losses[0],
        "one bit with feedback lost over 2%"
    );
    ensure!(
        losses[3] > 1.02 * losses[0],
        "one bit without feedback lost under 2%"
    );
    Ok(())
}

fn on_threads(policy: Policy) -> Result<(f32, u64)> {
    let mut groups = Group::threads(4);
    let first = groups.remove(0);
    std::thread::scope(|scope| {
        for group in groups {
            // If one fails, the first rank gets its error too.
            scope.spawn(move || train(group, policy));
        }
        train(first, policy)
    })
}

#[cfg(feature = "mpi")]
fn on_mpi() -> Result<()> {
    use anyhow::Context;
    use grad_reduce::mpi::{self, traits::Communicator};

    let universe = mpi::initialize().context("MPI was initialised twice")?;
    let world = universe.world();
    compare(world.rank() == 0, |policy| {
        train(Group::mpi(&world)?, policy)
    })
    .inspect_err(|error| {
        eprintln!("{error}");
        world.abort(1)
    })
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => compare(true, on_threads),
        #[cfg(feature = "mpi")]
        Some("--mpi") => on_mpi(),
        Some(_) => bail!("the only option is --mpi, which needs `--features mpi`"),
    }
}
