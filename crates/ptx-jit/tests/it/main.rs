//! Tests that need neither a GPU nor NVRTC.

mod checks;
mod properties;
#[path = "../data/sample.rs"]
mod sample;
mod signatures;

#[test]
fn shared_types_cross_threads() {
    fn shared<T: Clone + Send + Sync>() {}
    shared::<ptx_jit::Module>();
    shared::<ptx_jit::Kernel>();
    shared::<ptx_jit::Global>();
    shared::<ptx_jit::Compiler>();
    shared::<(ptx_jit::Program, ptx_jit::Compiled, ptx_jit::PtxInfo)>();
    shared::<(ptx_jit::Linker<'_>, ptx_jit::Linked)>();
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    error::<ptx_jit::Error>();
}
