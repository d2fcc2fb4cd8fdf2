//! Which Python exception each error becomes.

use gradwire::{gpu_device, grad_reduce, quantize};
use pyo3::PyErr;
use pyo3::exceptions::{PyRuntimeError, PyValueError};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub(crate) enum Error {
    /// The arguments are at fault.
    Refused(String),
    /// The system or the GPU is.
    Failed(String),
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(why) => PyValueError::new_err(why),
            Error::Failed(why) => PyRuntimeError::new_err(why),
        }
    }
}

impl From<gpu_device::Error> for Error {
    fn from(error: gpu_device::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<quantize::Error> for Error {
    fn from(error: quantize::Error) -> Self {
        use quantize::Error::{Device, Kernel, Threads};
        match error {
            Device(_) | Kernel(_) | Threads { .. } => Self::Failed(error.to_string()),
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl From<grad_reduce::Error> for Error {
    fn from(error: grad_reduce::Error) -> Self {
        match error {
            grad_reduce::Error::Codec(error) => error.into(),
            grad_reduce::Error::Device(error) => error.into(),
            _ => Self::Refused(error.to_string()),
        }
    }
}
