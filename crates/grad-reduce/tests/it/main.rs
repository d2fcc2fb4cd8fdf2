//! Tests that need only Rust.

#[path = "../support/by_hand.rs"]
mod by_hand;
#[path = "../support/data.rs"]
mod data;
mod plan;
