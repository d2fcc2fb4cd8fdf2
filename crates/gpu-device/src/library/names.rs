//! NVIDIA's libraries, and the names under which each is installed.

use std::fmt;

/// The environment variable whose folders are searched first.
pub(super) const SETTING: &str = "GPU_DEVICE_LIBRARY_PATH";

/// One of NVIDIA's shared libraries.
///
/// [`load`](Self::load) takes a copy that the process already has, so as to share PyTorch's.
/// Otherwise it takes the first that loads from:
///
/// 1. the folders in `GPU_DEVICE_LIBRARY_PATH`, separated as those of `PATH` are;
/// 2. pip's `nvidia-*` wheels in the active virtual or conda environment, and conda's own packages;
/// 3. `CUDA_HOME` and `CUDA_PATH`;
/// 4. the system's search path, which includes `LD_LIBRARY_PATH`, or `PATH` on Windows;
/// 5. `/usr/local/cuda` or the folders of cuDNN's installer for Windows, and the wheels of the
///    Python on `PATH` and of `pip install --user`.
///
/// The driver is sought in 1 and 4, and where WSL, NixOS and GKE put it. NVML is sought there
/// too, and beside the driver. CUDA 13's libraries are
/// preferred to CUDA 12's in the same folder, unless the driver is too old for them. On macOS
/// nothing is found.
///
/// # Using cudarc's bindings
///
/// By itself cudarc tries a few bare names, which leave out `libnvrtc.so.13` and `libnccl.so.2`, and
/// panics if none loads. `load` makes the first of those names resolve to the copy that it found.
/// So, to use `cudarc::nvrtc`, `cudarc::nccl` or any other module: call `load`, pass the functions
/// that you need to [`require`](super::LoadedLibrary::require), then call cudarc as usual.
///
/// ```no_run
/// gpu_device::Library::Nccl.load()?.require(["ncclGetUniqueId", "ncclCommInitRank"])?;
/// // Calls of those two through `cudarc::nccl` now reach that library, and cannot panic.
/// # Ok::<(), gpu_device::Error>(())
/// ```
///
/// Windows cannot give a DLL a second name. There, a cudarc that binds CUDA 12 does not reach CUDA 13's
/// cuBLAS and NVRTC, whose files are named for their version. Use `symbol` for those, as these crates do.
///
/// For a function that cudarc's bindings lack, use [`symbol`](super::LoadedLibrary::symbol). That also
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
pub(super) struct Names {
    title: &'static str,
    /// The `cublas` of `libcublas.so`.
    pub(super) stem: &'static str,
    /// The number in its file's name in CUDA 13 and in CUDA 12.
    pub(super) abi: [u32; 2],
    /// Its folder under `site-packages/nvidia`. Most CUDA 13 wheels share `cu13` instead.
    pub(super) wheel_folder: &'static str,
    /// A function that every version has.
    pub(super) landmark: &'static str,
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

    /// How to get the library, as a clause that starts with "install".
    pub fn remedy(self) -> String {
        let wheel = match self {
            _ if cfg!(not(any(target_os = "linux", windows))) => {
                return "install the program on Linux or Windows, since NVIDIA makes no CUDA \
                        driver for this system"
                    .into();
            }
            Self::Nccl if cfg!(windows) => {
                return "install the program on Linux or WSL, since NVIDIA ships no NCCL for Windows"
                    .into();
            }
            Self::Driver => {
                return "install NVIDIA's driver, R525 or later (a container needs `--gpus all`)"
                    .into();
            }
            Self::Nvml => {
                return format!(
                    "install the package of NVIDIA's driver that has `nvidia-smi` (a container needs \
                     the `utility` capability), or name its folder in {}",
                    SETTING
                );
            }
            Self::Nvrtc => "cuda-nvrtc",
            _ => self.names().stem,
        };
        format!(
            "install it with `pip install nvidia-{wheel}-cu12`, or name its folder in {}",
            SETTING
        )
    }

    /// Whether it is installed with the driver, and not with the toolkit or a wheel.
    pub(super) fn comes_with_driver(self) -> bool {
        matches!(self, Self::Driver | Self::Nvml)
    }

    pub(super) const fn names(self) -> Names {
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
