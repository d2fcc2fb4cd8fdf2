//! What can go wrong, and what to do about it.

use gpu_device::Capability;

use crate::{Layout, Version};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from this crate. An `axis` counts in the shape as the caller gave it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A shape and its strides differ in length.
    #[error("a shape of {dims} axes came with {strides} strides")]
    #[non_exhaustive]
    StrideCount { dims: usize, strides: usize },

    /// There are more axes than cuDNN takes.
    #[error(
        "the tensor has {rank} axes with its batch, but cuDNN takes {}",
        Layout::MAX_RANK
    )]
    #[non_exhaustive]
    TooManyAxes { rank: usize },

    /// The batch is empty.
    #[error("the batch size is 0, but cuDNN takes no empty tensor; skip the operation")]
    EmptyBatch,

    /// Another axis is empty.
    #[error("axis {axis} has size 0, but cuDNN takes no empty tensor; skip the operation")]
    #[non_exhaustive]
    EmptyAxis { axis: usize },

    /// An axis is broadcast by its stride.
    #[error("axis {axis} has size {size} and stride 0; to broadcast it, give it size 1")]
    #[non_exhaustive]
    ZeroStride { axis: usize, size: usize },

    /// The count, span or a stride is past [`Layout::MAX_ELEMENTS`].
    #[error("a tensor of shape {dims:?} would hold or span 2^60 elements or more")]
    #[non_exhaustive]
    TooLarge { dims: Vec<usize> },

    /// More samples would land on the ones that are there.
    #[error(
        "the batch cannot grow: its stride is {stride}, but a sample spans {sample_span} elements"
    )]
    #[non_exhaustive]
    InterleavedBatch { stride: usize, sample_span: usize },

    /// The layout does not fit the classic descriptor's 32 bits.
    #[error(
        "the tensor's {what} is {value} elements, but the classic descriptor takes less than \
        2^31; use a smaller batch or a `BackendDescriptor`"
    )]
    #[non_exhaustive]
    TooLargeForClassic { what: &'static str, value: usize },

    /// The GPU is older than this cuDNN supports.
    #[error(
        "cuDNN {version} needs compute capability {needed}, but the GPU has {capability}; cuDNN \
        9.10 for CUDA 12 is the last to support 5.0 to 7.0"
    )]
    #[non_exhaustive]
    OldGpu {
        version: Version,
        capability: Capability,
        needed: Capability,
    },

    /// cuDNN refused a call. `explanation` is its own, and is empty where it gives none.
    #[error("cuDNN failed to {operation}: {name}{}{explanation}", if explanation.is_empty() { "" } else { ": " })]
    #[non_exhaustive]
    Cudnn {
        operation: String,
        status: u32,
        name: String,
        explanation: String,
    },

    /// cuDNN is missing, or the driver failed.
    #[error(transparent)]
    Device(#[from] gpu_device::Error),
}
