//! Inputs on which other quantizers have failed their users.

use quantize::{Codec, Decode, Element, Encode, Error, Layout, bf16, f16};

use super::data::{
    ROTATED, assert_same, assert_same_bytes, codecs, error, gaussian, is_lossless, of, real,
};
use super::each_type;
use super::path::Path;

pub(crate) fn zeros_decode_to_zeros(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let zeros = [T::default(); 256];
        for codec in codecs::<T>() {
            assert_same(
                &path.round_trip(codec, &[256], &zeros, None),
                &zeros,
                codec.name(),
            );
        }
    }
    each_type!(of_type(path));
}

pub(crate) fn empty_and_tiny_shapes_work(path: &Path) {
    for codec in codecs::<f32>() {
        for shape in [[0, 10], [10, 0]] {
            assert_eq!(Layout::new::<f32>(codec, &shape).unwrap().packed_len(), 0);
            assert!(
                path.round_trip::<f32>(codec, &shape, &[], Some(&mut []))
                    .is_empty()
            );
        }
        for shape in [&[][..], &[1], &[1025]] {
            let values = gaussian::<f32>(3, shape.iter().product(), 1.0);
            let mut residual = vec![0.0; values.len()];
            let decoded = path.round_trip(codec, shape, &values, Some(&mut residual));
            let restored: Vec<f32> = decoded.iter().zip(&residual).map(|(a, b)| a + b).collect();
            assert!(error(&values, &restored) < 1e-12, "{codec} on {shape:?}");
            assert!(
                codec.bits() < Some(8) || error(&values, &decoded) < 1e-3,
                "{codec} on {shape:?}"
            );
        }
    }
}

/// Three units each: short columns or blocks, and tall columns.
fn three_units(codec: Codec) -> Vec<[usize; 2]> {
    let tall = matches!(codec, Codec::Cntk1 | Codec::Cntk1Mean | Codec::Cntk4);
    [[3, 1024], [3, 60_001]][..1 + usize::from(tall)].to_vec()
}

pub(crate) fn a_non_finite_value_spoils_only_its_unit(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        for (codec, bad) in codecs::<T>()
            .flat_map(|c| [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].map(|bad| (c, bad)))
        {
            for shape @ [_, rows] in three_units(codec)
                .into_iter()
                .filter(|shape| shape[1] == 1024 || size_of::<T>() == 4)
            {
                let mut values = gaussian::<T>(4, 3 * rows, 1.0);
                let mut expected = path.round_trip(codec, &shape, &values, None);
                values[rows + 17] = of(bad);
                if is_lossless::<T>(codec) {
                    expected[rows + 17] = of(bad);
                } else {
                    expected[rows..2 * rows].fill(of(f64::NAN));
                }
                assert_same(
                    &path.round_trip(codec, &shape, &values, None),
                    &expected,
                    codec.name(),
                );
            }
        }
    }
    each_type!(of_type(path));
}

pub(crate) fn the_step_after_an_overflow_is_clean(path: &Path) {
    for (codec, bad) in
        codecs::<f32>().flat_map(|codec| [(codec, f32::NAN), (codec, f32::INFINITY)])
    {
        for shape in three_units(codec) {
            let clean = gaussian::<f32>(5, 3 * shape[1], 1.0);
            let (mut spoiled, mut residual) = (clean.clone(), gaussian::<f32>(6, clean.len(), 0.1));
            spoiled[shape[1]] = bad;
            assert!(
                !path.round_trip(codec, &shape, &spoiled, Some(&mut residual))[shape[1]]
                    .is_finite()
            );
            assert!(residual.iter().all(|value| value.is_finite()), "{codec}");
            let decoded = path.round_trip(codec, &shape, &clean, Some(&mut residual));
            assert!(decoded.iter().all(|value| value.is_finite()), "{codec}");
        }
    }
}

pub(crate) fn a_constant_survives(path: &Path) {
    let values = [0.3_f32; 1000];
    let mean = |values: &[f32]| values.iter().sum::<f32>() / values.len() as f32;
    for codec in codecs::<f32>().filter(|&codec| codec != Codec::Cntk2) {
        let decoded = path.round_trip(codec, &[1000], &values, None);
        assert!(
            (mean(&decoded) - 0.3).abs() < 0.025,
            "{codec} gave {}",
            mean(&decoded)
        );
    }
    // CNTK's format fixes the levels of cntk2 at 0 and at 2.67 times the RMS, and its test vectors
    // demand the nearer one. The constant is then all in the residual.
    let mut residual = [0.0; 1000];
    path.round_trip(Codec::Cntk2, &[1000], &values, Some(&mut residual));
    assert!(error(&values, &residual) < 1e-10);
}

pub(crate) fn rotated_error_is_the_same_at_any_magnitude(path: &Path) {
    for codec in ROTATED {
        let error_at = |scale| {
            let values = gaussian::<f32>(7, 4096, scale);
            error(&values, &path.round_trip(codec, &[4096], &values, None))
        };
        for scale in [1e-38, 1e-30, 1e-20, 3e-11, 3e7, 1e19, 1e30, 1e37] {
            let ratio = error_at(scale) / error_at(1.0);
            assert!(
                (ratio - 1.0).abs() < 0.02,
                "{codec} at {scale:e}: {ratio} times the usual error"
            );
        }
    }
}

