//! Each path against the reference, on seeded random layouts and options.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use quantize::{Codec, ColumnScales, Decode, Element, Layout};

use super::data::{
    assert_as_good, assert_same, assert_same_bytes, codecs, eighths, gaussian, of, real,
    uneven_rows,
};
use super::each_type;
use super::path::{Engine, Path};

#[derive(Clone, Debug)]
struct Options {
    seed: u64,
    skew: [usize; 3],
    /// None, in place, or separate.
    residual: u8,
    inputs: usize,
    factor: f64,
    accumulate: bool,
    padding: usize,
}

fn options() -> impl Strategy<Value = Options> {
    let seed = prop_oneof![any::<u64>(), Just(u64::MAX)];
    let skew = prop_oneof![Just([0; 3]), [0..5_usize, 0..5_usize, 0..5_usize]];
    let factor = prop::sample::select(&[1.0, 1.0 / 3.0, -2.0]);
    let all = (
        seed,
        skew,
        0..3_u8,
        1..4_usize,
        factor,
        any::<bool>(),
        0..3_usize,
    );
    all.prop_map(
        |(seed, skew, residual, inputs, factor, accumulate, padding)| Options {
            seed,
            skew,
            residual,
            inputs,
            factor,
            accumulate,
            padding: 4 * padding,
        },
    )
}

/// A codec, and whether row and column scales are asked for.
type Format = (Codec, bool);

/// A tensor's format, a format of the same family to recode it to, and its shape.
type Tensor = (Format, Format, [usize; 2]);

fn tensor<T: Element>(shape: impl Strategy<Value = [usize; 2]>) -> impl Strategy<Value = Tensor> {
    let family = |codec: Codec| (codec.is_rotated(), codec.is_cntk());
    let first = prop::sample::select(codecs::<T>().collect::<Vec<_>>());
    (first, any::<(prop::sample::Index, [bool; 2])>(), shape).prop_map(
        move |(first, (pick, by_rows), shape)| {
            let kin: Vec<_> = codecs::<T>()
                .filter(|&codec| family(codec) == family(first))
                .collect();
            ((first, by_rows[0]), (*pick.get(&kin), by_rows[1]), shape)
        },
    )
}

fn run<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2014),
        failure_persistence: None,
        max_shrink_iters: 40,
        ..Config::default()
    };
    let passed = TestRunner::new(config).run(&strategy, |value| {
        check(value);
        Ok(())
    });
    passed.unwrap();
}

