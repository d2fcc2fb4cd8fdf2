#![doc = include_str!("../README.md")]
#![cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "the GPU's reducer uses more")
)]

mod bucket;
mod bundle;
mod coding;
mod engine;
mod error;
mod policy;
mod reducer;
pub mod schedule;
mod seed;

pub use bundle::Bundle;
#[cfg(feature = "nccl")]
pub use engine::nccl::Nccl;
pub use engine::{Group, Transport};
pub use error::{Error, Result};
#[cfg(feature = "cuda")]
pub use gpu_device;
#[cfg(feature = "mpi")]
pub use mpi;
pub use policy::{Levels, Op, Optimizer, Policy, Tensor, Travel};
pub use quantize::{self, Codec};
#[cfg(feature = "cuda")]
pub use reducer::GpuReducer;
pub use reducer::{CpuReducer, Pending, Setup};
pub use seed::Round;

const MOST_RANKS: usize = 1 << 16;
