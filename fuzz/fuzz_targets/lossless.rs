//! The lossless decoder never panics, and agrees with its reference on any bytes.

#![no_main]

use gradwire::quantize::{Cpu, ValueType, reference};

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8], &[u8])| {
    let (choice, base, block) = input;
    let kinds = [
        ValueType::Bytes,
        ValueType::F8E4M3,
        ValueType::Bf16,
        ValueType::F32,
    ];
    let packed = [&(block.len() as u32).to_le_bytes(), block].concat();
    let (kind, mut ours, mut expected) =
        (kinds[usize::from(choice % 4)], base.to_vec(), base.to_vec());
    let is_read = reference::apply_lossless(kind, &packed, &mut expected).is_ok();
    assert_eq!(
        Cpu::new().apply_lossless(kind, &packed, &mut ours).is_ok(),
        is_read
    );
    assert!(!is_read || ours == expected);
});
