//! What can go wrong.

use crate::{Codec, ElementType, InstructionSet};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A refused call has changed none of its buffers.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No codec has this name.
    #[error("unknown codec {name:?}; choose one of {}", codec_names())]
    #[non_exhaustive]
    UnknownCodec {
        /// The name that was given.
        name: String,
    },

    /// The codec's codes are wider than the values.
    #[error("{codec} needs f64 values; cntk32 is lossless for the other types")]
    #[non_exhaustive]
    CodecTooWide {
        /// The codec that was asked for.
        codec: Codec,
    },

    /// The values or their packed form cannot be addressed.
    #[error("{what} is too large: its size in bytes overflows")]
    #[non_exhaustive]
    TooLarge {
        /// What was asked for.
        what: String,
    },

    /// A buffer or list has another length than its layout needs.
    #[error("{what} has length {actual}, but the layout needs {expected}")]
    #[non_exhaustive]
    Length {
        /// Which argument.
        what: &'static str,
        /// The length that the layout needs.
        expected: usize,
        /// The length that was given.
        actual: usize,
    },

    /// A layout for f64 met narrower values, or the reverse.
    #[error("a layout computed in {layout} cannot be used with {values} values")]
    #[non_exhaustive]
    Precision {
        /// The type that the layout computes in.
        layout: ElementType,
        /// The type that was given.
        values: ElementType,
    },

    /// A range of values is out of bounds, or cuts through a column or block.
    #[error(
        "values {start}..{end} are not whole columns or blocks of a layout of {len}; \
         round with Layout::boundary"
    )]
    #[non_exhaustive]
    Range {
        /// The start of the range.
        start: usize,
        /// Its end.
        end: usize,
        /// Values in the layout.
        len: usize,
    },

    /// The two layouts of a recode do not describe the same tensors.
    #[error(
        "cannot recode tensor {tensor}: both layouts need the same shapes, \
         and codecs of one family (rot, cntk or exact)"
    )]
    #[non_exhaustive]
    LayoutsDiffer {
        /// The index of the first tensor that differs.
        tensor: usize,
    },

    /// Bytes of the lossless codec cannot be decoded. The output may have been changed.
    #[error("the packed bytes are damaged, or belong to another tensor or base: {reason}")]
    #[non_exhaustive]
    Damaged {
        /// What is wrong with them.
        reason: &'static str,
    },

    /// Bytes of the lossless codec are changes, and no base was given.
    #[error("the packed bytes hold changes, so they need the base that they were packed with")]
    NeedsBase,

    /// An option has a value that makes no sense for this call.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidOption {
        /// The option, and what it allows.
        reason: &'static str,
    },

    /// This processor lacks the instructions.
    #[error("this processor has no {requested}; the best that it has is {best}")]
    #[non_exhaustive]
    UnsupportedInstructions {
        /// What was asked for.
        requested: InstructionSet,
        /// The best that is available.
        best: InstructionSet,
    },

    /// The operating system refused more threads.
    #[error("cannot start {threads} threads: {cause}")]
    #[non_exhaustive]
    Threads {
        /// How many were asked for.
        threads: usize,
        /// The system's reason.
        cause: String,
    },

    /// A stream or buffer belongs to another GPU.
    #[error("{what} is not in the CUDA context that this codec was made for")]
    #[non_exhaustive]
    OtherContext {
        /// Which argument.
        what: &'static str,
    },

    /// The driver failed.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Device(#[from] gpu_device::Error),

    /// A kernel could not be loaded or launched.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Kernel(#[from] ptx_jit::Error),
}

fn codec_names() -> String {
    Codec::ALL
        .iter()
        .map(|codec| codec.name())
        .collect::<Vec<_>>()
        .join(", ")
}
