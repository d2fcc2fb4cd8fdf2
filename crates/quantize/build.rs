//! Sets `cfg(optimized)` unless the build has `opt-level = 0`.
//!
//! The CPU's kernels are inlined whole into one function for each instruction set. Without
//! optimisation, every variable of every inlined call has a place of its own on the stack, and
//! such a function's frame has megabytes. So they are inlined only under this setting.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimized)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimized");
    }
}
