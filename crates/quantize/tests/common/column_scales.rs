//! What column scales promise.

use quantize::{Codec, ColumnScales, Decode, Element, Error, Layout};

use super::data::{assert_same, assert_same_bytes, error, gaussian, of, uneven_rows};
use super::each_type;
use super::path::{Engine, Path};

/// Uneven rows, times each column's size.
fn matrix<T: Element>(seed: u64, shape: [usize; 2], size: impl Fn(usize) -> f64) -> Vec<T> {
    let values = uneven_rows::<f64>(seed, shape, 1.0).into_iter().enumerate();
    values
        .map(|(i, value)| of(value * size(i % shape[1])))
        .collect()
}

/// The layout of one matrix, and the path with the factors that these senders agree on.
fn scaled(path: &Path, shape: [usize; 2], senders: &[&[f32]]) -> (Layout, Path) {
    let (mut scales, mut builder) = (ColumnScales::default(), Layout::builder::<f32>());
    let columns = scales.add(shape, &[0]);
    builder
        .tensor_by_rows_and_columns(Codec::Rot4, &shape, columns)
        .unwrap();
    let measures = Vec::from_iter(
        senders
            .iter()
            .flat_map(|values| path.measure(&scales, values)),
    );
    let factors = Some(path.merge(&scales, &measures).1);
    (
        builder.build(),
        Path {
            factors,
            ..path.clone()
        },
    )
}

/// The largest error of any column, with each row divided by its median size.
fn worst_column(values: &[f32], decoded: &[f32], len: usize) -> f64 {
    let (mut lost, mut norms) = (vec![0.0; len], vec![0.0; len]);
    for (row, decoded) in values.chunks(len).zip(decoded.chunks(len)) {
        let mut sizes = Vec::from_iter(row.iter().map(|value| f64::from(value.abs())));
        sizes.sort_by(f64::total_cmp);
        let median = sizes[len / 2].max(1e-30);
        for (column, (&value, &decoded)) in row.iter().zip(decoded).enumerate() {
            lost[column] += (f64::from(decoded - value) / median).powi(2);
            norms[column] += (f64::from(value) / median).powi(2);
        }
    }
    let errors = lost.iter().zip(norms).map(|(lost, norm)| lost / norm);
    errors.max_by(f64::total_cmp).unwrap()
}

pub(crate) fn levels_and_factors_match_the_reference(path: &Path) {
    fn of_type<T: Element>(path: &Path) {
        let (mut scales, mut lens) = (ColumnScales::default(), Vec::new());
        let shapes = [[16, 2], [40, 7], [17, 300], [70, 257], [20, 1100]];
        // There are more matrices than one launch takes, and one of three shards with gaps between.
        for shape in shapes.into_iter().chain([[16, 9]; 62]) {
            assert!(scales.add(shape, &[lens.len()]).is_some());
            lens.extend((0..shape[0] * shape[1]).map(|i| i % shape[1]));
        }
        assert!(scales.add([11, 40], &[5, 505, 1005]).is_some());
        let values = [1, 2, 3].map(|seed| {
            let size = |column: usize| 2_f64.powi((column * seed * 7 % 31) as i32 - 16);
            let noise = gaussian::<f64>(seed as u64, lens.len(), 1.0).into_iter();
            let mut values = Vec::from_iter(noise.zip(&lens).map(|(x, &at)| of::<T>(x * size(at))));
            for (gap, odd) in [(13, 0.0), (1009, f64::NAN), (1013, f64::INFINITY)] {
                values
                    .iter_mut()
                    .step_by(gap)
                    .for_each(|value| *value = of(odd));
            }
            values
        });
        let [actual, expected] = [path, &Engine::Reference.into()].map(|path| {
            let measures = values
                .each_ref()
                .map(|values| path.measure(&scales, values))
                .concat();
            let (levels, factors) = path.merge(&scales, &measures);
            ([measures, levels].concat(), factors)
        });
        assert_same_bytes(&actual.0, &expected.0, "the levels");
        assert_same(&actual.1, &expected.1, "the factors");
        assert!((0..14).all(|level| expected.0.iter().any(|both| both & 15 == level)));
    }
    each_type!(of_type(path));
}

