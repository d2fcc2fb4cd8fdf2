#![doc = include_str!("../README.md")]

mod error;
mod fingerprint;
mod plan;
mod policy;
mod seed;
mod steps;

pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use plan::Plan;
pub use policy::{Policy, Tensor};
pub use quantize::{self, Codec};
pub use seed::Round;
pub use steps::{CpuSteps, GpuSteps};
