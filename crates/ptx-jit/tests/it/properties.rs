//! Seeded property tests of the signature reader.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use ptx_jit::{Kind, PtxInfo};

const REAL: &str = include_str!("../data/nvcc12.ptx");
const GAPS: &[&str] = &[" ", "\r\n\t", " // é .entry x( {\n", "/* } \" \n */"];
const PIECES: &[&str] = &[
    ".entry",
    ".param",
    ".align",
    ".ptr",
    ".b8",
    ".f32",
    ".maxntid",
    ".reqntid",
    ".pragma",
    "k",
    "0",
    "0x",
    "4294967295",
    "(",
    ")",
    "{",
    "}",
    "[",
    "]",
    ",",
    ";",
    "\"",
    "/*",
    "*/",
    "//",
    "\n",
    "é",
    ".",
    "\0",
];

/// A parameter's words, with the kind and size that they stand for.
fn param() -> impl Strategy<Value = (String, Kind, usize)> {
    let scalars = vec![
        (".s8", Kind::Integer, 1),
        (".u32", Kind::Integer, 4),
        (".f32", Kind::Float, 4),
        (".f64", Kind::Float, 8),
        (".b16", Kind::Untyped, 2),
        (".u64 .ptr .global .align 4", Kind::Pointer, 8),
    ];
    prop_oneof![
        select(scalars).prop_map(|(ty, kind, size)| (format!(".param {ty} p"), kind, size)),
        (1..4096_usize).prop_map(|size| (
            format!(".param .align 8 .b8 p [ {size} ]"),
            Kind::Struct,
            size
        )),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn a_signature_survives_any_spacing_and_comments(
        params in prop::collection::vec(param(), 0..8),
        gaps in prop::collection::vec(select(GAPS), 1..20),
        threads in 1..1024_u32,
    ) {
        let list: Vec<_> = params.iter().map(|param| param.0.as_str()).collect();
        let words = format!(".version 8.0 .target sm_70 .entry k ( {} ) .maxntid {threads} {{ ret; }}", list.join(" , "));
        let text: String = words.split(' ').zip(gaps.iter().cycle()).flat_map(|(word, gap)| [word, gap]).collect();

        let info = PtxInfo::parse(&text).unwrap();
        prop_assert_eq!(info.kernels().len(), 1);
        let kernel = &info.kernels()[0];
        let read = kernel.params().iter().map(|param| (param.ty().kind(), param.ty().size_in_bytes()));
        prop_assert!(read.eq(params.iter().map(|param| (param.1, param.2))));
        prop_assert_eq!(kernel.max_threads_per_block(), Some(threads));
    }

    #[test]
    fn damage_gives_kernels_or_an_error_within_the_file(
        at in any::<Index>(),
        removed in 0..40_usize,
        pieces in prop::collection::vec(select(PIECES), 0..12),
    ) {
        let at = at.index(REAL.len());
        let text = [&REAL[..at], &pieces.join(" "), REAL.get(at + removed..).unwrap_or("")].concat();
        match PtxInfo::parse(&text) {
            Ok(info) => prop_assert!(info.kernels().iter().all(|kernel| text.contains(kernel.name()))),
            Err(error) => prop_assert!((1..=text.split('\n').count()).contains(&error.line())),
        }
    }

    #[test]
    fn a_truncated_file_never_gives_a_wrong_signature(length in 0..REAL.len()) {
        if let Ok(part) = PtxInfo::parse(&REAL[..length]) {
            prop_assert!(PtxInfo::parse(REAL).unwrap().kernels().starts_with(part.kernels()));
        }
    }
}
