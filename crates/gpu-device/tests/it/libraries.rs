use std::path::Path;
use std::process::Command;

use gpu_device::{Device, Error, Library};

use crate::build::{DRIVER, shared_library};
use crate::process::isolated;
use crate::{ask, fake_driver, scratch};

const SITE: &str = "lib/python3.12/site-packages/nvidia";

/// Puts a library in `folder` whose `function` returns `answer`.
fn install(folder: &Path, soname: &str, function: &str, answer: i32) {
    let source = format!("#[no_mangle] extern \"C\" fn {function}() -> i32 {{ {answer} }}");
    shared_library(&source, folder, soname, "current");
}

#[test]
fn each_kind_of_installation_is_found_in_order() {
    let prepare = |command: &mut Command| {
        let root = scratch("places with spaces");
        install(
            &root.join("setting"),
            "libcurand.so.10",
            "curandCreateGenerator",
            1,
        );
        install(
            &root.join("toolkit/lib64"),
            "libcurand.so.10",
            "curandCreateGenerator",
            -1,
        );
        install(
            &root.join("venv").join(SITE).join("nccl/lib"),
            "libnccl.so.2",
            "ncclGetVersion",
            2,
        );
        install(
            &root.join("conda/lib"),
            "libcudnn.so.9",
            "cudnnGetVersion",
            3,
        );
        install(
            &root.join("toolkit/lib64"),
            "libcusolver.so.11",
            "cusolverDnCreate",
            4,
        );
        install(
            &root.join("system"),
            "libcusparse.so.12",
            "cusparseCreate",
            5,
        );
        command
            .env_clear()
            .env(
                "GPU_DEVICE_LIBRARY_PATH",
                format!(":/nowhere:{}", root.join("setting").display()),
            )
            .env("VIRTUAL_ENV", root.join("venv"))
            .env("CONDA_PREFIX", root.join("conda"))
            .env("CUDA_HOME", root.join("toolkit"))
            .env("LD_LIBRARY_PATH", root.join("system"));
    };
    isolated(prepare, || {
        assert_eq!(ask(Library::Curand, "curandCreateGenerator"), 1);
        assert_eq!(ask(Library::Nccl, "ncclGetVersion"), 2);
        assert_eq!(ask(Library::Cudnn, "cudnnGetVersion"), 3);
        assert_eq!(ask(Library::Cusolver, "cusolverDnCreate"), 4);
        assert_eq!(ask(Library::Cusparse, "cusparseCreate"), 5);
        assert!(
            Library::Nccl
                .load()
                .unwrap()
                .path()
                .ends_with("nccl/lib/libnccl.so.2")
        );
    });
}

#[test]
fn cudarc_calls_the_library_that_was_found() {
    let prepare = |command: &mut Command| {
        let venv = scratch("alias");
        install(
            &venv.join(SITE).join("cu13/lib"),
            "libcublas.so.13",
            "cublasCreate_v2",
            15,
        );
        // A stub for a driver keeps this machine's own, whatever its age, out of the choice.
        expose_stub("alias stub", command.env_clear().env("VIRTUAL_ENV", venv));
    };
    isolated(prepare, || {
        Library::Cublas.load().unwrap();
        // SAFETY: the stand-in ignores its argument.
        let status = unsafe { cudarc::cublas::sys::cublasCreate_v2(std::ptr::null_mut()) };
        assert_eq!(status as u32, 15);
    });
}

#[test]
fn a_cuda_12_driver_gets_cuda_12_libraries() {
    let prepare = |command: &mut Command| {
        let venv = scratch("both");
        install(
            &venv.join(SITE).join("cu13/lib"),
            "libnvrtc.so.13",
            "nvrtcVersion",
            13,
        );
        install(
            &venv.join(SITE).join("cuda_nvrtc/lib"),
            "libnvrtc.so.12",
            "nvrtcVersion",
            12,
        );
        fake_driver("well")(command);
        command.env("VIRTUAL_ENV", venv);
    };
    isolated(prepare, || {
        assert_eq!(ask(Library::Nvrtc, "nvrtcVersion"), 12)
    });
}

#[test]
fn a_missing_library_says_where_it_was_sought_and_what_to_install() {
    let prepare = |command: &mut Command| {
        let folder = scratch("broken");
        std::fs::write(folder.join("libnccl.so.2"), "cut short").unwrap();
        command
            .env_clear()
            .env("LD_LIBRARY_PATH", &folder)
            .env("GPU_DEVICE_LIBRARY_PATH", folder);
    };
    isolated(prepare, || match Library::Nccl.load() {
        // The toolkit's usual folder and the system's Python cannot be hidden.
        Ok(installed) => assert!(installed.path().starts_with("/usr/local")),
        Err(error) => {
            let text = error.to_string();
            for part in [
                "pip install nvidia-nccl-cu12",
                "broken, ",
                "system's search path",
                "too short",
            ] {
                assert!(text.contains(part), "{part} is not in {text}");
            }
        }
    });
}

#[test]
fn a_driver_that_lacks_a_symbol_is_a_typed_error() {
    let prepare = |command: &mut Command| {
        let folder = scratch("old");
        shared_library(DRIVER, &folder, "libcuda.so.1", "old");
        command.env_clear().env("GPU_DEVICE_LIBRARY_PATH", folder);
    };
    isolated(prepare, || {
        assert_eq!(gpu_device::devices().unwrap().len(), 3);
        assert!(
            matches!(Device::open(0), Err(Error::MissingSymbol { symbol, .. }) if symbol == "cuMemPoolCreate")
        );
    });
}

/// Puts the stub on `LD_LIBRARY_PATH` under both names, as container builds do.
fn expose_stub(name: &str, command: &mut Command) {
    let folder = scratch(name);
    shared_library(DRIVER, &folder, "libcuda.so.1", "stub");
    std::os::unix::fs::symlink("libcuda.so.1", folder.join("libcuda.so")).unwrap();
    command.env("LD_LIBRARY_PATH", folder);
}

#[test]
fn the_stub_alone_is_a_typed_error() {
    isolated(
        |command| expose_stub("stub", command.env_clear()),
        || {
            assert!(matches!(Device::open(0), Err(Error::StubDriver { .. })));
        },
    );
}

#[test]
fn the_stub_does_not_hide_a_driver() {
    let prepare = |command: &mut Command| {
        fake_driver("well")(command);
        expose_stub("stub and driver", command);
    };
    isolated(prepare, || Device::open(0).unwrap().check_health().unwrap());
}