pub(crate) fn finite_input_decodes_finite(path: &Path) {
    fn near<T: Element>(path: &Path, largest: f64, codec: Codec) {
        let signed = |value: f64| of::<T>(largest.copysign(value) * (1.0 - value.abs() / 1000.0));
        let values: Vec<T> = gaussian::<f64>(8, 2500, 1.0)
            .into_iter()
            .map(signed)
            .collect();
        let decoded = path.round_trip(codec, &[2500], &values, None);
        assert!(
            decoded.iter().all(|&value| real(value).is_finite()),
            "{codec} on {}",
            T::TYPE
        );
        assert!(
            codec.bits() < Some(4) || error(&values, &decoded) < 0.02,
            "{codec} on {}",
            T::TYPE
        );
    }
    for codec in codecs::<f16>() {
        near::<f16>(path, 65_504.0, codec);
    }
    for codec in ROTATED {
        near::<bf16>(path, bf16::MAX.into(), codec);
        near::<f32>(path, f32::MAX.into(), codec);
    }
}

/// No value is larger beside its block's scale than a lone spike, so a decoder that judges overflow
/// by the scale is most easily wrong about it.
pub(crate) fn a_spike_just_past_the_range_of_f16_saturates(path: &Path) {
    let mut values = [0.0; 1024];
    values[7] = -66_000_f32;
    for codec in ROTATED {
        let packed = path.encode(
            &Layout::new::<f32>(codec, &[1024]).unwrap(),
            1,
            &values,
            None,
        );
        let decoded: Vec<f16> =
            path.decode(&Layout::new::<f16>(codec, &[1024]).unwrap(), 1, &packed);
        assert_eq!(decoded[7], f16::MIN, "{codec}");
    }
}

pub(crate) fn an_odd_start_changes_nothing(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let values = gaussian::<T>(9, 5 * 1100, 1.0);
        for codec in codecs::<T>() {
            let layout = Layout::new::<T>(codec, &[5, 1100]).unwrap();
            let [aligned, odd] = [[0; 3], [1; 3]].map(|skew| {
                let (path, mut residual) = (
                    Path {
                        skew,
                        ..path.clone()
                    },
                    gaussian(10, values.len(), 0.1),
                );
                let packed = path.encode(&layout, 1, &values, Some(&mut residual));
                (path.decode::<T>(&layout, 1, &packed), residual, packed)
            });
            assert_same(&odd.0, &aligned.0, codec.name());
            assert_same(&odd.1, &aligned.1, codec.name());
            assert_same_bytes(&odd.2, &aligned.2, codec.name());
        }
    }
    each_type!(of_type(path));
}

pub(crate) fn half_types_keep_an_f32_residual(path: &Path) {
    fn of_type<T: Element<Wide = f32>>(path: &Path) {
        let values = gaussian::<T>(11, 3000, 1.0);
        let wide: Vec<f32> = values.iter().map(|value| value.widen()).collect();
        for codec in codecs::<T>() {
            let layout = Layout::new::<T>(codec, &[3, 1000]).unwrap();
            let [mut residual, mut expected] = [(); 2].map(|()| gaussian::<f32>(12, 3000, 1e-5));
            let packed = path.encode(&layout, 0, &values, Some(&mut residual));
            assert_same_bytes(
                &packed,
                &path.encode(&layout, 0, &wide, Some(&mut expected)),
                codec.name(),
            );
            assert_same(&residual, &expected, codec.name());
        }
    }
    of_type::<f16>(path);
    of_type::<bf16>(path);
}

pub(crate) fn buffers_that_do_not_fit_are_refused(path: &Path) {
    for codec in [Codec::Rot4, Codec::Cntk1] {
        let layout = Layout::new::<f32>(codec, &[2, 50]).unwrap();
        let (encode, decode, len) = (
            Encode::new(&layout),
            Decode::new(&layout),
            layout.packed_len(),
        );
        let (values, packed) = ([1.0_f32; 100], vec![0; len]);
        let wrong_length = [
            path.try_encode(encode, &values, None, len - 1).unwrap_err(),
            path.try_encode(encode, &values[1..], None, len)
                .unwrap_err(),
            path.try_encode(encode, &values, Some(&mut [0.0; 99]), len)
                .unwrap_err(),
            path.try_decode(decode, &packed[1..], &values).unwrap_err(),
            path.try_decode(decode, &packed, &values[1..]).unwrap_err(),
            path.try_decode(decode.inputs(2), &packed, &values)
                .unwrap_err(),
            path.recode::<f32>(decode, &packed[1..], (&layout, 0), None)
                .unwrap_err(),
        ];
        assert!(
            wrong_length
                .iter()
                .all(|error| matches!(error, Error::Length { .. })),
            "{wrong_length:?}"
        );
        assert!(matches!(
            path.try_decode(decode, &packed, &[0.0_f64; 100]),
            Err(Error::Precision { .. })
        ));
        assert!(matches!(
            path.try_decode(decode.inputs(0), &[], &values),
            Err(Error::InvalidOption { .. })
        ));
        let other = Layout::new::<f32>(Codec::Exact, &[2, 50]).unwrap();
        let refused = path.recode::<f32>(decode, &packed, (&other, 0), None);
        assert!(matches!(
            refused,
            Err(Error::LayoutsDiffer { tensor: 0, .. })
        ));
    }
}
