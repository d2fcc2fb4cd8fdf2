//! Tests that need only Rust.

mod hosts;
mod plan;
mod scale;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod threads;
