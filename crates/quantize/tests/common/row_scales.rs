//! What row scales promise.

use quantize::{Codec, Decode, Layout};

use super::data::{
    ROTATED, assert_as_good, assert_same, assert_same_bytes, by_rows, error, gaussian, uneven_rows,
};
use super::path::{Engine, Path};

fn round_trip(path: &Path, layout: &Layout, values: &[f32]) -> Vec<f32> {
    path.decode(layout, 5, &path.encode(layout, 5, values, None))
}

fn is_zero(row: &[f32]) -> bool {
    row.iter().all(|&value| value == 0.0)
}

/// Rows that are whole vectors, whole quads or neither, on both sides of a block's length.
pub(crate) fn rows_of_every_kind_match_the_reference(path: &Path) {
    let reference = Path::from(Engine::Reference);
    let lens = [
        1, 2, 3, 4, 5, 6, 7, 16, 31, 32, 33, 64, 96, 127, 300, 576, 768, 1023, 1025, 1056, 1100,
        2500,
    ];
    let extremes = [1e-12, 1e-38, 1e20, 1e37];
    for (i, len) in lens.into_iter().enumerate() {
        let (codec, shape) = (ROTATED[i % ROTATED.len()], [2 + 2100 / len, len]);
        let layout = by_rows::<f32>(codec, &shape);
        for scale in [1.0, extremes[i % 4]] {
            let (values, what) = (
                uneven_rows::<f32>(1, shape, scale),
                format!("{shape:?} at {scale:e}"),
            );
            let packed = [path, &reference].map(|path| path.encode(&layout, 7, &values, None));
            let decoded = packed
                .each_ref()
                .map(|packed| reference.decode::<f32>(&layout, 7, packed));
            assert_same(&path.decode(&layout, 7, &packed[0]), &decoded[0], &what);
            assert_as_good(codec, &values, len, decoded.each_ref().map(|all| &all[..]));
            let mut rows = values.chunks(len).zip(decoded[0].chunks(len));
            assert!(
                rows.all(|(row, decoded)| !is_zero(row) || is_zero(decoded)),
                "{what}"
            );

            // Sums may round to the next level. Rows at the very end of f32 are not raised all the way.
            let (bytes, codes) = (
                layout.packed_range(0..1024).unwrap().len(),
                4 + 128 * codec.bits().unwrap() as usize,
            );
            let mut pairs = packed[0].iter().zip(&packed[1]).enumerate();
            let is_near = pairs.all(|(at, (&a, &b))| at % bytes < codes || a.abs_diff(b) <= 1);
            assert!(is_near || scale < 1e-30, "{what}");

            let mut residual = vec![0.0; values.len()];
            assert_same_bytes(
                &path.encode(&layout, 7, &values, Some(&mut residual)),
                &packed[0],
                &what,
            );
            let lost = values
                .iter()
                .zip(&decoded[0])
                .map(|(value, decoded)| value + 0.0 - decoded);
            assert_same(&residual, &Vec::from_iter(lost), &what);
        }
    }
}

pub(crate) fn a_rows_error_follows_its_own_size(path: &Path) {
    for (shape @ [_, len], limit) in [
        ([128, 32], 0.035),
        ([30, 300], 0.02),
        ([12, 768], 0.02),
        ([9, 1100], 0.02),
    ] {
        let values = uneven_rows::<f32>(3, shape, 1.0);
        let worst = |layout: &Layout| {
            let decoded = round_trip(path, layout, &values);
            let rows = values.chunks(len).zip(decoded.chunks(len));
            let errors = rows
                .filter(|(row, _)| !is_zero(row))
                .map(|(row, decoded)| error(row, decoded));
            errors.max_by(f64::total_cmp).unwrap()
        };
        let scaled = worst(&by_rows::<f32>(Codec::Rot4, &shape));
        let plain = worst(&Layout::new::<f32>(Codec::Rot4, &shape).unwrap());
        assert!(
            scaled < limit && plain > 1.0,
            "{shape:?}: {scaled}, and {plain} without row scales"
        );
    }
}

pub(crate) fn a_row_of_zeros_stays_zero_through_a_sum_and_a_recode(path: &Path) {
    for (codec, len) in ROTATED.into_iter().zip([32, 1, 7, 32, 300, 768, 1100]) {
        let shape = [6 + 2000 / len, len];
        let layout = by_rows::<f32>(codec, &shape);
        let values = [1, 2, 3].map(|seed| uneven_rows::<f32>(seed, shape, 1.0));
        let mut residual = vec![0.0_f32; layout.len()];
        let inputs =
            [0, 1, 2].map(|i| path.encode(&layout, i as u64, &values[i], Some(&mut residual)));
        let mean = Decode::new(&layout).inputs(3).factor(1.0 / 3.0);
        let recoded = path.recode(mean, &inputs.concat(), (&layout, 9), Some(&mut residual));
        let decoded = path.decode::<f32>(&layout, 9, &recoded.unwrap());
        let pairs = values[0].chunks(len).zip(decoded.chunks(len));
        let changed =
            Vec::from_iter(pairs.filter(|(row, decoded)| is_zero(row) != is_zero(decoded)));
        // The noise on a row of one value can cancel it exactly.
        assert!(
            changed.len() <= 2 * usize::from(len == 1),
            "{codec} on {shape:?}"
        );
        assert!(
            changed.iter().all(|(row, _)| !is_zero(row)),
            "{codec} on {shape:?}"
        );
        assert!(residual.chunks(len).skip(3).step_by(5).all(is_zero));
    }
}

pub(crate) fn scaled_rows_have_the_same_error_at_any_magnitude(path: &Path) {
    for shape in [[16, 256], [14, 300]] {
        let layout = by_rows::<f32>(Codec::Rot4, &shape);
        let error_of = |values: &[f32]| error(values, &round_trip(path, &layout, values));
        let usual = error_of(&uneven_rows(4, shape, 1.0));
        for scale in [1e-37, 1e-30, 1e-20, 3e-9, 3e7, 1e15, 1e19, 1e30, 5e37] {
            let ratio = error_of(&uneven_rows(4, shape, scale)) / usual;
            assert!(
                (0.8..1.25).contains(&ratio),
                "{shape:?} at {scale:e}: {ratio}"
            );
        }
        // A weak row's spike is raised far beyond the largest f32.
        let signs = gaussian::<f32>(5, layout.len(), 1.0).into_iter();
        let mut largest: Vec<f32> = signs.map(|sign| f32::MAX.copysign(sign)).collect();
        largest[1..shape[1]].fill(0.0);
        assert!(error_of(&largest) < 0.02, "{shape:?}");
    }
}

pub(crate) fn a_non_finite_value_among_scaled_rows_spoils_only_its_block(path: &Path) {
    let reference = Path::from(Engine::Reference);
    for shape in [[96, 32], [300, 10], [4, 768]] {
        let layout = by_rows::<f32>(Codec::Rot4, &shape);
        let mut values = uneven_rows::<f32>(6, shape, 1.0);
        let mut expected = round_trip(path, &layout, &values);
        expected[1024..2048].fill(f32::NAN);
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            values[1500] = bad;
            let packed = path.encode(&layout, 5, &values, None);
            let block = layout.packed_range(1024..2048).unwrap();
            assert_same_bytes(
                &packed[block.clone()],
                &reference.encode(&layout, 5, &values, None)[block],
                "a bad block",
            );
            assert_same(&path.decode(&layout, 5, &packed), &expected, "a bad block");
        }
    }
}
