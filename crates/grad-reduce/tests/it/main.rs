//! Tests that need only Rust.

mod hosts;
mod plan;
mod recorded;
mod scale;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod threads;
