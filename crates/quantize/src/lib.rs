#![doc = include_str!("../README.md")]

mod codec;
mod columns;
mod cpu;
mod element;
mod error;
mod gpu;
mod layout;
mod lossless;
mod operation;
pub mod pipeline;
pub mod reference;
mod residual;
mod rows;

pub use codec::Codec;
pub use columns::{ColumnScales, Columns};
pub use cpu::{Cpu, InstructionSet};
pub use element::{Element, ElementType, Wide};
pub use error::{Error, Result};
pub use gpu::{DeviceResidual, Gpu, Lossless};
pub use gpu_device;
pub use half::{bf16, f16};
pub use layout::{Layout, LayoutBuilder};
pub use lossless::ValueType;
pub use operation::{Decode, Encode, Factors, SEEDS_IN_A_STEP};
pub use ptx_jit;
pub use residual::{HostResidual, Residual, rescale_residual};
