//! Seeded inputs, and ways to compare results.

use quantize::{Codec, Element, ElementType, Layout};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

pub(crate) const ROTATED: [Codec; 7] = [
    Codec::Rot1,
    Codec::Rot2,
    Codec::Rot3,
    Codec::Rot4,
    Codec::Rot5,
    Codec::Rot6,
    Codec::Rot8,
];

pub(crate) fn codecs<T: Element>() -> impl Iterator<Item = Codec> {
    let fits = |codec: &Codec| *codec != Codec::Cntk64 || T::TYPE == ElementType::F64;
    Codec::ALL.iter().copied().filter(fits)
}

pub(crate) fn by_rows<T: Element>(codec: Codec, shape: &[usize]) -> Layout {
    let mut builder = Layout::builder::<T>();
    builder.tensor_by_rows(codec, shape).unwrap().build()
}

pub(crate) fn is_lossless<T: Element>(codec: Codec) -> bool {
    codec
        .bits()
        .is_none_or(|bits| bits as usize == 8 * size_of::<T::Wide>())
}

pub(crate) fn of<T: Element>(value: f64) -> T {
    T::narrow(match T::TYPE {
        ElementType::F64 => bytemuck::cast(value),
        _ => bytemuck::cast(value as f32),
    })
}

pub(crate) fn real<T: Element>(value: T) -> f64 {
    match T::TYPE {
        ElementType::F64 => bytemuck::cast(value.widen()),
        _ => bytemuck::cast::<_, f32>(value.widen()).into(),
    }
}

pub(crate) fn gaussian<T: Element>(seed: u64, len: usize, scale: f64) -> Vec<T> {
    let samples = SmallRng::seed_from_u64(seed).sample_iter::<f64, _>(StandardNormal);
    samples.take(len).map(|value| of(value * scale)).collect()
}

/// Gaussian rows whose sizes are spread over six orders of magnitude, with every fifth row zero.
pub(crate) fn uneven_rows<T: Element>(seed: u64, [rows, len]: [usize; 2], scale: f64) -> Vec<T> {
    let size = |row: usize| match row % 5 {
        3 => 0.0,
        _ => scale * 10_f64.powf(-((row * 37 % 61) as f64) / 10.0),
    };
    let values = gaussian::<f64>(seed, rows * len, 1.0)
        .into_iter()
        .enumerate();
    values.map(|(i, value)| of(value * size(i / len))).collect()
}

/// Small multiples of 1/8, whose sums and sums of squares are exact in any order.
pub(crate) fn eighths<T: Element>(seed: u64, len: usize) -> Vec<T> {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..len)
        .map(|_| of(f64::from(random.random_range(-3..=4)) / 8.0))
        .collect()
}

/// Squared error over squared norm.
pub(crate) fn error<A: Element, B: Element>(exact: &[A], decoded: &[B]) -> f64 {
    assert_eq!(exact.len(), decoded.len());
    let lost: f64 = exact
        .iter()
        .zip(decoded)
        .map(|(&a, &b)| (real(a) - real(b)).powi(2))
        .sum();
    lost / exact.iter().map(|&a| real(a).powi(2)).sum::<f64>()
}

/// The same bits, where one NaN is as good as another.
#[track_caller]
pub(crate) fn assert_same<T: Element>(actual: &[T], expected: &[T], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        let same = bytemuck::bytes_of(a) == bytemuck::bytes_of(e)
            || real(*a).is_nan() && real(*e).is_nan();
        assert!(same, "{what}: {} value {i} is {a:?}, not {e:?}", T::TYPE);
    }
}

#[track_caller]
pub(crate) fn assert_same_bytes(actual: &[u8], expected: &[u8], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    if let Some(i) = actual.iter().zip(expected).position(|(a, e)| a != e) {
        panic!(
            "{what}: byte {i} is {:#x}, not {:#x}",
            actual[i], expected[i]
        );
    }
}

/// An encoder of a rotated codec may round in its own way, but loses about what another does. Each row
/// counts by its own size. The last term allows for chance in tensors of a few values.
#[track_caller]
pub(crate) fn assert_as_good<F: Element>(
    codec: Codec,
    exact: &[F],
    row_len: usize,
    decoded: [&[F]; 2],
) {
    let [lost, expected] = decoded.map(|decoded| {
        let rows = exact
            .chunks(row_len.max(1))
            .zip(decoded.chunks(row_len.max(1)));
        let rows = rows.filter(|(row, _)| row.iter().any(|&value| real(value) != 0.0));
        let errors = Vec::from_iter(rows.map(|(row, decoded)| error(row, decoded)));
        errors.iter().sum::<f64>() / errors.len().max(1) as f64
    });
    let usual = 3.0 / 4_f64.powi(codec.bits().unwrap() as i32);
    assert!(
        lost < 1.5 * expected + 0.5 * usual,
        "{codec} lost {lost}, not {expected}"
    );
}
