//! Buffers that were written elsewhere, or earlier, and must keep their meaning.

use quantize::{Codec, Layout, Wide};
use safetensors::SafeTensors;

use super::agreement::assert_close;
use super::data::{ROTATED, assert_as_good, assert_same, assert_same_bytes, by_rows, codecs};
use super::path::Path;

pub(crate) fn read<T: bytemuck::Pod>(file: &SafeTensors<'_>, name: &str) -> Vec<T> {
    let bytes = file.tensor(name).unwrap().data();
    bytes
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect()
}

/// Made by Microsoft's CNTK 2.7 release.
pub(crate) fn cntk_2_7_vectors_match(path: &Path) {
    fn of_type<F: Wide>(path: &Path, file: &SafeTensors<'_>) -> usize {
        let cases = file
            .names()
            .into_iter()
            .filter(|name| name.starts_with(F::TYPE.name()));
        let cases = cases.filter_map(|name| name.strip_suffix("/gradient"));
        let pairs = cases.flat_map(|case| {
            codecs::<F>()
                .filter(|c| c.is_cntk())
                .map(move |codec| (case, codec))
        });
        pairs
            .map(|(case, codec)| check::<F>(path, file, case, codec))
            .count()
    }

    fn check<F: Wide>(path: &Path, file: &SafeTensors<'_>, case: &str, codec: Codec) {
        let (name, gradient) = (format!("{case}/{codec}"), format!("{case}/gradient"));
        let shape = file.tensor(&gradient).unwrap().shape().to_vec();
        let layout = Layout::new::<F>(codec, &shape).unwrap();
        let expected = (
            read::<u8>(file, &format!("{name}/packed")),
            read::<F>(file, &format!("{name}/decoded")),
        );
        assert_same(&path.decode(&layout, 0, &expected.0), &expected.1, &name);

        let mut residual = read::<F>(file, &format!("{case}/residual"));
        let packed = path.encode(&layout, 0, &read::<F>(file, &gradient), Some(&mut residual));
        if case.contains("exact-") {
            assert_same_bytes(&packed, &expected.0, &name);
            assert_same(&residual, &read(file, &format!("{name}/residual")), &name);
        } else {
            assert_close(
                codec,
                shape[1],
                (&packed, &path.decode(&layout, 0, &packed)),
                (&expected.0, &expected.1),
            );
        }
    }

    let file = SafeTensors::deserialize(include_bytes!("../data/cntk-2.7.safetensors")).unwrap();
    assert_eq!(
        of_type::<f32>(path, &file) + of_type::<f64>(path, &file),
        165
    );
}

fn check_golden(
    path: &Path,
    file: &SafeTensors<'_>,
    name: &str,
    (layout, row_len): (&Layout, usize),
    values: &[f32],
) {
    const SEED: u64 = 0x0123_4567_89ab_cdef;
    let packed = read::<u8>(file, &format!("{name}/packed"));
    let decoded = read::<f32>(file, &format!("{name}/decoded"));
    assert_same(&path.decode(layout, SEED, &packed), &decoded, name);
    let again: Vec<f32> = path.decode(layout, SEED, &path.encode(layout, SEED, values, None));
    assert_as_good(name.parse().unwrap(), values, row_len, [&again, &decoded]);
}

/// The rotated format is kept for good, so this file is never regenerated. Its blocks are
/// Gaussian, sparse, zero, tiny, huge and short.
pub(crate) fn golden_rotated_buffers_match(path: &Path) {
    let file = SafeTensors::deserialize(include_bytes!("../data/rotated.safetensors")).unwrap();
    let values = read::<f32>(&file, "values");
    for codec in [Codec::Rot1, Codec::Rot2, Codec::Rot4, Codec::Rot8] {
        let layout = Layout::new::<f32>(codec, &[values.len()]).unwrap();
        check_golden(path, &file, codec.name(), (&layout, 1024), &values);
    }
}

/// These files are never regenerated either. The first packs the values of the test above.
pub(crate) fn golden_buffers_of_more_widths_and_row_scales_match(path: &Path) {
    let [first, widths, rows] = [
        &include_bytes!("../data/rotated.safetensors")[..],
        include_bytes!("../data/rotated-3-5-6.safetensors"),
        include_bytes!("../data/row-scales.safetensors"),
    ]
    .map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    let values = read::<f32>(&first, "values");
    for codec in [Codec::Rot3, Codec::Rot5, Codec::Rot6] {
        let layout = Layout::new::<f32>(codec, &[values.len()]).unwrap();
        check_golden(path, &widths, codec.name(), (&layout, 1024), &values);
    }
    for codec in ROTATED {
        let name = format!("{codec}/values");
        let shape = rows.tensor(&name).unwrap().shape().to_vec();
        let layout = by_rows::<f32>(codec, &shape);
        check_golden(
            path,
            &rows,
            codec.name(),
            (&layout, shape[1]),
            &read(&rows, &name),
        );
    }
}
