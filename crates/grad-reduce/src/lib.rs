#![doc = include_str!("../README.md")]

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
pub use gpu_device;
#[cfg(feature = "mpi")]
pub use mpi;
pub use policy::{Levels, Op, Optimizer, Policy, Tensor, Travel};
pub use quantize::{self, Codec};
pub use reducer::{CpuReducer, GpuReducer, Pending, Setup};
pub use seed::Round;

const MOST_RANKS: usize = 1 << 16;