fn check<T: Element>(path: &Path, tensors: &[Tensor], as_list: bool, options: &Options) {
    let &Options { seed, inputs, .. } = options;
    let lens: Vec<_> = tensors
        .iter()
        .map(|(_, _, [columns, rows])| columns * rows)
        .collect();
    // Any levels will do, so each matrix is added with enough rows, and none is measured.
    let mut scales = ColumnScales::default();
    let columns = Vec::from_iter(
        tensors
            .iter()
            .map(|tensor| scales.add([16, tensor.2[1]], &[0])),
    );
    let levels = Vec::from_iter((0..scales.levels_len()).map(|i| (i * i % 67) as u8 & 0x33));
    let reference = Path::from(Engine::Reference);
    let factors = (seed % 3 > 0).then(|| reference.merge(&scales, &levels).1);
    let reference = Path {
        factors: factors.clone(),
        ..reference
    };
    let flat = Path {
        factors,
        skew: options.skew,
        separate: options.residual == 2,
        ..path.clone()
    };
    let path = Path {
        list: as_list.then(|| lens.clone()),
        ..flat.clone()
    };
    let [layout, second] = [false, true].map(|second| {
        let mut builder = Layout::builder::<T>();
        for ((a, b, shape), &columns) in tensors.iter().zip(&columns) {
            let added = match if second { *b } else { *a } {
                (codec, true) => builder.tensor_by_rows_and_columns(codec, shape, columns),
                (codec, false) => builder.tensor(codec, shape),
            };
            added.unwrap().pad(options.padding).unwrap();
        }
        builder.build()
    });

    // CNTK's codecs give the reference's bytes only where their sums are exact.
    fn draw<T: Element>(tensors: &[Tensor], seed: u64) -> Vec<T> {
        let each = tensors
            .iter()
            .zip(0..)
            .map(
                |(&((codec, by_rows), _, [columns, rows]), i)| match codec.is_cntk() {
                    true => eighths(seed ^ i << 8, columns * rows),
                    false if by_rows => uneven_rows(seed ^ i << 8, [columns, rows], 3.0),
                    false => gaussian(seed ^ i << 8, columns * rows, 3.0),
                },
            );
        each.flatten().collect()
    }
    let old = (options.residual > 0).then(|| draw::<T::Wide>(tensors, !seed));
    let mut packed = Vec::new();
    for input in 0..inputs as u64 {
        let (seed, mut residuals) = (seed.wrapping_add(input), [old.clone(), old.clone()]);
        let values = draw::<T>(tensors, seed);
        let expected = reference.encode(&layout, seed, &values, residuals[0].as_deref_mut());
        let mut actual = path.encode(&layout, seed, &values, residuals[1].as_deref_mut());
        let decoded =
            [&actual, &expected].map(|packed| reference.decode::<T::Wide>(&layout, seed, packed));
        let with_old = |(i, value): (usize, &T)| {
            of(real(*value) + old.as_ref().map_or(0.0, |old| real(old[i])))
        };
        let exact: Vec<T::Wide> = values.iter().enumerate().map(with_old).collect();
        if let Some(residual) = &residuals[1] {
            let lost = exact
                .iter()
                .zip(&decoded[0])
                .map(|(&a, &b)| of(real(a) - real(b)));
            assert_same(residual, &Vec::from_iter(lost), "the residual");
        }
        let mut start = 0;
        for (&((codec, by_rows), _, [_, row_len]), &len) in tensors.iter().zip(&lens) {
            let range = start..start + len;
            start = range.end;
            if codec.is_rotated() {
                assert_as_good(
                    codec,
                    &exact[range.clone()],
                    if by_rows { row_len } else { len },
                    decoded.each_ref().map(|all| &all[range.clone()]),
                );
                let bytes = layout.packed_range(range).unwrap();
                actual[bytes.clone()].copy_from_slice(&expected[bytes]);
            }
        }
        assert_same_bytes(&actual, &expected, "encode");
        packed.extend(expected);
    }

    let sum = Decode::new(&layout)
        .seed(seed)
        .inputs(inputs)
        .factor(options.factor);
    let (how, before) = (
        sum.accumulate(options.accumulate),
        gaussian::<T>(seed, layout.len(), 1.0),
    );
    let expected = reference.try_decode(how, &packed, &before).unwrap();
    assert_same(
        &path.try_decode(how, &packed, &before).unwrap(),
        &expected,
        "decode",
    );

    let mut residuals = [old.clone(), old];
    let decoded = reference
        .try_decode(sum, &packed, &vec![T::Wide::default(); layout.len()])
        .unwrap();
    let expected = flat.encode(&second, !seed, &decoded, residuals[0].as_deref_mut());
    let recoded = flat
        .recode(sum, &packed, (&second, !seed), residuals[1].as_deref_mut())
        .unwrap();
    assert_same_bytes(&recoded, &expected, "recode");
    let [expected_residual, residual] = residuals.map(Option::unwrap_or_default);
    assert_same(&residual, &expected_residual, "the residual of a recode");
}

pub(crate) fn single_tensors_match_the_reference(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let edges = prop::sample::select(&[64, 256, 1023, 1024, 1025, 1100, 2048, 2049, 4096]);
        let shape = prop_oneof![
            [1..600_usize, 1..20_usize],
            [1..70_usize, 1..300_usize],
            (1..6_usize, edges).prop_map(Into::into)
        ];
        run(64, (tensor::<T>(shape), options()), |(tensor, options)| {
            check::<T>(path, &[tensor], false, &options)
        });
    }
    each_type!(of_type(path));
}

