//! What can go wrong, and what to do about it.

use std::fmt;
use std::path::PathBuf;

use crate::{Capability, ComputeMode, CudaVersion, DeviceId, Library, MemoryUsage};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from this crate, or from a driver call that went through [`During`](crate::During).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// One of NVIDIA's libraries is not installed, or no copy of it can be loaded.
    #[error("{library} was not found; {}. Looked in: {}{}", library.remedy(), searched.join(", "),
        rejected.iter().map(|why| format!("; rejected {why}")).collect::<String>())]
    #[non_exhaustive]
    LibraryNotFound {
        library: Library,
        searched: Vec<String>,
        rejected: Vec<String>,
    },

    /// The only `libcuda` is the one that the toolkit ships for linking.
    #[error("{} is the CUDA toolkit's stub, not a driver; {}, and keep `stubs` folders out of \
        LD_LIBRARY_PATH", path.display(), Library::Driver.remedy())]
    #[non_exhaustive]
    StubDriver { path: PathBuf },

    /// A library is too old to have a function.
    #[error("{library} at {} lacks {symbol}, so it is too old; {}", path.display(), library.remedy())]
    #[non_exhaustive]
    MissingSymbol {
        library: Library,
        path: PathBuf,
        symbol: String,
    },

    /// No visible GPU has this index or UUID.
    #[error(
        "there is no GPU {wanted} among the {visible} visible to CUDA; check `nvidia-smi -L` \
        and CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchDevice { wanted: DeviceId, visible: usize },

    /// Text that should name a GPU does not.
    #[error("{text:?} is not {expected}")]
    #[non_exhaustive]
    InvalidId {
        text: String,
        expected: &'static str,
    },

    /// The GPU refuses a context: another process holds it in exclusive mode, or it is prohibited.
    #[error(
        "GPU {index} is unavailable: {failure}. Its compute mode is {mode}; choose another \
        GPU, or wait until this one is free"
    )]
    #[non_exhaustive]
    Unavailable {
        index: usize,
        mode: ComputeMode,
        failure: DriverFailure,
    },

    /// CUDA was used in the process that this one was forked from.
    #[error(
        "cannot {operation}: this process is a fork of one that had used CUDA, which does not \
        survive a fork; spawn a new process, or fork before the first CUDA call"
    )]
    #[non_exhaustive]
    Forked { operation: String },

    /// A driver call failed, and the context is still usable.
    #[error("{0}")]
    Driver(DriverFailure),

    /// A fault, such as a kernel's illegal access, has ruined the context.
    #[error(
        "cannot {operation}: the CUDA context is lost, and the process must be restarted. The \
        first error, which earlier work on the GPU may have caused, was: {cause}"
    )]
    #[non_exhaustive]
    ContextLost {
        operation: String,
        cause: DriverFailure,
    },

    /// A call of cuBLAS, cuSPARSE, cuRAND or cuSOLVER failed, and the context is still usable.
    #[error("{library} failed to {operation}: status {status} ({name})")]
    #[non_exhaustive]
    LibraryCall {
        library: Library,
        operation: String,
        status: u32,
        name: String,
    },

    /// The card or its driver is too old for this project's kernels.
    #[error(
        "this GPU has capability {capability} and its driver supports CUDA {driver}, but \
        capability 7.0 and CUDA 12.0 (driver R525) are needed"
    )]
    #[non_exhaustive]
    Unsupported {
        capability: Capability,
        driver: CudaVersion,
    },

    /// The GPU got the health check's matrix product wrong.
    #[error(
        "GPU {index} multiplies wrongly: it gave {mismatch}; use another GPU, and look for \
        Xid errors in the kernel's log"
    )]
    #[non_exhaustive]
    Unhealthy { index: usize, mismatch: String },

    /// The allocator's cap, or the GPU, has no room for a request.
    #[error("out of GPU memory: asked for {} with {usage}", crate::usage::mib(*asked_bytes))]
    #[non_exhaustive]
    OutOfMemory {
        asked_bytes: u64,
        usage: MemoryUsage,
    },

    /// A stream cannot be allocated on.
    #[error(
        "the allocator of GPU {index} needs a stream of its own context, and not CUDA's \
        per-thread default stream; use `Device::stream`"
    )]
    #[non_exhaustive]
    WrongStream { index: usize },

    /// A buffer would be larger than the address space.
    #[error("{len} values of {value_bytes} bytes are more than can be addressed")]
    #[non_exhaustive]
    TooLarge { len: usize, value_bytes: usize },

    /// A pinned buffer is shorter than the device memory that it is copied to or from.
    #[error("the pinned buffer holds {len} values, but the copy needs {needed}")]
    #[non_exhaustive]
    TooShort { len: usize, needed: usize },
}

impl Error {
    /// Whether every later call on the same context will fail too.
    pub fn is_context_lost(&self) -> bool {
        matches!(self, Self::ContextLost { .. })
    }

    /// The driver's own error, if there was one. For a lost context it is the first.
    pub fn driver_failure(&self) -> Option<&DriverFailure> {
        match self {
            Self::Driver(failure)
            | Self::Unavailable { failure, .. }
            | Self::ContextLost { cause: failure, .. } => Some(failure),
            _ => None,
        }
    }
}

/// One failed driver call, in CUDA's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverFailure {
    pub(crate) operation: String,
    pub(crate) code: u32,
    pub(crate) name: String,
    pub(crate) text: String,
}

impl DriverFailure {
    /// What was being done.
    pub fn operation(&self) -> &str {
        &self.operation
    }

    /// The `CUresult`, as a number.
    pub fn code(&self) -> u32 {
        self.code
    }

    /// CUDA's name for the error, such as `CUDA_ERROR_ILLEGAL_ADDRESS`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// CUDA's description of the error.
    pub fn text(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for DriverFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "failed to {}: {} ({})",
            self.operation, self.name, self.text
        )
    }
}

impl std::error::Error for DriverFailure {}

/// The size in bytes of `len` values of `T`.
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    std::alloc::Layout::array::<T>(len)
        .map(|layout| layout.size())
        .map_err(|_| Error::TooLarge {
            len,
            value_bytes: size_of::<T>(),
        })
}
