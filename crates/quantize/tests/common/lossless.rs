//! Inputs for the lossless codec on every device.

use quantize::{Cpu, ValueType};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use rand_distr::StandardNormal;

/// Checks a path on some values and their base, and returns the packed bytes.
type RoundTrip = fn(ValueType, &[u8], Option<&[u8]>) -> Vec<u8>;

pub(crate) const BLOCK: usize = 1 << 16;
pub(crate) const KINDS: [ValueType; 6] = [
    ValueType::Bytes,
    ValueType::F8E4M3,
    ValueType::F8E5M2,
    ValueType::F16,
    ValueType::Bf16,
    ValueType::F32,
];

/// Weights with an RMS of 0.02, and the same after a step of about `rate`.
pub(crate) fn trained(len: usize, rate: f32) -> [Vec<f32>; 2] {
    let mut random = SmallRng::seed_from_u64(1);
    let mut normal = move || random.sample::<f32, _>(StandardNormal);
    let old: Vec<_> = (0..len).map(|_| 0.02 * normal()).collect();
    let new = old.iter().map(|old| old + rate * normal()).collect();
    [old, new]
}

/// The highest bytes of each value, which are bf16 for two and a float of sorts for one.
pub(crate) fn narrowed(values: &[f32], size: usize) -> Vec<u8> {
    let bytes = values.iter().map(|value| value.to_le_bytes());
    bytes
        .flat_map(|bytes| bytes.into_iter().skip(4 - size))
        .collect()
}

pub(crate) fn weights_at_every_rate_and_length(round_trip: RoundTrip) {
    for (len, rate) in [
        (0, 1.0),
        (1, 1.0),
        (63, 1e-4),
        (64, 1e-3),
        (999, 1e-2),
        (BLOCK + 65, 1e-6),
    ] {
        let [old, new] = trained(len, rate);
        for kind in KINDS {
            let [old, new] = [&old, &new].map(|values| narrowed(values, kind.size()));
            round_trip(kind, &new, Some(&old));
            round_trip(kind, &new, None);
        }
    }
}

pub(crate) fn any_bit_pattern_from_any_other(round_trip: RoundTrip) {
    let mut random = SmallRng::seed_from_u64(2);
    for kind in KINDS {
        for in_1000 in [1, 30, 240, 260, 500, 760, 990, 1000] {
            let size = kind.size();
            let mut old = vec![0; random.random_range(1..3000) * size];
            if in_1000 != 30 {
                random.fill_bytes(&mut old);
            }
            let mut new = old.clone();
            for value in new.chunks_mut(size) {
                match (
                    random.random_ratio(in_1000, 1000),
                    random.random_range(0..8),
                ) {
                    (false, _) => {}
                    (true, 0) => random.fill_bytes(value),
                    // The sign alone is the largest step that there is.
                    (true, 1) => value[size - 1] ^= 0x80,
                    (true, _) => value[0] = value[0].wrapping_add(1),
                }
            }
            round_trip(kind, &new, Some(&old));
            round_trip(kind, &new, None);
        }
    }
}

/// Packed bytes of which one is changed, each with its type and its base.
pub(crate) fn damaged(rounds: usize) -> impl Iterator<Item = (ValueType, Vec<u8>, Vec<u8>)> {
    let mut random = SmallRng::seed_from_u64(3);
    (0..rounds).map(move |round| {
        let kind = KINDS[round % KINDS.len()];
        let rate = [1e-5, 1e-3][round / 6 % 2];
        let [old, new] = trained(300, rate).map(|values| narrowed(&values, kind.size()));
        let base = (round / 12 % 2 == 0).then_some(&old[..]);
        let mut packed = Cpu::new().encode_lossless(kind, &new, base).unwrap();
        let place = random.random_range(0..packed.len());
        packed[place] = [0, 255, random.random()][round / 24 % 3];
        (kind, packed, old)
    })
}
