//! Tests that need only Rust.

mod hosts;
mod recipes;
#[cfg(target_os = "linux")]
mod recorded;
mod scale;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod transport;
