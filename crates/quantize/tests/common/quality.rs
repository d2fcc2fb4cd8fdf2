//! Every encoder has the reference's error, and no bias, on inputs that are hard for a rotation.

use std::sync::LazyLock;

use quantize::{Cpu, Layout};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StudentT;
use safetensors::SafeTensors;

use super::data::{ROTATED, by_rows, error, gaussian, uneven_rows};
use super::path::{Engine, Path};
use super::stored::read;

const BLOCK: usize = 1024;
const LEN: usize = 12 * BLOCK;
const ROW: usize = 768;
const ERROR_LIMITS: [f64; ROTATED.len()] = [0.60, 0.14, 0.04, 0.012, 0.003_7, 0.001_1, 0.000_12];

/// A name, values, and whether they are packed with row scales.
type Input = (&'static str, Vec<f32>, bool);

static INPUTS: LazyLock<Vec<Input>> = LazyLock::new(|| {
    let heavy = SmallRng::seed_from_u64(1).sample_iter(StudentT::new(2.0_f32).unwrap());
    let every = |gap: usize, floor: f32| -> Vec<f32> {
        let values = gaussian::<f32>(2, LEN, 1.0).into_iter().enumerate();
        let value = |(i, value): (usize, f32)| match i % gap {
            0 => value + value.signum(),
            _ => value * floor,
        };
        values.map(value).collect()
    };
    // Parts of the gradients of distilgpt2, from the sample of `gradwire compare`.
    let file = SafeTensors::deserialize(include_bytes!("../data/distilgpt2.safetensors")).unwrap();
    let real = |name| read::<f32>(&file, name)[..LEN].to_vec();
    vec![
        ("Gaussian", gaussian(0, LEN, 1.0), false),
        ("heavy-tailed", heavy.take(LEN).collect(), false),
        ("1% dense", every(101, 0.0), false),
        ("one spike a block", every(1025, 0.0), false),
        ("a spike over a low floor", every(1025, 1e-3), false),
        ("a constant", vec![0.3; LEN], false),
        ("dense", real("dense"), false),
        ("embedding", real("embedding"), false),
        ("uneven rows", uneven_rows(3, [LEN / ROW, ROW], 1.0), true),
    ]
});

/// Packs copies of an input as one tensor. Each block has signs of its own, as with another seed.
fn decoded_copies(path: &Path, input: &Input, width: usize, copies: usize) -> Vec<f32> {
    let (codec, values) = (ROTATED[width], input.1.repeat(copies));
    let layout = match input.2 {
        true => by_rows::<f32>(codec, &[values.len() / ROW, ROW]),
        false => Layout::new::<f32>(codec, &[values.len()]).unwrap(),
    };
    let packed = path.encode(&layout, 11, &values, None);
    Path::from(Engine::Cpu(Cpu::new())).decode(&layout, 11, &packed)
}

/// The mean of the blocks' errors, so that a few strong blocks do not decide it.
fn mean_error(values: &[f32], decoded: &[f32]) -> f64 {
    let blocks = values.chunks(BLOCK).cycle().zip(decoded.chunks(BLOCK));
    let errors = blocks.map(|(block, decoded)| error(block, decoded));
    let errors = Vec::from_iter(errors.filter(|error| !error.is_nan()));
    errors.iter().sum::<f64>() / errors.len() as f64
}

pub(crate) fn the_error_is_within_1_percent_of_the_references(path: &Path) {
    fn errors(path: &Path) -> Vec<[f64; ROTATED.len()]> {
        let of =
            |input: &Input, width| mean_error(&input.1, &decoded_copies(path, input, width, 48));
        let of_widths = |input| std::array::from_fn(|width| of(input, width));
        INPUTS.iter().map(of_widths).collect()
    }
    static EXPECTED: LazyLock<Vec<[f64; ROTATED.len()]>> =
        LazyLock::new(|| errors(&Engine::Reference.into()));
    if matches!(path.engine, Engine::Reference) {
        for (input, errors) in INPUTS.iter().zip(&*EXPECTED) {
            println!("{}: {errors:.6?}", input.0);
            let within = errors
                .iter()
                .zip(ERROR_LIMITS)
                .all(|(&error, limit)| error <= limit);
            // With row scales the error depends on how the rows' sizes are rounded.
            assert!(within || input.2, "{}", input.0);
        }
        return;
    }
    let mut worst = 0.0_f64;
    for ((input, actual), expected) in INPUTS.iter().zip(errors(path)).zip(&*EXPECTED) {
        let ratios: [_; ROTATED.len()] = std::array::from_fn(|i| actual[i] / expected[i]);
        println!("{}: {ratios:.4?} times the reference's error", input.0);
        worst = ratios.into_iter().fold(worst, f64::max);
    }
    assert!(worst < 1.01, "{worst}");
}

pub(crate) fn the_error_averages_out(path: &Path) {
    // The reference is too slow for so many copies.
    let copies = if matches!(path.engine, Engine::Reference) {
        16
    } else {
        256
    };
    for input @ (name, values, _) in &*INPUTS {
        for (width, codec) in ROTATED.into_iter().enumerate() {
            let (decoded, mut mean) = (decoded_copies(path, input, width, copies), vec![0.0; LEN]);
            for copy in decoded.chunks(LEN) {
                let pairs = mean.iter_mut().zip(copy);
                pairs.for_each(|(mean, &value)| *mean += value / copies as f32);
            }
            let kept = mean_error(values, &mean) * copies as f64 / mean_error(values, &decoded);
            println!("{codec} on {name}: the mean keeps {kept:.2} times its share of the error");
            assert!(kept < 2.0, "{codec} on {name}");
        }
    }
}
