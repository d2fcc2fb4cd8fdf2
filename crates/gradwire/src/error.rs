//! Why no device was opened.

use std::fmt;

use gpu_select::{ErrorKind, Gpu};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why no device was opened. [`Error::kind`] tells whether to try again later.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Text that should name a device does not.
    #[error("{text:?} names no device: give auto, cpu, gpu, wait, or a GPU's CUDA index or UUID")]
    #[non_exhaustive]
    UnknownDevice {
        /// The text that was given.
        text: String,
    },

    /// A GPU was asked for, and none could be had.
    #[error("{}{cause}", Skipped::list(skipped))]
    #[non_exhaustive]
    NoUsableGpu {
        /// Why no further GPU was selected.
        cause: gpu_select::Error,
        /// The GPUs that were tried first.
        skipped: Vec<Skipped>,
    },
}

impl Error {
    /// The class of this error. Unlike that of its cause, it takes the skipped GPUs into account.
    pub fn kind(&self) -> ErrorKind {
        let Self::NoUsableGpu { cause, skipped } = self else {
            return ErrorKind::Invalid;
        };
        let any = |kind| skipped.iter().any(|gpu| gpu.kind() == kind);
        match cause.kind() {
            ErrorKind::Unsuitable if any(ErrorKind::Busy) => ErrorKind::Busy,
            ErrorKind::Unsuitable if any(ErrorKind::Broken) => ErrorKind::Broken,
            kind => kind,
        }
    }
}

/// A GPU that was selected, and then did not open or failed its health check.
#[derive(Clone, Debug)]
pub struct Skipped {
    pub(crate) gpu: Gpu,
    pub(crate) error: gpu_device::Error,
}

impl Skipped {
    /// Which GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// What went wrong with it.
    pub fn error(&self) -> &gpu_device::Error {
        &self.error
    }

    /// `Busy` if it was only taken or full, `Unsuitable` if it or its driver is too old, and else `Broken`.
    pub fn kind(&self) -> ErrorKind {
        use gpu_device::Error::{OutOfMemory, Unavailable, Unsupported};
        let code = self.error.driver_failure().map(|failure| failure.code());
        let full = gpu_device::cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
        match self.error {
            Unavailable { .. } | OutOfMemory { .. } => ErrorKind::Busy,
            _ if code == Some(full) => ErrorKind::Busy,
            Unsupported { .. } => ErrorKind::Unsuitable,
            _ => ErrorKind::Broken,
        }
    }

    /// The start of a line that goes on to say what happened after these.
    pub(crate) fn list(all: &[Self]) -> String {
        all.iter().map(|skipped| format!("{skipped}; ")).collect()
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "skipped {} ({})", self.gpu.uuid(), self.error)
    }
}
