//! Makes a doctest of every Rust sample in the manual. `tests/test_docs.py` checks that no page
//! with one is missing here.
#![cfg(doctest)]

#[doc = include_str!("../../docs/crates.md")]
mod crates {}
