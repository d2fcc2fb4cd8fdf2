//! A stand-in for the CUDA driver that records what the host asks of it, and checks the order.
//!
//! Its GPU is as slow as CUDA allows: queued work runs only when the host waits for it. So a host
//! that reads a result too early finds stale bytes, on every run. A test also fails at once if
//! work leaves its allocation, uses freed memory, or races. Two jobs race if they use the same
//! bytes, one of them writes, and no stream, event or wait of the host puts one before the other.
//!
//! The driver's functions are in the test's own binary, and `shim` makes a `libcuda` that forwards
//! to them. The module that includes this one must include `build` and `process` beside it.
#![allow(dead_code, reason = "each crate's tests use a part")]

mod driver;
mod log;
mod memory;
mod modules;
pub(crate) mod shim;
pub(crate) mod timeline;

use std::process::Output;

#[allow(unused_imports, reason = "each crate's tests use a part")]
pub(crate) use self::{
    log::{Call, Log, calls_of},
    memory::Access,
    modules::Launch,
};
use self::{shim::Shim, timeline::gpu};
use super::process;

static DRIVER: Shim = Shim::new("libcuda.so.1", driver::exports);

/// Stands in for a kernel, by reading and writing the bytes that the real one would.
pub(crate) type Kernels = fn(&Launch, &mut Access<'_>);

/// Runs `test` in a process of its own, whose driver is the recorder.
pub(crate) fn run(kernels: Kernels, test: impl Fn()) {
    run_with(&[], kernels, &test);
}

/// As [`run`], with stand-ins for more libraries. It is not generic, so it is compiled only once.
pub(crate) fn run_with(others: &[&Shim], kernels: Kernels, test: &dyn Fn()) {
    let shims = [&[&DRIVER], others].concat();
    process::isolated(
        |_| shims.iter().for_each(|shim| shim.build()),
        || in_child(&shims, kernels, test),
    );
}

/// As [`run`], for a test that breaks a rule. The recorder's complaint must contain `words`.
pub(crate) fn run_to_complaint(words: &str, kernels: Kernels, test: fn()) {
    let body = || in_child(&[&DRIVER], kernels, &test);
    if let Some(Output { status, stderr, .. }) = process::output_of(|_| DRIVER.build(), body) {
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(!status.success() && stderr.contains(words), "{stderr}");
    }
}

fn in_child(shims: &[&Shim], kernels: Kernels, test: &dyn Fn()) {
    // A panic cannot unwind out of a driver call, and one in a rank would leave the others waiting.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(101);
    }));
    shims.iter().for_each(|shim| shim.load());
    modules::linker().kernels = Some(kernels);
    test();
    // Memory is checked when work runs, so work that nobody waited for must run too.
    timeline::wait_for_everything();
}

/// Chooses a GPU that runs all work as soon as it is queued. A correct host gets the same bytes
/// from it as from the slow one.
pub(crate) fn be_prompt(prompt: bool) {
    gpu().prompt = prompt;
}

/// Whether all queued work has run.
pub(crate) fn is_idle() -> bool {
    gpu().is_idle()
}

/// Whether the next work on the stream `later` would wait for all that `earlier` has been given.
pub(crate) fn follows(later: usize, earlier: usize) -> bool {
    gpu().follows(later, earlier)
}

/// Makes one launch fail, after `accepted` more have been queued.
pub(crate) fn refuse_a_launch_after(accepted: usize) {
    modules::linker().launches_before_refusal = Some(accepted);
}
