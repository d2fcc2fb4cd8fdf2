//! The calls of the dynamic linker.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library as Handle;
use libloading::os::unix::{Library as Object, RTLD_LAZY};

use crate::library::cause_of;

pub(super) fn open(path: &Path, flags: c_int) -> Result<Handle, String> {
    // SAFETY: this runs the initialisers of a library that the user installed or named, as linking
    // to it would.
    let object = unsafe { Object::open(Some(path.as_os_str()), RTLD_LAZY | flags) };
    object.map(Handle::from).map_err(cause_of)
}

/// The file that holds `address`, which must be in a loaded library.
pub(crate) fn file_of(address: *mut c_void) -> PathBuf {
    // SAFETY: `Dl_info` is plain data, and on success its name is a string that the library owns.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut info) == 0 {
            return PathBuf::new();
        }
        OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into()
    }
}
