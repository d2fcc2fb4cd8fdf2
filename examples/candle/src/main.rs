//! Trains a transformer with candle: first alone, and then on several ranks that share each batch
//! and average their gradients through `grad-reduce`. It fails unless the losses match.

mod averager;
mod model;

use std::thread;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{AdamW, Optimizer};
use grad_reduce::{Codec, Group, Policy};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::averager::Averager;
use crate::model::{CONTEXT, Transformer};

/// The start of Newton's Opticks, which is in the public domain.
const TEXT: &str = include_str!("../../../crates/grad-reduce/examples/train/opticks.txt");
const RANKS: usize = 2;
const BATCH: usize = 32;
const LEARNING_RATE: f64 = 3e-3;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let device = arguments.next().unwrap_or("auto".into());
    let steps = arguments.next().map_or(Ok(300), |steps| steps.parse());
    compare_on(
        &device,
        steps.context("the arguments are [DEVICE [STEPS]]")?,
    )
}

#[cfg(not(feature = "cuda"))]
fn compare_on(choice: &str, steps: usize) -> Result<()> {
    ensure!(
        ["auto", "cpu"].contains(&choice),
        "this build has only the device `cpu`; a GPU needs `--features cuda`"
    );
    compare(&|| Ok(Device::Cpu), steps)
}

/// `choice` is `auto`, `cpu`, `gpu`, `wait`, an index or a UUID.
#[cfg(feature = "cuda")]
fn compare_on(choice: &str, steps: usize) -> Result<()> {
    // The GPU stays locked against other jobs until `chosen` is dropped.
    let chosen = choice.parse::<gradwire::DeviceChoice>()?.open()?;
    println!("{chosen}: {}", chosen.reason());
    let open = || match chosen.gpu() {
        Some(gpu) => Device::new_cuda_with_stream(gpu.info().index()),
        None => Ok(Device::Cpu),
    };
    compare(&open, steps)
}

/// Gives each rank a device of its own.
type OpenDevice<'a> = &'a (dyn Fn() -> candle_core::Result<Device> + Sync);

fn compare(open: OpenDevice, steps: usize) -> Result<()> {
    let alone = train(&open()?, steps, None)?;
    println!("candle alone     loss {:.4}", alone.loss);
    for (codec, tolerance) in [(Codec::Exact, 0.002), (Codec::Rot4, 0.01)] {
        let outcome = train_on_threads(open, steps, Policy::new(codec))?;
        let excess = outcome.loss / alone.loss - 1.0;
        println!(
            "{RANKS} ranks, {codec:5}   loss {:.4} ({:+.2}%)   {:5.1} MB sent by a rank",
            outcome.loss,
            100.0 * excess,
            outcome.bytes_sent as f64 / 1e6
        );
        ensure!(excess.abs() < tolerance, "{codec} changed the loss");
    }
    Ok(())
}

struct Outcome {
    /// On text that was held out.
    loss: f32,
    weights: Vec<f32>,
    bytes_sent: u64,
}

fn train_on_threads(open: OpenDevice, steps: usize, policy: Policy) -> Result<Outcome> {
    let mut outcomes = thread::scope(|scope| {
        let start = |group| scope.spawn(move || train(&open()?, steps, Some((group, policy))));
        let ranks: Vec<_> = Group::threads(RANKS).into_iter().map(start).collect();
        let outcomes = ranks.into_iter().map(|rank| rank.join());
        outcomes
            .map(|outcome| outcome.expect("a rank panicked"))
            .collect::<Result<Vec<_>>>()
    })?;
    let first = outcomes.remove(0);
    ensure!(
        outcomes.iter().all(|other| other.weights == first.weights),
        "the ranks' weights have drifted apart"
    );
    Ok(first)
}

fn train(device: &Device, steps: usize, peers: Option<(Group, Policy)>) -> Result<Outcome> {
    let text = symbols(TEXT);
    let (training, held_out) = text.split_at(text.len() / 10 * 9);
    let samples: Vec<_> = training.windows(CONTEXT + 1).collect();
    let (rank, ranks) = (peers.as_ref()).map_or((0, 1), |(group, _)| (group.rank(), RANKS));

    let (model, parameters) = Transformer::new(device)?;
    let averager = peers
        .map(|(group, policy)| Averager::new(&parameters, device, group, policy))
        .transpose()?;
    let mut optimizer = AdamW::new_lr(parameters.clone(), LEARNING_RATE)?;
    let mut random = StdRng::seed_from_u64(1);
    for step in 0..steps {
        // All ranks draw the same batch, and each takes its part of it.
        let batch = samples.choose_multiple(&mut random, BATCH).copied();
        let part: Vec<_> = batch.skip(rank).step_by(ranks).collect();
        let mut gradients = model.loss(&part)?.backward()?;
        if let Some(averager) = &averager {
            averager.average(&mut gradients)?;
        }
        optimizer.set_learning_rate(LEARNING_RATE * (1.0 - step as f64 / steps as f64));
        optimizer.step(&gradients)?;
    }

    let held_out: Vec<_> = held_out.chunks_exact(CONTEXT + 1).collect();
    let weights = parameters.iter().map(|parameter| parameter.flatten_all());
    let weights = weights.collect::<candle_core::Result<Vec<_>>>()?;
    let traffic = averager.map(|averager| averager.traffic());
    Ok(Outcome {
        loss: model.loss(&held_out)?.to_scalar()?,
        weights: Tensor::cat(&weights, 0)?.to_vec1()?,
        bytes_sent: traffic.map_or(0, |bytes| bytes.between_hosts + bytes.inside_host),
    })
}

/// Numbers the letters from 1, and puts one 0 between words.
fn symbols(text: &str) -> Vec<u32> {
    let words = text.split(|character: char| !character.is_ascii_alphabetic());
    let letters = |word: &str| {
        let numbers = word
            .bytes()
            .map(|byte| byte.to_ascii_lowercase() - b'a' + 1);
        numbers.chain([0]).map(u32::from).collect::<Vec<_>>()
    };
    let words = words.filter(|word| !word.is_empty());
    words.flat_map(letters).collect()
}
