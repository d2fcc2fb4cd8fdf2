//! The command's readers never panic, and whatever they accept can be read and decoded in full.
//!
//! Seed it with `crates/gradwire/tests/data`.

#![no_main]

#[allow(dead_code, unused_imports, reason = "the writers are not fuzzed")]
#[path = "../../crates/gradwire/src/bin/gradwire/files/mod.rs"]
mod files;

use files::packed::Manifest;
use files::{Source, Tensor, TensorFile, residual};
use gradwire::quantize::{Cpu, Decode, ElementType};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes.to_vec());
    // With the header's length mended, so that edits which change it get past the first check.
    let rest = bytes.get(8..).unwrap_or_default();
    if let Some(end) = rest.windows(3).position(|end| end == b"]}}") {
        let padding = rest[end + 3..].iter().take_while(|&&byte| byte == b' ');
        let len = (end + 3 + padding.count()) as u64;
        check([&len.to_le_bytes(), rest].concat());
    }
});

fn check(bytes: Vec<u8>) {
    let Ok(file) = TensorFile::parse(Source::Memory(bytes.into())) else {
        return;
    };
    let read = |tensor: &Tensor| {
        let mut bytes = vec![0; tensor.size()];
        file.read(tensor, 0, &mut bytes).unwrap();
        bytes
    };
    file.tensors.values().for_each(|tensor| drop(read(tensor)));
    let _ = residual::check(&file, &residual::tensors_for(&file.tensors).unwrap());
    let _ = Manifest::read(&file);

    // No fuzzer finds a checksum, and anybody who means harm can compute one.
    let Ok(mut manifest) = Manifest::parse(&file) else {
        return;
    };
    for (name, tensor) in &manifest.tensors {
        let Some(layout) = manifest.coding(name).unwrap() else {
            continue;
        };
        let (how, packed) = (Decode::new(&layout), read(&file.tensors[name]));
        match tensor.element() {
            Some(ElementType::F64) => {
                Cpu::new().decode(how, &packed, &mut vec![0.0_f64; tensor.len()])
            }
            _ => Cpu::new().decode(how, &packed, &mut vec![0.0_f32; tensor.len()]),
        }
        .unwrap();
    }
    let _ = (manifest.source).header(&mut manifest.tensors, manifest.metadata.as_ref(), 0);
}
