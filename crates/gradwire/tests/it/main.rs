//! Tests of the facade and the command that need no GPU.
#![cfg(target_os = "linux")]

mod bad_input;
mod bench;
mod compare;
mod devices;
mod interface;
mod losses;
mod lossless;
mod npy;
#[path = "../../../gpu-select/tests/support/old_file_system.rs"]
mod old_file_system;
mod pack;
mod probe;
mod residual;
mod run;
#[path = "../support/mod.rs"]
mod support;
mod survival;

use support::Sandbox;

/// With no GPU in sight, whatever the machine has.
fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::of(env!("CARGO_BIN_EXE_gradwire"));
    sandbox.set("CUDA_VISIBLE_DEVICES", "");
    sandbox
}

/// The keys of a JSON object, sorted and separated by blanks.
fn keys(object: &serde_json::Value) -> String {
    let mut keys = Vec::from_iter(object.as_object().unwrap().keys().cloned());
    keys.sort();
    keys.join(" ")
}
