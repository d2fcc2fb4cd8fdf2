#![doc = include_str!("../README.md")]

mod engine;
mod error;
mod fingerprint;
mod plan;
mod policy;
mod reducer;
mod seed;
mod steps;

pub use engine::Group;
#[cfg(feature = "nccl")]
pub use engine::nccl::Nccl;
pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use gpu_device;
#[cfg(feature = "mpi")]
pub use mpi;
pub use plan::Plan;
pub use policy::{Policy, Tensor};
pub use quantize::{self, Codec};
pub use reducer::{CpuReducer, GpuReducer, Pending, Setup};
pub use seed::Round;
pub use steps::{CpuSteps, GpuSteps};
