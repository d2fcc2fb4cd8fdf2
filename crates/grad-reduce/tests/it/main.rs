//! Tests that need only Rust.

mod plan;
mod scale;
#[path = "../support/mod.rs"]
mod support;
mod threads;
