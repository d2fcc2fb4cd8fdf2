//! macOS, and the other systems for which NVIDIA makes no CUDA driver. No search finds anything.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library as Handle;

use super::Library;
use super::search::Folders;

pub(super) fn file_names(library: Library) -> [String; 2] {
    [(); 2].map(|()| format!("lib{}", library.names().stem))
}

pub(super) fn unversioned_name(_: Library) -> Option<String> {
    None
}

pub(super) fn folders(_: Library) -> Folders {
    Folders::default()
}

pub(super) fn already_loaded(_: &str) -> Option<Handle> {
    None
}

pub(super) fn open(_: Library, _: &Path) -> Result<Option<Handle>, String> {
    Ok(None)
}

pub(super) fn adopt(_: Library, _: &Path, _: *mut c_void) -> Result<(), String> {
    Ok(())
}

pub(super) fn file_of(_: *mut c_void) -> PathBuf {
    PathBuf::new()
}
