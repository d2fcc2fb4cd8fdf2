//! Tests of NVRTC and its cache, which need no GPU. Run them with `cargo xtask ci libs`.

mod cache;
mod compile;
mod includes;
#[path = "../data/sample.rs"]
mod sample;

use ptx_jit::{Arch, Compiler, Target};

const PTX: Target = Target::Ptx(Arch::sm(80));
const CUBIN: Target = Target::Cubin(Arch::sm(80));

/// NVRTC of that major version, with no cache.
fn nvrtc(major: u32) -> Compiler {
    let path =
        std::env::var_os(format!("TEST_NVRTC_{major}")).expect("`cargo xtask ci libs` sets this");
    // SAFETY: the file is from NVIDIA's wheel.
    let compiler = unsafe { Compiler::open(path) }.unwrap();
    assert_eq!(compiler.version().major(), major);
    compiler.with_cache(None)
}

/// A kernel that stores `value`.
fn storing(value: impl std::fmt::Display) -> String {
    format!("extern \"C\" __global__ void store(int* out) {{ *out = {value}; }}\n")
}
