#![doc = include_str!("../README.md")]
#![cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "the GPU and the pipeline use more")
)]

mod codec;
mod columns;
mod cpu;
mod cuda_traits;
mod element;
mod error;
#[cfg(feature = "cuda")]
mod gpu;
mod layout;
mod lossless;
mod operation;
#[cfg(feature = "cuda")]
pub mod pipeline;
pub mod reference;
mod residual;
mod rows;

pub use codec::Codec;
pub use columns::{ColumnScales, Columns};
pub use cpu::{Cpu, InstructionSet};
pub use element::{Element, ElementType, Wide};
pub use error::{Error, Result};
#[cfg(feature = "cuda")]
pub use gpu::{DeviceResidual, Gpu, Lossless};
#[cfg(feature = "cuda")]
pub use gpu_device;
pub use half::{bf16, f16};
pub use layout::{Layout, LayoutBuilder};
pub use lossless::ValueType;
pub use operation::{Decode, Encode, Factors, SEEDS_IN_A_STEP};
#[cfg(feature = "cuda")]
pub use ptx_jit;
pub use residual::{HostResidual, Residual, rescale_residual};
