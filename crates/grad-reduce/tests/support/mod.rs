//! What the three test binaries share. Each uses a part.
#![allow(dead_code)]

pub(crate) mod by_hand;
pub(crate) mod cases;
pub(crate) mod data;
pub(crate) mod member;
pub(crate) mod process;
