//! Tests against stand-ins for NVIDIA's libraries.
#![cfg(any(target_os = "linux", windows))]

#[cfg(target_os = "linux")]
#[path = "../support/build.rs"]
mod build;
#[path = "../support/process.rs"]
mod process;
#[cfg(target_os = "linux")]
#[path = "../recorder/mod.rs"]
mod recorder;

mod devices;
mod errors;
#[cfg_attr(windows, path = "libraries_on_windows.rs")]
mod libraries;
mod memory;
mod pinned;
#[cfg(target_os = "linux")]
mod recorded;

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// An empty folder for one test's files.
fn scratch(name: &str) -> PathBuf {
    let folder = std::path::absolute(env!("CARGO_TARGET_TMPDIR"))
        .unwrap()
        .join("gpu-device")
        .join(name);
    if folder.exists() {
        std::fs::remove_dir_all(&folder).unwrap();
    }
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// Gives a process the fake driver, which behaves as `behaviour` says, and no other setting.
fn fake_driver(behaviour: &str) -> impl FnOnce(&mut Command) {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    move |command| {
        let folder = FOLDER.get_or_init(|| {
            let folder = scratch("driver");
            #[cfg(windows)]
            stand_in::install(&folder.join("nvcuda.dll"));
            #[cfg(target_os = "linux")]
            build::shared_library(build::DRIVER, &folder, "libcuda.so.1", "current");
            folder
        });
        command
            .env_clear()
            .env("GPU_DEVICE_LIBRARY_PATH", folder)
            .env("FAKE_DRIVER", behaviour);
    }
}

/// Calls a function of a stand-in that takes nothing and returns an integer.
fn ask(library: gpu_device::Library, function: &str) -> i32 {
    // SAFETY: the tests name only functions of that signature.
    unsafe {
        library
            .load()
            .unwrap()
            .symbol::<unsafe extern "C" fn() -> i32>(function)
            .unwrap()()
    }
}

#[test]
fn shared_types_cross_threads() {
    use gpu_device::*;
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(Device, DeviceOptions, DeviceInfo, LoadedLibrary, Error)>();
    shared::<(
        Allocator,
        DeviceBuffer<f32>,
        PinnedBuffer<f32>,
        ForeignSlice<f32>,
    )>();
    shared::<(Profiler, Scope<'static>, Profile)>();
}
