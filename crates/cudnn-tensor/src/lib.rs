#![doc = include_str!("../README.md")]

mod backend;
mod classic;
mod element;
mod error;
mod handle;
mod layout;
mod library;

/// cudarc's bindings. They can be called once [`version`], or making a descriptor or a handle, has
/// succeeded, and before that they panic if cuDNN is not on the system's search path.
pub use cudarc::cudnn::sys;
pub use gpu_device;

pub use backend::{BackendDescriptor, BackendOptions};
pub use classic::Descriptor;
pub use element::Element;
pub use error::{Error, Result};
pub use handle::Handle;
pub use layout::Layout;
pub use library::{Version, check, version};
