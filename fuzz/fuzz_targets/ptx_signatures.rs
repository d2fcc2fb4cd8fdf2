//! The signature reader never panics, and a comment in front changes nothing but line numbers.
//!
//! Seed it with `crates/ptx-jit/tests/data`.

#![no_main]

use ptx_jit::{LaunchConfig, PtxInfo, args};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}');
    match (
        PtxInfo::parse(text),
        PtxInfo::parse(&format!("// .entry {{\n{text}")),
    ) {
        (Ok(plain), Ok(commented)) => {
            assert_eq!(plain, commented);
            for kernel in plain.kernels() {
                let fits = kernel.check(&LaunchConfig::for_num_elems(1), &args![1_u64, 1.0_f32]);
                assert!(fits.is_err() || kernel.params().len() == 2);
            }
        }
        (Err(plain), Err(commented)) => assert_eq!(plain.line() + 1, commented.line()),
        different => panic!("{different:?}"),
    }
});
