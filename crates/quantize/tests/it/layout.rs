//! Names, sizes and what is refused before any buffer exists.

use quantize::{Codec, Error, Layout, f16};

use crate::common::data::{ROTATED, by_rows};

#[test]
fn names_parse_in_any_letter_case() {
    for &codec in Codec::ALL {
        assert_eq!(codec.name().to_uppercase().parse::<Codec>().unwrap(), codec);
    }
}

#[test]
fn an_unknown_width_is_an_error_that_lists_the_codecs() {
    for name in ["cntk3", "rot7", ""] {
        let error = name.parse::<Codec>().unwrap_err();
        assert!(
            matches!(error, Error::UnknownCodec { .. })
                && error.to_string().contains("rot4, rot5, rot6, rot8, cntk1")
        );
    }
    assert!(matches!(
        Layout::new::<f16>(Codec::Cntk64, &[1]),
        Err(Error::CodecTooWide { .. })
    ));
}

#[test]
fn a_size_that_overflows_is_an_error() {
    for &codec in Codec::ALL {
        for shape in [
            [usize::MAX, 2],
            [1 << 32, 1 << 32],
            [1 << 60, 1],
            [1, usize::MAX],
        ] {
            assert!(matches!(
                Layout::new::<f64>(codec, &shape),
                Err(Error::TooLarge { .. })
            ));
        }
        assert!(
            Layout::new::<f64>(codec, &[usize::MAX, 0, usize::MAX])
                .unwrap()
                .is_empty()
        );
    }
    let huge = Layout::new::<f64>(Codec::Cntk64, &[(1 << 58) - 1, 1]).unwrap();
    let mut builder = Layout::builder::<f64>();
    assert!(matches!(
        builder.append(&huge).unwrap().append(&huge),
        Err(Error::TooLarge { .. })
    ));
    assert!(matches!(
        builder.pad(usize::MAX - 3),
        Err(Error::TooLarge { .. })
    ));
    assert_eq!(builder.build(), huge);
}

#[test]
fn released_codecs_keep_their_discriminants() {
    let released =
        "rot1 rot2 rot4 rot8 cntk1 cntk1-mean cntk2 cntk4 cntk8 cntk16 cntk32 cntk64 exact";
    for (discriminant, name) in released.split(' ').enumerate() {
        assert_eq!(name.parse::<Codec>().unwrap() as usize, discriminant);
    }
}

#[test]
fn a_range_that_cuts_a_unit_is_refused() {
    let layout = Layout::new::<f32>(Codec::Rot1, &[2500]).unwrap();
    assert_eq!(
        [1023, 1024, 2499, 2500, 9999].map(|at| layout.boundary(at)),
        [0, 1024, 2048, 2500, 2500]
    );
    for (start, end) in [(1, 1024), (0, 2499), (2048, 1024), (0, 3072)] {
        assert!(matches!(layout.slice(start..end), Err(Error::Range { .. })));
    }
}

#[test]
fn rotated_codecs_add_under_0_04_bits_a_value() {
    for codec in ROTATED {
        let layout = Layout::new::<f32>(codec, &[1_000_001]).unwrap();
        let bits = 8.0 * layout.packed_len() as f64 / layout.len() as f64;
        assert!(
            bits <= f64::from(codec.bits().unwrap()) + 0.04,
            "{codec}: {bits}"
        );
    }
}

#[test]
fn row_scales_add_under_2_percent_to_rows_of_147_values_or_more() {
    for len in 147..3000 {
        let plain = Layout::new::<f32>(Codec::Rot4, &[100, len]).unwrap();
        let scaled = by_rows::<f32>(Codec::Rot4, &[100, len]);
        assert!(
            scaled.packed_len() * 100 < plain.packed_len() * 102,
            "rows of {len}"
        );
        assert_eq!(scaled.boundary(50 * len), plain.boundary(50 * len));
    }
}

#[test]
fn row_scales_are_left_out_where_they_would_do_nothing() {
    let unshared_blocks: [&[usize]; 7] = [
        &[],
        &[5000],
        &[1, 300],
        &[3, 2048],
        &[0, 5],
        &[5, 0],
        &[0, usize::MAX],
    ];
    let rotated = unshared_blocks.map(|shape| (Codec::Rot4, shape));
    let others = [Codec::Exact, Codec::Cntk1].map(|codec| (codec, &[20, 300][..]));
    for (codec, shape) in rotated.into_iter().chain(others) {
        assert_eq!(
            by_rows::<f32>(codec, shape),
            Layout::new::<f32>(codec, shape).unwrap()
        );
    }
}
