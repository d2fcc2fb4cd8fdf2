//! Further checks of the error and the bias, which take too many calls to run on every path.

use quantize::{Codec, Cpu, Decode, Element, Encode, Layout, Residual};

use crate::common::data::{ROTATED, by_rows, error, uneven_rows};

const SEEDS: u64 = 256;

fn flat(codec: Codec, len: usize) -> Layout {
    Layout::new::<f32>(codec, &[len]).unwrap()
}

/// The mean error of one encode, and the mean of the decoded values, over seeds.
fn over_seeds(layout: &Layout, values: &[f32], seeds: u64) -> (f64, Vec<f64>) {
    let cpu = Cpu::new();
    let (mut packed, mut decoded) = (vec![0; layout.packed_len()], vec![0.0_f32; values.len()]);
    let (mut single, mut mean) = (0.0, vec![0.0; values.len()]);
    for seed in 0..seeds {
        cpu.encode(
            Encode::new(layout).seed(seed),
            values,
            Residual::None,
            &mut packed,
        )
        .unwrap();
        cpu.decode(Decode::new(layout).seed(seed), &packed, &mut decoded)
            .unwrap();
        single += error(values, &decoded) / seeds as f64;
        mean.iter_mut()
            .zip(&decoded)
            .for_each(|(mean, &value)| *mean += f64::from(value) / seeds as f64);
    }
    (single, mean)
}

#[test]
fn two_spikes_come_back_in_the_mean() {
    for second in [1, 4, 128, 1023] {
        let mut values = [0.0; 1024];
        (values[0], values[second]) = (1.0, 0.5);
        let (_, mean) = over_seeds(&flat(Codec::Rot1, values.len()), &values, 2048);
        assert!(
            mean.iter()
                .zip(values)
                .all(|(mean, value)| (mean - f64::from(value)).abs() < 0.004)
        );
    }
}

#[test]
fn with_row_scales_the_error_of_every_row_averages_out() {
    for (codec, len) in ROTATED
        .into_iter()
        .zip([300, 256, 576, 768, 200, 1100, 384])
    {
        let shape = [7, len];
        let values = uneven_rows::<f32>(1, shape, 1.0);
        let (single, mean) = over_seeds(&by_rows::<f32>(codec, &shape), &values, SEEDS);
        for (row, mean) in values.chunks(len).zip(mean.chunks(len)) {
            if row.iter().any(|&value| value != 0.0) {
                let bias = error(row, mean) / (single / SEEDS as f64);
                assert!(bias < 2.0, "{codec} on rows of {len}: {bias}");
            }
        }
    }
}

#[test]
fn a_codec_has_its_usual_error_at_both_ends_of_what_it_carries() {
    fn check<T: Element<Wide = T> + Into<f64>>(codec: Codec, of: fn(f64) -> T) {
        let layout = Layout::new::<T>(codec, &[2, 2500]).unwrap();
        let error_at = |exponent: i32| {
            let (largest, wave) = (2_f64.powi(exponent), |at: usize| (at as f64).sin());
            let mut values = Vec::from_iter((0..layout.len()).map(|at| of(wave(at) * largest)));
            let (cpu, mut packed) = (Cpu::new(), vec![0; layout.packed_len()]);
            cpu.encode(Encode::new(&layout), &values, Residual::None, &mut packed)
                .unwrap();
            cpu.decode(Decode::new(&layout), &packed, &mut values)
                .unwrap();
            let square = |at: usize| (values[at].into() / largest - wave(at)).powi(2);
            (0..layout.len()).map(square).sum::<f64>()
        };
        let carried = (-1022..1024).filter(|&power| codec.carries(T::TYPE, 2_f64.powi(power)));
        for exponent in [carried.clone().min(), carried.max()].map(Option::unwrap) {
            let (error, usual) = (error_at(exponent), error_at(0));
            assert!(error < 1.1 * usual + 1e-9, "{codec} at 2^{exponent}");
        }
        assert!(!codec.carries(T::TYPE, f64::NAN) && !codec.carries(T::TYPE, f64::INFINITY));
    }
    for &codec in Codec::ALL.iter().filter(|codec| codec.bits().is_some()) {
        check(codec, |value| value);
        if codec != Codec::Cntk64 {
            check(codec, |value| value as f32);
        }
    }
}
