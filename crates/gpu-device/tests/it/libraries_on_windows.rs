use std::path::Path;
use std::process::Command;

use gpu_device::{Error, Library};
use libloading::os::windows::Library as Module;

use crate::process::isolated;
use crate::{ask, fake_driver, scratch};

const WHEELS: &str = r"venv\Lib\site-packages\nvidia";

/// Puts the stand-in at each of `files`, and points each variable at its folder, under one root.
fn install(command: &mut Command, name: &str, files: &[&str], variables: &[(&str, &str)]) {
    let root = scratch(name);
    for file in files {
        stand_in::install(&root.join(file.replace("WHEELS", WHEELS)));
    }
    for (variable, folder) in variables {
        command.env(variable, root.join(folder));
    }
}

fn assert_found(library: Library, file: &str) {
    let path = library.load().unwrap().path();
    assert!(path.ends_with(file.replace("WHEELS", WHEELS)), "{path:?}");
}

#[test]
fn each_kind_of_installation_is_found_in_order() {
    let found = [
        (Library::Curand, r"setting\curand64_10.dll"),
        (Library::Nvrtc, r"WHEELS\cuda_nvrtc\bin\nvrtc64_120_0.dll"),
        (Library::Cublas, r"conda\Library\bin\cublas64_12.dll"),
        (Library::Cusparse, r"toolkit\bin\x64\cusparse64_12.dll"),
        (Library::Cusolver, r"on path\cusolver64_11.dll"),
        (
            Library::Cudnn,
            r"user\Python\Python312\site-packages\torch\lib\cudnn64_9.dll",
        ),
    ];
    let passed_over = [
        r"WHEELS\curand\bin\curand64_10.dll",
        r"conda\Library\bin\nvrtc64_120_0.dll",
        r"toolkit\bin\cublas64_12.dll",
        r"on path\cusparse64_12.dll",
    ];
    let variables = [
        ("GPU_DEVICE_LIBRARY_PATH", "setting"),
        ("VIRTUAL_ENV", "venv"),
        ("CONDA_PREFIX", "conda"),
        ("CUDA_PATH", "toolkit"),
        ("PATH", "on path"),
        ("APPDATA", "user"),
    ];
    let files = [&found.map(|(_, file)| file)[..], &passed_over].concat();
    isolated(
        |command| {
            install(
                command.env_clear(),
                "pläces with spaces",
                &files,
                &variables,
            )
        },
        || {
            for (library, file) in found {
                assert_found(library, file);
            }
        },
    );
}

#[test]
fn a_cuda_12_driver_gets_cuda_12_libraries() {
    let files = [
        r"WHEELS\cu13\bin\x86_64\nvrtc64_130_0.dll",
        r"WHEELS\cu13\bin\x86_64\curand64_10.dll",
        r"programs\NVIDIA\CUDNN\v9.14\bin\13.0\x64\cudnn64_9.dll",
        r"WHEELS\cuda_nvrtc\bin\nvrtc64_120_0.dll",
        r"WHEELS\curand\bin\curand64_10.dll",
        r"programs\NVIDIA\CUDNN\v9.14\bin\12.9\x64\cudnn64_9.dll",
    ];
    let prepare = |command: &mut Command| {
        fake_driver("well")(command);
        let variables = [("VIRTUAL_ENV", "venv"), ("ProgramFiles", "programs")];
        install(command, "both", &files, &variables);
    };
    isolated(prepare, || {
        assert_found(Library::Nvrtc, files[3]);
        assert_found(Library::Curand, files[4]);
        assert_found(Library::Cudnn, files[5]);
    });
}

#[test]
fn the_dlls_that_a_library_opens_by_name_are_loaded_with_it() {
    let files = [
        r"WHEELS\cuda_nvrtc\bin\nvrtc64_120_0.dll",
        r"WHEELS\cuda_nvrtc\bin\nvrtc-builtins64_129.dll",
        r"WHEELS\cudnn\bin\cudnn64_9.dll",
        r"WHEELS\cudnn\bin\cudnn_graph64_9.dll",
        r"WHEELS\cublas\bin\cublasLt64_12.dll",
        r"WHEELS\cusparse\bin\cusparse64_12.dll",
        r"WHEELS\nvjitlink\bin\nvJitLink_120_0.dll",
    ];
    let variables = [("VIRTUAL_ENV", "venv")];
    isolated(
        |command| install(command.env_clear(), "companions", &files, &variables),
        || {
            for library in [Library::Nvrtc, Library::Cudnn, Library::Cusparse] {
                library.load().unwrap();
            }
            for name in files.map(|file| Path::new(file).file_name().unwrap()) {
                assert!(Module::open_already_loaded(name).is_ok(), "{name:?}");
            }
        },
    );
}

#[test]
fn cudarc_calls_the_library_that_was_found() {
    let files = [r"WHEELS\cublas\bin\cublas64_12.dll"];
    let variables = [("VIRTUAL_ENV", "venv")];
    isolated(
        |command| install(command.env_clear(), "cudarc", &files, &variables),
        || {
            assert_eq!(ask(Library::Cublas, "cublasCreate_v2"), 15);
            // SAFETY: the stand-in ignores its argument.
            let status = unsafe { cudarc::cublas::sys::cublasCreate_v2(std::ptr::null_mut()) };
            assert_eq!(status as u32, 15);
        },
    );
}

#[test]
fn a_missing_library_says_where_it_was_sought_and_the_current_folder_is_not_among_those() {
    let prepare = |command: &mut Command| {
        let (broken, current) = (scratch("broken"), scratch("current"));
        std::fs::write(broken.join("curand64_10.dll"), "cut short").unwrap();
        stand_in::install(&current.join("curand64_10.dll"));
        command.env_clear().current_dir(current).env("PATH", ";.");
        command.env("GPU_DEVICE_LIBRARY_PATH", broken);
    };
    isolated(prepare, || {
        let error = Library::Curand.load().unwrap_err();
        assert!(matches!(error, Error::LibraryNotFound { .. }));
        let text = error.to_string();
        for part in [
            "pip install nvidia-curand-cu12",
            "system's search path",
            r"broken\curand64_10.dll: ",
        ] {
            assert!(text.contains(part), "{part} is not in {text}");
        }
    });
}
