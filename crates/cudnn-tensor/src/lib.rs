#![doc = include_str!("../README.md")]

mod backend;
mod classic;
mod element;
mod error;
mod handle;
mod layout;
mod library;
mod status;

/// cudarc's bindings. They can be called once [`version`], or making a descriptor or a handle, has
/// succeeded, and before that they panic if cuDNN is not on the system's search path.
pub use cudarc::cudnn::sys;
#[cfg(feature = "cudnn-sys")]
pub use cudnn_sys;
pub use {gpu_device, half};

pub use backend::{BackendDescriptor, BackendOptions};
pub use classic::Descriptor;
pub use element::Element;
pub use error::{Error, Result};
pub use handle::Handle;
pub use layout::Layout;
pub use library::{Version, version};
pub use status::check;