pub(crate) fn lists_match_the_reference(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let few = prop::collection::vec(tensor::<T>([0..4_usize, 0..1200_usize]), 0..6);
        let many = prop::collection::vec(tensor::<T>([0..3_usize, 0..40_usize]), 90..120);
        run(
            12,
            (prop_oneof![3 => few, 1 => many], any::<bool>(), options()),
            |(tensors, as_list, options)| {
                check::<T>(path, &tensors, as_list, &options);
            },
        );
    }
    each_type!(of_type(path));
}

pub(crate) fn sums_of_many_inputs_match_the_reference(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let tensors = prop::collection::vec(tensor::<T>([0..3_usize, 1..900_usize]), 1..4);
        let cases = (tensors, any::<bool>(), options(), 15..34_usize);
        run(8, cases, |(tensors, as_list, options, inputs)| {
            check::<T>(path, &tensors, as_list, &Options { inputs, ..options });
        });
    }
    each_type!(of_type(path));
    // A GPU's team is smaller for a long tensor, and it works out new keys every 512 inputs.
    for (len, inputs) in [(140_000, 19), (1_100, 530)] {
        run(1, options(), |options| {
            let tensor = ((Codec::Rot4, false), (Codec::Rot2, false), [1, len]);
            check::<f32>(path, &[tensor], false, &Options { inputs, ..options });
        });
    }
}

pub(crate) fn tall_columns_match_the_reference(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        for codec in codecs::<T>().filter(|codec| codec.is_cntk()) {
            let shape = prop_oneof![
                [1..3_usize, 8_000..30_000_usize],
                [1..3_usize, 60_000..70_000_usize]
            ];
            let seed = u64::from(codec.bits().unwrap()) + codec.name().len() as u64;
            // Each codec takes other cases from the same seeded sequence.
            run(2, prop::collection::vec((shape, options()), 80), |cases| {
                let (shape, options) = &cases[seed as usize];
                check::<T>(
                    path,
                    &[((codec, false), (Codec::Cntk2, false), *shape)],
                    false,
                    options,
                );
            });
        }
    }
    each_type!(of_type(path));
}

/// The rule of CNTK's format for sums taken in another order: bounds within 1e-5 of their span,
/// and values within one step more.
pub(crate) fn assert_close<T: Element>(
    codec: Codec,
    rows: usize,
    actual: (&[u8], &[T]),
    expected: (&[u8], &[T]),
) {
    let column_bytes = expected.0.len() / (expected.1.len() / rows);
    let bounds = |packed: &[u8], column: usize| {
        let header = &packed[column * column_bytes..][..2 * size_of::<T::Wide>()];
        bytemuck::pod_read_unaligned::<[T::Wide; 2]>(header).map(real)
    };
    let steps = (2_f64.powi(codec.bits().unwrap() as i32) - 1.0).max(2.0);
    for (column, (values, expected_values)) in actual
        .1
        .chunks(rows)
        .zip(expected.1.chunks(rows))
        .enumerate()
    {
        let (got, want) = (bounds(actual.0, column), bounds(expected.0, column));
        let span = want[1] - want[0];
        assert!(
            (0..2).all(|i| (got[i] - want[i]).abs() <= 1e-5 * span),
            "{codec}: bounds {got:?}, not {want:?}"
        );
        for (&a, &e) in values.iter().zip(expected_values) {
            assert!(
                (real(a) - real(e)).abs() <= span / steps + 1e-5 * span,
                "{codec}: {a:?}, not {e:?}"
            );
        }
    }
}

pub(crate) fn inexact_sums_move_only_the_bounds(path: &Path) {
    let reference = Path::from(Engine::Reference);
    for shape in [[40, 77], [3, 2048], [1, 16_384], [1, 300_001]] {
        let values = gaussian::<f32>(1, shape[0] * shape[1], 0.01);
        for codec in [Codec::Cntk1, Codec::Cntk1Mean, Codec::Cntk4] {
            let layout = Layout::new::<f32>(codec, &shape).unwrap();
            let mut residual = vec![0.0; values.len()];
            let packed = [
                path.encode(&layout, 0, &values, Some(&mut residual)),
                reference.encode(&layout, 0, &values, None),
            ];
            let decoded = packed
                .each_ref()
                .map(|packed| reference.decode::<f32>(&layout, 0, packed));
            assert_close(
                codec,
                shape[1],
                (&packed[0], &decoded[0]),
                (&packed[1], &decoded[1]),
            );
            let lost: Vec<f32> = values
                .iter()
                .zip(&decoded[0])
                .map(|(value, decoded)| value - decoded)
                .collect();
            assert_same(&residual, &lost, "the residual");
            assert_same_bytes(
                &path.encode(&layout, 0, &values, None),
                &packed[0],
                "a second run",
            );
        }
    }
}

