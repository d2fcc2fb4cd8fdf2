#![doc = include_str!("../README.md")]

mod choice;
mod chosen;
mod error;
mod request;

pub use choice::DeviceChoice;
pub use chosen::ChosenDevice;
pub use error::{Error, Result, Skipped};
pub use request::DeviceRequest;

#[cfg(feature = "cudnn")]
pub use cudnn_tensor;
pub use {gpu_device, gpu_select, grad_reduce, ptx_jit, quantize};
