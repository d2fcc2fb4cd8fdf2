//! Tests that need only Rust.

mod hosts;
mod recipes;
mod recorded;
mod scale;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod transport;
