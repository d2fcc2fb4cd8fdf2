//! Loading cuDNN, and learning its version.

use std::fmt;
use std::sync::OnceLock;

use gpu_device::{Capability, CudaVersion, Library};

use crate::{Error, Result, sys};

/// What this crate calls. cudarc panics on a missing symbol, so each is looked up beforehand.
const SYMBOLS: &str = "cudnnGetVersion cudnnGetCudartVersion cudnnGetErrorString \
    cudnnGetLastErrorString cudnnCreate cudnnDestroy cudnnSetStream cudnnCreateTensorDescriptor \
    cudnnDestroyTensorDescriptor cudnnSetTensorNdDescriptor cudnnGetTensorNdDescriptor \
    cudnnGetTensorSizeInBytes cudnnBackendCreateDescriptor cudnnBackendDestroyDescriptor \
    cudnnBackendSetAttribute cudnnBackendGetAttribute cudnnBackendFinalize";

/// A release of cuDNN, such as 9.10.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    number: u32,
    cuda: CudaVersion,
}

impl Version {
    /// The 9 of 9.10.2.
    pub fn major(self) -> u32 {
        self.number / 10000
    }

    /// The 10 of 9.10.2.
    pub fn minor(self) -> u32 {
        self.number / 100 % 100
    }

    /// The 2 of 9.10.2.
    pub fn patch(self) -> u32 {
        self.number % 100
    }

    /// The CUDA release that it was built for.
    pub fn cuda(self) -> CudaVersion {
        self.cuda
    }

    /// Refuses a GPU that this build of cuDNN cannot run on. Cards before Turing need a version
    /// before 9.11 that was built for CUDA 12.
    pub(crate) fn check_capability(self, capability: Capability) -> Result<()> {
        let recent = self.number >= 91100 || self.cuda.major() >= 13;
        let needed = if recent {
            Capability::new(7, 5)
        } else {
            Capability::new(5, 0)
        };
        if capability < needed {
            return Err(Error::OldGpu {
                version: self,
                capability,
                needed,
            });
        }
        Ok(())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major(), self.minor(), self.patch())
    }
}

/// Loads cuDNN if need be, and gives its version. This needs no GPU.
///
/// # Errors
///
/// [`Error::Device`] if cuDNN 9 is not installed, which says where it looked and how to install it.
pub fn version() -> Result<Version> {
    static VERSION: OnceLock<Version> = OnceLock::new();
    if let Some(version) = VERSION.get() {
        return Ok(*version);
    }
    Library::Cudnn.load()?.require(SYMBOLS.split_whitespace())?;
    // SAFETY: neither call has a precondition.
    let (number, cuda) = unsafe {
        (
            sys::cudnnGetVersion() as u32,
            sys::cudnnGetCudartVersion() as u32,
        )
    };
    Ok(*VERSION.get_or_init(|| Version {
        number,
        cuda: CudaVersion::new(cuda / 1000, cuda % 1000 / 10),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_cards_need_an_old_cudnn() {
        let takes = |number, cuda, major, minor| {
            let version = Version {
                number,
                cuda: CudaVersion::new(cuda, 0),
            };
            version
                .check_capability(Capability::new(major, minor))
                .is_ok()
        };
        assert!(takes(91002, 12, 7, 0) && takes(91002, 12, 5, 0) && takes(92900, 13, 7, 5));
        assert!(!takes(91002, 12, 3, 7) && !takes(91100, 12, 7, 0) && !takes(91002, 13, 7, 0));
    }
}
