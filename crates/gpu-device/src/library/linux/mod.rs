//! The names, folders and loading of libraries on Linux.

mod alias;
mod dl;

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library as Handle;

pub(super) use self::dl::file_of;
use super::search::{Folders, entries_starting, path_list};
use super::{Library, address_of};

/// The library's file in CUDA 13, and in CUDA 12.
pub(super) fn file_names(library: Library) -> [String; 2] {
    let names = library.names();
    names.abi.map(|abi| format!("lib{}.so.{abi}", names.stem))
}

/// The name that cudarc asks for first. NVML has none: cudarc does not call it, and that name may
/// be the toolkit's stub.
pub(super) fn unversioned_name(library: Library) -> Option<String> {
    (library != Library::Nvml).then(|| format!("lib{}.so", library.names().stem))
}

pub(super) fn folders(library: Library) -> Folders {
    let mut folders = Folders::default();
    let Folders { before, after } = &mut folders;
    if library.comes_with_driver() {
        let on_wsl_nixos_and_gke = [
            "/usr/lib/wsl/lib",
            "/run/opengl-driver/lib",
            "/usr/local/nvidia/lib64",
        ];
        after.extend(on_wsl_nixos_and_gke.map(PathBuf::from));
        return folders;
    }
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .flat_map(path_list)
    {
        before.extend(wheel_folders(&prefix, library));
        before.push(prefix.join("lib"));
    }
    for toolkit in ["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(path_list) {
        before.extend([toolkit.join("lib64"), toolkit.join("lib")]);
    }
    after.push("/usr/local/cuda/lib64".into());
    for prefix in python_prefixes() {
        after.extend(wheel_folders(&prefix, library));
    }
    folders
}

/// Where pip installs when no environment has been activated.
fn python_prefixes() -> impl Iterator<Item = PathBuf> {
    let on_path = path_list("PATH")
        .into_iter()
        .find(|bin| bin.is_absolute() && bin.join("python3").exists());
    let interpreter = on_path.and_then(|bin| bin.parent().map(Path::to_path_buf));
    let user = env::home_dir().map(|home| home.join(".local"));
    [interpreter, user, Some("/usr/local".into())]
        .into_iter()
        .flatten()
}

/// The library's folders under `PREFIX/lib/python*/*-packages/nvidia`.
fn wheel_folders(prefix: &Path, library: Library) -> Vec<PathBuf> {
    entries_starting(&prefix.join("lib"), "python")
        .iter()
        .flat_map(|python| {
            ["site-packages", "dist-packages"].map(|site| python.join(site).join("nvidia"))
        })
        .filter(|nvidia| nvidia.is_dir())
        .flat_map(|nvidia| {
            ["cu13", library.names().wheel_folder].map(|wheel| nvidia.join(wheel).join("lib"))
        })
        .collect()
}

pub(super) fn already_loaded(name: &str) -> Option<Handle> {
    dl::open(name.as_ref(), libc::RTLD_NOLOAD).ok()
}

/// Loads a file, or a bare name from the system's search path. Gives `None` if there is none.
pub(super) fn open(_: Library, path: &Path) -> Result<Option<Handle>, String> {
    let is_absent =
        |why: &str| why.starts_with(&format!("{}: cannot open", path.display())) && !path.exists();
    match dl::open(path, 0) {
        Err(why) if is_absent(&why) => Ok(None),
        opened => opened.map(Some),
    }
}

/// Makes the copy at `path`, which has the library's `landmark`, the one that cudarc calls.
pub(super) fn adopt(library: Library, path: &Path, landmark: *mut c_void) -> Result<(), String> {
    if library == Library::Nvrtc {
        load_nvrtc_builtins(path);
    }
    let Some(bare) = unversioned_name(library) else {
        return Ok(());
    };
    let resolves = || {
        dl::open(bare.as_ref(), 0)
            .is_ok_and(|found| address_of(&found, library.names().landmark) == Some(landmark))
    };
    match alias::install(&bare, path) {
        Err(why) if !resolves() => Err(format!("cannot load it as {bare}: {why}")),
        _ => Ok(()),
    }
}

/// Loads `libnvrtc-builtins` from NVRTC's folder. NVRTC opens that library by its bare name when it
/// first compiles, which fails outside the system's search path unless it is already loaded.
fn load_nvrtc_builtins(nvrtc: &Path) {
    let folder = nvrtc.parent().unwrap_or(nvrtc);
    for builtins in entries_starting(folder, "libnvrtc-builtins.so.") {
        if let Err(why) = dl::open(&builtins, libc::RTLD_NODELETE) {
            tracing::debug!("cannot load {}: {why}", builtins.display());
        }
    }
}
