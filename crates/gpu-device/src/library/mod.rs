//! Finding and loading NVIDIA's libraries.

mod alias;
mod load;
mod search;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{Error, Result};

/// One of NVIDIA's shared libraries.
///
/// [`load`](Self::load) takes a copy that the process already has, so as to share PyTorch's.
/// Otherwise it takes the first that loads from:
///
/// 1. the folders in `GPU_DEVICE_LIBRARY_PATH`, separated by colons;
/// 2. pip's `nvidia-*` wheels in the active virtual or conda environment, and conda's own packages;
/// 3. `CUDA_HOME` and `CUDA_PATH`;
/// 4. the system's search path, which includes `LD_LIBRARY_PATH`;
/// 5. `/usr/local/cuda`, and the wheels of the `python3` on `PATH` and of `pip install --user`.
///
/// The driver is sought in 1 and 4, and where WSL, NixOS and GKE put it. NVML is sought there
/// too, and beside the driver. CUDA 13's libraries are
/// preferred to CUDA 12's in the same folder, unless the driver is too old for them.
///
/// # Using cudarc's bindings
///
/// By itself cudarc tries a few bare names, which leave out `libnvrtc.so.13` and `libnccl.so.2`, and
/// panics if none loads. `load` makes the first of those names resolve to the copy that it found.
/// So, to use `cudarc::nvrtc`, `cudarc::nccl` or any other module: call `load`, pass the functions
/// that you need to [`require`](LoadedLibrary::require), then call cudarc as usual.
///
/// ```no_run
/// gpu_device::Library::Nccl.load()?.require(["ncclGetUniqueId", "ncclCommInitRank"])?;
/// // Calls of those two through `cudarc::nccl` now reach that library, and cannot panic.
/// # Ok::<(), gpu_device::Error>(())
/// ```
///
/// For a function that cudarc's bindings lack, use [`symbol`](LoadedLibrary::symbol). That also
/// avoids turning on a cudarc feature, which makes a `dynamic-linking` program link the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// The driver's `libcuda`.
    Driver,
    /// The run-time compiler.
    Nvrtc,
    /// Dense linear algebra.
    Cublas,
    /// Sparse linear algebra.
    Cusparse,
    /// Random numbers.
    Curand,
    /// Factorisations and solvers.
    Cusolver,
    /// Neural-network operations, version 9.
    Cudnn,
    /// Collectives.
    Nccl,
    /// The driver's management library, which reports each GPU's memory, load and processes.
    Nvml,
}

/// The names by which a library goes.
struct Names {
    title: &'static str,
    /// The `cublas` of `libcublas.so`.
    stem: &'static str,
    /// The number after `.so.` in CUDA 13 and in CUDA 12.
    abi: [u32; 2],
    /// Its folder under `site-packages/nvidia`. Most CUDA 13 wheels share `cu13` instead.
    wheel_folder: &'static str,
    /// A function that every version has.
    landmark: &'static str,
}

impl Library {
    /// Every library, for a report of what is installed.
    pub const ALL: &[Self] = &[
        Self::Driver,
        Self::Nvrtc,
        Self::Cublas,
        Self::Cusparse,
        Self::Curand,
        Self::Cusolver,
        Self::Cudnn,
        Self::Nccl,
        Self::Nvml,
    ];

    /// Finds and loads the library, once for the process. A failure is not remembered.
    ///
    /// # Errors
    ///
    /// [`Error::LibraryNotFound`], which says where it looked and what to install, or
    /// [`Error::StubDriver`].
    pub fn load(self) -> Result<&'static LoadedLibrary> {
        const COUNT: usize = Library::ALL.len();
        static LOADED: [OnceLock<LoadedLibrary>; COUNT] = [const { OnceLock::new() }; COUNT];
        static SEARCHING: [Mutex<()>; COUNT] = [const { Mutex::new(()) }; COUNT];

        let slot = &LOADED[self as usize];
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let _searching = SEARCHING[self as usize]
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let loaded = load::find(self)?;
        tracing::debug!("loaded {self} from {}", loaded.path.display());
        Ok(slot.get_or_init(|| loaded))
    }

    /// How to get the library, as a clause that starts with "install".
    pub fn remedy(self) -> String {
        let wheel = match self {
            Self::Driver => {
                return "install NVIDIA's driver, R525 or later (a container needs `--gpus all`)"
                    .into();
            }
            Self::Nvml => {
                return format!(
                    "install the package of NVIDIA's driver that has `nvidia-smi` (a container needs \
                     the `utility` capability), or name its folder in {}",
                    search::SETTING
                );
            }
            Self::Nvrtc => "cuda-nvrtc",
            _ => self.names().stem,
        };
        format!(
            "install it with `pip install nvidia-{wheel}-cu12`, or name its folder in {}",
            search::SETTING
        )
    }

    /// Whether it is installed with the driver, and not with the toolkit or a wheel.
    fn comes_with_driver(self) -> bool {
        matches!(self, Self::Driver | Self::Nvml)
    }

    const fn names(self) -> Names {
        let (title, stem, abi, wheel_folder, landmark) = match self {
            Self::Driver => ("the CUDA driver", "cuda", [1, 1], "", "cuInit"),
            Self::Nvrtc => ("NVRTC", "nvrtc", [13, 12], "cuda_nvrtc", "nvrtcVersion"),
            Self::Cublas => ("cuBLAS", "cublas", [13, 12], "cublas", "cublasCreate_v2"),
            Self::Cusparse => (
                "cuSPARSE",
                "cusparse",
                [12, 12],
                "cusparse",
                "cusparseCreate",
            ),
            Self::Curand => (
                "cuRAND",
                "curand",
                [10, 10],
                "curand",
                "curandCreateGenerator",
            ),
            Self::Cusolver => (
                "cuSOLVER",
                "cusolver",
                [12, 11],
                "cusolver",
                "cusolverDnCreate",
            ),
            Self::Cudnn => ("cuDNN", "cudnn", [9, 9], "cudnn", "cudnnGetVersion"),
            Self::Nccl => ("NCCL", "nccl", [2, 2], "nccl", "ncclGetVersion"),
            Self::Nvml => ("NVML", "nvidia-ml", [1, 1], "", "nvmlInit_v2"),
        };
        Names {
            title,
            stem,
            abi,
            wheel_folder,
            landmark,
        }
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names().title)
    }
}

/// A library that stays loaded until the process ends.
#[derive(Debug)]
pub struct LoadedLibrary {
    library: Library,
    path: PathBuf,
    handle: libloading::Library,
    /// The process in which this crate brought it into memory, unless it was there already.
    opened_in: Option<u32>,
}

impl LoadedLibrary {
    /// The file that it came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether this process may have got it from its parent, through a fork.
    pub(crate) fn may_be_inherited(&self) -> bool {
        self.opened_in != Some(std::process::id())
    }

    /// Looks up a function. The pointer is valid until the process ends.
    ///
    /// # Safety
    ///
    /// `F` must be an `unsafe extern "C" fn` type with the function's signature.
    ///
    /// # Errors
    ///
    /// [`Error::MissingSymbol`].
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name.as_bytes()) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| Error::MissingSymbol {
                library: self.library,
                path: self.path.clone(),
                symbol: name.into(),
            })
    }

    /// Checks that functions exist, since cudarc panics when it calls one that does not.
    ///
    /// # Errors
    ///
    /// [`Error::MissingSymbol`], for the first that is missing.
    pub fn require<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        // SAFETY: the addresses are not used.
        names
            .into_iter()
            .try_for_each(|name| unsafe { self.symbol::<*const ()>(name) }.map(drop))
    }
}
