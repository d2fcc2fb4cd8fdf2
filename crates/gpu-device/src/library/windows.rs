//! The names, folders and loading of libraries on Windows. The names and the wheels' folders are
//! those that NVIDIA's `cuda-pathfinder` lists.

use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library as Handle;
use libloading::os::windows::{
    LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library as Module,
};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
    GetModuleFileNameW, GetModuleHandleExW,
};

use super::names::SETTING;
use super::search::{Folders, entries_starting, path_list};
use super::{Library, cause_of};

/// The library's file in CUDA 13, and in CUDA 12.
pub(super) fn file_names(library: Library) -> [String; 2] {
    library.names().abi.map(|abi| match library {
        Library::Driver => "nvcuda.dll".into(),
        Library::Nvml => "nvml.dll".into(),
        Library::Nccl => "nccl.dll".into(),
        Library::Nvrtc => format!("nvrtc64_{abi}0_0.dll"),
        _ => format!("{}64_{abi}.dll", library.names().stem),
    })
}

pub(super) fn unversioned_name(_: Library) -> Option<String> {
    None
}

pub(super) fn folders(library: Library) -> Folders {
    if !library.comes_with_driver() {
        return folders_of_wheel(library.names().wheel_folder);
    }
    let management_tools = under("ProgramFiles", r"NVIDIA Corporation\NVSMI");
    Folders {
        before: Vec::new(),
        after: on_path().chain(management_tools).collect(),
    }
}

/// Where the DLLs lie that pip would put in `nvidia\WHEEL`.
fn folders_of_wheel(wheel: &str) -> Folders {
    let in_packages = |packages: PathBuf| {
        let own = format!(r"nvidia\{wheel}\bin");
        // PyTorch's wheel for Windows brings its own copies.
        let folders = [r"nvidia\cu13\bin\x86_64", &own, r"torch\lib"];
        let folders = folders.map(|folder| packages.join(folder));
        folders.into_iter().filter(|folder| folder.is_dir())
    };
    // CUDA 13 moved its DLLs from `bin` to `bin\x64`.
    let in_bin = |bin: PathBuf| [bin.join("x64"), bin];
    let mut folders = Folders::default();
    let Folders { before, after } = &mut folders;

    before.extend(under("VIRTUAL_ENV", SITE_PACKAGES).flat_map(in_packages));
    before.extend(under("CONDA_PREFIX", SITE_PACKAGES).flat_map(in_packages));
    before.extend(under("CONDA_PREFIX", r"Library\bin").flat_map(in_bin));
    before.extend((under("CUDA_HOME", "bin").chain(under("CUDA_PATH", "bin"))).flat_map(in_bin));

    after.extend(on_path());
    if wheel == "cudnn" {
        after.extend(installed_cudnn().flat_map(in_bin));
    }
    after.extend(default_packages().flat_map(in_packages));
    folders
}

const SITE_PACKAGES: &str = r"Lib\site-packages";

/// The folder `inside` each of those that an environment variable names.
fn under(variable: &str, inside: &str) -> impl Iterator<Item = PathBuf> {
    path_list(variable)
        .into_iter()
        .map(move |it| it.join(inside))
}

/// `PATH` is searched here and not by Windows, which would try the current folder before it.
fn on_path() -> impl Iterator<Item = PathBuf> {
    path_list("PATH").into_iter().filter(|it| it.is_absolute())
}

/// cuDNN's installer makes folders such as `CUDNN\v9.8\bin\12.8`, and leaves them off `PATH`.
fn installed_cudnn() -> impl Iterator<Item = PathBuf> {
    let has_old_driver = crate::driver_version().is_ok_and(|version| version.major() < 13);
    let cuda = if has_old_driver { "12." } else { "1" };
    under("ProgramFiles", r"NVIDIA\CUDNN")
        .flat_map(|cudnn| entries_starting(&cudnn, "v9."))
        .flat_map(move |version| entries_starting(&version.join("bin"), cuda))
}

