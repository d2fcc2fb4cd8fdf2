//! What can go wrong, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use gpu_device::CudaVersion;

use crate::{Arch, Mismatch, Version};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from this crate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A library is missing, or a driver call failed.
    #[error(transparent)]
    Device(#[from] gpu_device::Error),

    /// The file given to [`Compiler::open`](crate::Compiler::open) is not a usable NVRTC.
    #[error("cannot load NVRTC from {}: {reason}", path.display())]
    #[non_exhaustive]
    OpenCompiler { path: PathBuf, reason: String },

    /// NVRTC refused the source or an option.
    #[error("cannot compile {name} ({status}){}", below(log))]
    #[non_exhaustive]
    Compile {
        name: String,
        status: String,
        log: String,
    },

    /// The driver's linker refused an input, or, if `input` is `None`, could not join them.
    #[error("cannot link {} (CUDA error {code}){}", input.as_deref().unwrap_or("the inputs"), below(log))]
    #[non_exhaustive]
    Link {
        input: Option<String>,
        code: u32,
        log: String,
    },

    /// The PTX comes from a newer CUDA than the driver's.
    #[error(
        "{name} is PTX {ptx}, but the driver is for CUDA {driver}{}; update the driver, or compile \
         with CUDA {driver} or older{}",
        supported.map(|newest| format!(" and reads PTX up to {newest}")).unwrap_or_default(),
        below(log)
    )]
    #[non_exhaustive]
    PtxTooNew {
        name: String,
        ptx: Version,
        supported: Option<Version>,
        driver: CudaVersion,
        log: String,
    },

    /// The code was built for another GPU.
    #[error(
        "{name} was built for {}, but the GPU is {needed}; compile it for {needed}, or as PTX for \
         that or an older architecture{}",
        built_for.map_or("other architectures".into(), |arch| arch.to_string()),
        below(log)
    )]
    #[non_exhaustive]
    WrongArch {
        name: String,
        built_for: Option<Arch>,
        needed: Arch,
        log: String,
    },

    /// An input's file cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read { path: PathBuf, cause: io::Error },

    /// An input or an option was refused before it reached the driver or the compiler.
    #[error("cannot use {name}: {reason}")]
    #[non_exhaustive]
    InvalidInput { name: String, reason: String },

    /// The module has no kernel of that name.
    #[error("the module has no kernel {name:?}; {}", choices(known))]
    #[non_exhaustive]
    UnknownKernel { name: String, known: Vec<String> },

    /// The module has no global variable of that name.
    #[error("the module has no global {name:?}; {}", choices(known))]
    #[non_exhaustive]
    UnknownGlobal { name: String, known: Vec<String> },

    /// The values do not fill a global variable exactly.
    #[error("the global `{name}` has {bytes} bytes, which does not match {given_bytes} bytes")]
    #[non_exhaustive]
    GlobalSize {
        name: String,
        bytes: usize,
        given_bytes: usize,
    },

    /// A kernel cannot have that much dynamic shared memory on this GPU.
    #[error(
        "`{kernel}` cannot have {requested} bytes of dynamic shared memory: this GPU leaves it {limit}"
    )]
    #[non_exhaustive]
    SharedMemory {
        kernel: String,
        requested: u32,
        limit: u32,
    },

    /// A launch does not fit its kernel, and was not queued.
    #[error("cannot launch `{kernel}`: {mismatch}")]
    #[non_exhaustive]
    Launch { kernel: String, mismatch: Mismatch },
}

impl Error {
    /// The whole log of the compiler or the linker, if one of them failed. The message ends with it.
    pub fn log(&self) -> Option<&str> {
        match self {
            Self::Compile { log, .. }
            | Self::Link { log, .. }
            | Self::PtxTooNew { log, .. }
            | Self::WrongArch { log, .. } => Some(log),
            _ => None,
        }
    }
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::Read {
        path: path.to_owned(),
        cause,
    })
}

fn below(log: &str) -> String {
    if log.is_empty() {
        String::new()
    } else {
        format!(":\n{log}")
    }
}

fn choices(known: &[String]) -> String {
    if known.is_empty() {
        "it has none".into()
    } else {
        format!("it has: {}", known.join(", "))
    }
}