pub(crate) fn slices_are_ranges_of_the_packed_bytes(path: &Path) {
    let mut builder = Layout::builder::<f32>();
    builder
        .tensor(Codec::Cntk1, &[70, 100])
        .unwrap()
        .tensor(Codec::Rot2, &[5000])
        .unwrap()
        .pad(8)
        .unwrap();
    builder
        .tensor(Codec::Exact, &[1500])
        .unwrap()
        .tensor(Codec::Rot4, &[3000])
        .unwrap()
        .tensor_by_rows(Codec::Rot3, &[20, 300])
        .unwrap()
        .tensor_by_rows(Codec::Rot5, &[5, 1376])
        .unwrap();
    let layout = builder.build();
    let values = gaussian::<f32>(2, layout.len(), 1.0);
    let packed = path.encode(&layout, 9, &values, None);
    let decoded = path.decode::<f32>(&layout, 9, &packed);
    run(
        24,
        [0..layout.len() + 900, 0..layout.len() + 900],
        |[a, b]| {
            let range = layout.boundary(a.min(b))..layout.boundary(a.max(b));
            let (slice, bytes) = (
                layout.slice(range.clone()).unwrap(),
                &packed[layout.packed_range(range.clone()).unwrap()],
            );
            assert_same(
                &path.decode::<f32>(&slice, 9, bytes),
                &decoded[range.clone()],
                "a slice",
            );
            assert_same_bytes(
                &path.encode(&slice, 9, &values[range], None),
                bytes,
                "a slice",
            );
        },
    );
}

/// The CPU decodes in lanes of 8 and 16 bits, and these codes fill them as far as any can.
pub(crate) fn the_largest_sums_of_codes_match_the_reference(path: &Path) {
    // The first round spreads the second pattern evenly over 16 values. With this seed, the signs
    // of the second round gather those again in its first four stages.
    const SEED: u64 = 661;
    let patterns: [fn(usize) -> bool; 4] = [
        |_| true,
        |column| (column & column >> 2 & 3).count_ones() == 1,
        |column| column & 16 == 0,
        |_| false,
    ];
    let layout = Layout::new::<f32>(Codec::Rot4, &[1024]).unwrap();
    let peaks = patterns.map(|is_top| {
        let columns = (0..128).flat_map(|column| [if is_top(column) { 0xff } else { 0 }; 4]);
        let packed: Vec<u8> = 1_f32.to_le_bytes().into_iter().chain(columns).collect();
        let values: Vec<f32> = path.decode(&layout, SEED, &packed);
        let expected: Vec<f32> = Path::from(Engine::Reference).decode(&layout, SEED, &packed);
        assert_eq!(values, expected);
        values.into_iter().map(f32::abs).fold(0.0, f32::max)
    });
    assert_eq!(peaks[1], 30_720.0 / 512.0, "the sums reached their limit");
}

/// A GPU keeps the first sums in f16. Codes at the top, with a few just below, make those as large
/// as they can be, with all their low bits in use.
pub(crate) fn the_largest_sums_of_every_width_match_the_reference(path: &Path) {
    for codec in codecs::<f32>().filter(|codec| codec.is_rotated()) {
        let layout = Layout::new::<f32>(codec, &[1024]).unwrap();
        let codes = (4..layout.packed_len()).map(|i| if i * i % 29 < 5 { 0xfe } else { 0xff });
        let packed: Vec<u8> = 1_f32.to_le_bytes().into_iter().chain(codes).collect();
        let expected: Vec<f32> = Path::from(Engine::Reference).decode(&layout, 3, &packed);
        assert_same(&path.decode(&layout, 3, &packed), &expected, codec.name());
    }
}
