//! One run of the driver's linker, and the memory that it writes its logs to.

use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::ptr;

use gpu_device::cudarc::driver::DriverError;
use gpu_device::cudarc::driver::sys::{self, CUjit_option};

use super::Input;

/// The driver cuts a log off at the end of its buffer. Untouched pages of one cost nothing.
pub(super) struct Logs {
    info: Vec<u8>,
    error: Vec<u8>,
}

impl Logs {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self {
            info: vec![0; bytes],
            error: vec![0; bytes],
        }
    }

    /// Whether a log may have lost text. The driver can drop a whole message that does not fit, so
    /// a log that is over half full already counts.
    pub(super) fn may_be_cut(&self) -> bool {
        [&self.info, &self.error]
            .iter()
            .any(|log| text(log).len() > log.len() / 2)
    }

    pub(super) fn info(&self) -> String {
        String::from_utf8_lossy(text(&self.info)).into_owned()
    }

    pub(super) fn error(&self) -> String {
        String::from_utf8_lossy(text(&self.error)).into_owned()
    }
}

fn text(log: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(log).map_or(log, CStr::to_bytes)
}

pub(super) struct Session<'a> {
    state: sys::CUlinkState,
    /// The driver writes to these and to the logs until the state is destroyed.
    _options: (Vec<CUjit_option>, Vec<*mut c_void>),
    _logs: PhantomData<&'a mut Logs>,
}

impl<'a> Session<'a> {
    /// A context must be current.
    pub(super) fn new(
        options: &[(CUjit_option, u32)],
        logs: &'a mut Logs,
    ) -> Result<Self, DriverError> {
        let number = ptr::without_provenance_mut::<c_void>;
        let (mut keys, mut values): (Vec<_>, Vec<_>) = [
            (
                CUjit_option::CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
                number(logs.info.len()),
            ),
            (
                CUjit_option::CU_JIT_INFO_LOG_BUFFER,
                logs.info.as_mut_ptr().cast(),
            ),
            (
                CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
                number(logs.error.len()),
            ),
            (
                CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
                logs.error.as_mut_ptr().cast(),
            ),
        ]
        .into_iter()
        .chain(
            options
                .iter()
                .map(|&(key, value)| (key, number(value as usize))),
        )
        .unzip();
        let mut state = ptr::null_mut();
        // SAFETY: the arrays are equally long, and they and the logs outlive the state.
        unsafe {
            sys::cuLinkCreate_v2(
                keys.len() as u32,
                keys.as_mut_ptr(),
                values.as_mut_ptr(),
                &mut state,
            )
        }
        .result()?;
        Ok(Self {
            state,
            _options: (keys, values),
            _logs: PhantomData,
        })
    }

    /// `image` is what [`Input::image`] gave, which has checked the lengths that the driver trusts.
    pub(super) fn add(&mut self, input: &Input<'_>, image: &[u8]) -> Result<(), DriverError> {
        let name = CString::new(input.name.replace('\0', " ")).unwrap_or_default();
        // SAFETY: the driver only reads the image and the name, and keeps neither.
        unsafe {
            sys::cuLinkAddData_v2(
                self.state,
                input.format.jit_input(),
                image.as_ptr().cast_mut().cast(),
                image.len(),
                name.as_ptr(),
                0,
                ptr::null_mut(),
                ptr::null_mut(),
            )
        }
        .result()
    }

    pub(super) fn finish(self) -> Result<Vec<u8>, DriverError> {
        let (mut cubin, mut length) = (ptr::null_mut(), 0);
        // SAFETY: on success the state owns `length` bytes at `cubin`, and is destroyed after the copy.
        unsafe {
            sys::cuLinkComplete(self.state, &mut cubin, &mut length).result()?;
            Ok(if cubin.is_null() {
                Vec::new()
            } else {
                std::slice::from_raw_parts(cubin.cast::<u8>(), length).to_vec()
            })
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // SAFETY: the state is ours, and is not used again.
        if let Err(error) = unsafe { sys::cuLinkDestroy(self.state) }.result() {
            tracing::debug!(%error, "could not destroy the linker's state");
        }
    }
}
