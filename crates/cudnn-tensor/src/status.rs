//! Reading cuDNN's errors.

use std::ffi::CStr;

use crate::sys::{self, cudnnStatus_t};
use crate::{Error, Result, version};

/// Maps the status of the cuDNN call that this thread has just made.
///
/// `operation` is a verb phrase that follows "failed to". For a call that takes a handle,
/// [`Handle::call`](crate::Handle::call) does this and more.
///
/// # Errors
///
/// [`Error::Cudnn`], with cuDNN's own explanation.
pub fn check(status: cudnnStatus_t, operation: &str) -> Result<()> {
    if status == cudnnStatus_t::CUDNN_STATUS_SUCCESS {
        return Ok(());
    }
    version()?;
    let mut explanation = [0u8; 4096];
    // SAFETY: cuDNN writes within the given size, and names every status with a static string.
    let name = unsafe {
        sys::cudnnGetLastErrorString(explanation.as_mut_ptr().cast(), explanation.len());
        CStr::from_ptr(sys::cudnnGetErrorString(status))
    };
    let explanation = CStr::from_bytes_until_nul(&explanation).unwrap_or_default();
    Err(Error::Cudnn {
        operation: operation.into(),
        status: status as u32,
        name: name.to_string_lossy().into(),
        explanation: explanation.to_string_lossy().trim().into(),
    })
}

/// For `Drop`, which has nobody to return an error to.
pub(crate) fn log_failure(status: cudnnStatus_t, operation: &str) {
    if let Err(error) = check(status, operation) {
        tracing::debug!("{error}");
    }
}