pub(crate) fn a_strong_column_drowns_no_other(path: &Path) {
    for shape @ [_, len] in [[64, 128], [48, 301], [40, 1536], [40, 2048]] {
        let size = |column| match column % 100 {
            7 => 1e3,
            50 => 1e5,
            20..30 => 0.1,
            _ => 1.0,
        };
        // Only the second sender has the strong columns.
        let values = [
            matrix::<f32>(1, shape, |column| f64::min(size(column), 1.0)),
            matrix(2, shape, size),
        ];
        let (layout, scaled) = scaled(path, shape, &[&values[0], &values[1]]);
        let [with, without] = [&scaled, path].map(|path| {
            let decoded = path.decode(&layout, 1, &path.encode(&layout, 1, &values[1], None));
            worst_column(&values[1], &decoded, len)
        });
        assert!(
            with < 1.0 && without > 1000.0,
            "{shape:?}: {with}, and {without} without"
        );
    }
}

pub(crate) fn each_input_may_have_a_table_of_its_own(path: &Path) {
    let shape = [40, 301];
    // A GPU sums 16 inputs in another kernel.
    for inputs in [2, 16] {
        let (mut packed, mut tables, mut layouts) = (Vec::new(), Vec::new(), Vec::new());
        let mut mean = vec![0.0; shape[0] * shape[1]];
        for input in 0..inputs {
            let size = |column| if column == input { 1e3 } else { 1.0 };
            let values = matrix::<f32>(input as u64, shape, size);
            let (layout, own) = scaled(path, shape, &[&values]);
            let bytes = own.encode(&layout, input as u64, &values, None);
            let decoded = own.decode::<f32>(&layout, input as u64, &bytes);
            (mean.iter_mut().zip(decoded)).for_each(|(sum, term)| *sum += term / inputs as f32);
            packed.extend(bytes);
            tables.extend(own.factors.unwrap());
            layouts.push(layout);
        }
        let sum = Decode::new(&layouts[0]).inputs(inputs).table_for_each(true);
        let all = Path {
            factors: Some(tables),
            ..path.clone()
        };
        let decoded = all.try_decode(sum.factor(1.0 / inputs as f64), &packed, &mean);
        assert_same(&decoded.unwrap(), &mean, "the mean");
    }
}

pub(crate) fn chance_gives_no_column_a_scale(path: &Path) {
    let shape = [64, 768];
    let noise = gaussian::<f32>(3, shape[0] * shape[1], 1.0);
    let heavy = Vec::from_iter(noise.iter().map(|value| value.powi(5)));
    let sparse = Vec::from_iter(noise.iter().map(|&value| f32::from(value > 1.0) * value));
    for values in [&noise, &heavy, &sparse] {
        let (layout, scaled) = scaled(path, shape, &[values]);
        let [with, without] = [&scaled, path].map(|path| {
            error(
                values,
                &path.decode::<f32>(&layout, 1, &path.encode(&layout, 1, values, None)),
            )
        });
        assert!(with < 1.1 * without, "{with}, and {without} without");
    }
}

pub(crate) fn a_scaled_column_overflows_only_if_it_did_before(path: &Path) {
    let shape = [32, 64];
    let signs = gaussian::<f32>(4, 2048, 1.0).into_iter().enumerate();
    let size = |i: usize| if i % 64 == 5 { f32::MAX } else { 1e33 };
    let mut values = Vec::from_iter(signs.map(|(i, sign)| size(i).copysign(sign)));
    values[1500] = f32::INFINITY;
    let (layout, path) = scaled(path, shape, &[&values]);
    let packed = path.encode(&layout, 1, &values, None);
    // A GPU sums so many inputs in another kernel.
    for inputs in [1, 16] {
        let all =
            Vec::from_iter((1..=inputs).flat_map(|seed| path.encode(&layout, seed, &values, None)));
        let mean = Decode::new(&layout)
            .seed(1)
            .inputs(inputs as usize)
            .factor(1.0 / inputs as f64);
        let decoded = path.try_decode(mean, &all, &values).unwrap();
        assert!(error(&values[..1024], &decoded[..1024]) < 0.02);
        assert!(decoded[1024..].iter().all(|value| value.is_nan()));
    }
    let short = Path {
        factors: Some(vec![1.0; 2000]),
        ..path
    };
    let refused = short.try_decode(Decode::new(&layout), &packed, &values);
    assert!(matches!(refused, Err(Error::Length { .. })));
}
