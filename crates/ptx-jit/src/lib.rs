#![doc = include_str!("../README.md")]

mod arch;
mod cache;
mod context;
mod cubin;
mod error;
mod global;
mod kernel;
mod launch;
mod link;
mod module;
mod nvrtc;
mod occupancy;
mod ptx;
mod version;

pub use gpu_device::cudarc::driver::LaunchConfig;
pub use {bytemuck, gpu_device, half};

pub use crate::arch::Arch;
pub use crate::cache::Cache;
pub use crate::error::{Error, Result};
pub use crate::global::Global;
pub use crate::kernel::Kernel;
pub use crate::launch::{Arg, Mismatch};
pub use crate::link::{Format, Input, Linked, Linker};
pub use crate::module::Module;
pub use crate::nvrtc::{Compiled, Compiler, Program, Target};
pub use crate::ptx::{Kind, Param, ParseError, PtxInfo, Signature, Type};
pub use crate::version::Version;