/// Where pip installs when no environment has been activated.
fn default_packages() -> impl Iterator<Item = PathBuf> {
    let python = on_path().find(|folder| folder.join("python.exe").exists());
    // An environment keeps its interpreter in `Scripts`.
    let prefix = python.map(|folder| match folder.parent() {
        Some(prefix) if folder.ends_with("Scripts") => prefix.to_owned(),
        _ => folder,
    });
    let of_user = under("APPDATA", "Python")
        .flat_map(|versions| entries_starting(&versions, "Python3"))
        .map(|version| version.join("site-packages"));
    let of_interpreter = prefix.map(|prefix| prefix.join(SITE_PACKAGES));
    of_interpreter.into_iter().chain(of_user)
}

pub(super) fn already_loaded(name: &str) -> Option<Handle> {
    Module::open_already_loaded(name).ok().map(Handle::from)
}

/// Loads a file, or a bare name from the program's folder or the system's. Gives `None` if there is
/// no such name.
pub(super) fn open(library: Library, path: &Path) -> Result<Option<Handle>, String> {
    if path.parent() == Some(Path::new("")) {
        return Ok(load(path, 0).ok());
    }
    load_companions(library, path);
    load_file(path).map(Some)
}

/// cudarc needs no help: Windows gives it the DLL of that name that is loaded already.
pub(super) fn adopt(library: Library, path: &Path, _: *mut c_void) -> Result<(), String> {
    load_companions(library, path);
    Ok(())
}

/// Loads the DLLs that a library imports from other wheels, or opens later by their bare names.
/// Windows would look for neither kind where they lie.
fn load_companions(library: Library, path: &Path) {
    const LINKER: (&str, &str) = ("nvjitlink", "nvJitLink_");
    // Each is a wheel, and how the names of its files start.
    let companions: &[_] = match library {
        Library::Nvrtc => &[("cuda_nvrtc", "nvrtc-builtins64_")],
        Library::Cusparse => &[LINKER],
        Library::Cusolver => &[LINKER, ("cublas", "cublas64_"), ("cusparse", "cusparse64_")],
        Library::Cudnn => &[("cublas", "cublasLt64_"), ("cudnn", "cudnn_")],
        _ => &[],
    };
    for (wheel, prefix) in companions {
        let Folders { before, after } = folders_of_wheel(wheel);
        let beside = path.parent().map(Path::to_owned);
        let nearest = (beside
            .into_iter()
            .chain(path_list(SETTING))
            .chain(before)
            .chain(after))
        .map(|folder| entries_starting(&folder, prefix))
        .find(|files| !files.is_empty());
        for file in nearest.unwrap_or_default() {
            match load_file(&file) {
                Ok(handle) => std::mem::forget(handle),
                Err(why) => tracing::debug!("cannot load {}: {why}", file.display()),
            }
        }
    }
}

/// Loads a file, whose imports may lie beside it.
fn load_file(path: &Path) -> Result<Handle, String> {
    // The flag needs a full path with backslashes.
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    load(&path, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR)
}

fn load(path: &Path, flags: u32) -> Result<Handle, String> {
    // SAFETY: this runs the initialisers of a library that the user installed or named, as linking
    // to it would.
    let module = unsafe { Module::load_with_flags(path, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | flags) };
    module.map(Handle::from).map_err(cause_of)
}

/// The file that holds `address`, which must be in a loaded library.
pub(super) fn file_of(address: *mut c_void) -> PathBuf {
    const LONGEST_PATH: u32 = 1 << 15;
    let flags =
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let (mut module, mut name) = (ptr::null_mut(), vec![0; LONGEST_PATH as usize]);
    // SAFETY: with these flags the address is only compared, and `name` has the length given.
    let len = unsafe {
        match GetModuleHandleExW(flags, address.cast(), &mut module) {
            0 => 0,
            _ => GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH),
        }
    };
    OsString::from_wide(&name[..len as usize]).into()
}
