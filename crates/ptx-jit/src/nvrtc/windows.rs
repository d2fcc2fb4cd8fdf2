//! What NVRTC needs on Windows alone.

use std::ffi::OsStr;
use std::os::windows::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use windows_sys::Win32::Globalization::{
    CP_UTF8, GetACP, WC_NO_BEST_FIT_CHARS, WideCharToMultiByte,
};

/// An option as NVRTC reads it: a macro in UTF-8, like the source, and a path in the system's code
/// page. A character that the page lacks becomes `?`, which no file's name has.
pub(super) fn encoded(option: &OsStr) -> Vec<u8> {
    let utf8 = option.as_encoded_bytes();
    let is_macro = utf8.starts_with(b"-D") || utf8.starts_with(b"--define-macro");
    // SAFETY: the call has no precondition.
    let page = unsafe { GetACP() };
    if is_macro || page == CP_UTF8 {
        return utf8.to_vec();
    }
    let wide: Vec<u16> = option.encode_wide().collect();
    // No code page has more than two bytes for a character.
    let mut bytes = vec![0; 2 * wide.len()];
    // SAFETY: each buffer has at least the length that is given for it.
    let len = unsafe {
        WideCharToMultiByte(
            page,
            WC_NO_BEST_FIT_CHARS,
            wide.as_ptr(),
            i32::try_from(wide.len()).unwrap_or(0),
            bytes.as_mut_ptr(),
            i32::try_from(bytes.len()).unwrap_or(i32::MAX),
            ptr::null(),
            ptr::null_mut(),
        )
    };
    bytes.truncate(len as usize);
    bytes
}

/// NVRTC opens its built-in functions by their DLL's bare name, and Windows does not look for that
/// in NVRTC's own folder. It does find a DLL that is loaded already.
///
/// # Safety
/// The files in that folder must be NVIDIA's.
pub(super) unsafe fn load_builtins_beside(nvrtc: &Path) -> Result<(), libloading::Error> {
    let files = nvrtc.parent().and_then(|folder| folder.read_dir().ok());
    for file in files.into_iter().flatten().flatten() {
        if file
            .file_name()
            .as_encoded_bytes()
            .starts_with(b"nvrtc-builtins64_")
        {
            // SAFETY: the caller vouches for the file.
            std::mem::forget(unsafe { libloading::Library::new(file.path()) }?);
        }
    }
    Ok(())
}
