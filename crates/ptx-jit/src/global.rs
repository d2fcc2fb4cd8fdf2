//! A module's global variables.

use bytemuck::{NoUninit, Pod};
use gpu_device::cudarc::driver::{DriverError, result};
use gpu_device::{CudaStream, During};

use crate::{Error, Module, Result};

/// A `__device__` or `__constant__` variable. It keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Global {
    pub(crate) module: Module,
    pub(crate) name: String,
    pub(crate) address: u64,
    pub(crate) size: usize,
}

impl Global {
    /// Its device address, which can be a kernel's argument.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn size_in_bytes(&self) -> usize {
        self.size
    }

    /// Waits for the work on `stream`, then gives the whole variable.
    ///
    /// # Errors
    /// [`Error::GlobalSize`] if it is not a whole number of `T`s, or the driver's error.
    pub fn read<T: Pod>(&self, stream: &CudaStream) -> Result<Vec<T>> {
        if !self.size.is_multiple_of(size_of::<T>()) {
            return Err(self.wrong_size(size_of::<T>()));
        }
        let mut values = vec![T::zeroed(); self.size.checked_div(size_of::<T>()).unwrap_or(0)];
        // SAFETY: `values` is as large as the variable, and `copy` waits until it is filled.
        self.copy("read a global", stream, || unsafe {
            result::memcpy_dtoh_async(&mut values, self.address, stream.cu_stream())
        })?;
        Ok(values)
    }

    /// Waits for the work on `stream`, then replaces the whole variable.
    ///
    /// # Errors
    /// [`Error::GlobalSize`] if `values` has another size, or the driver's error.
    pub fn write<T: NoUninit>(&self, stream: &CudaStream, values: &[T]) -> Result<()> {
        if size_of_val(values) != self.size {
            return Err(self.wrong_size(size_of_val(values)));
        }
        // SAFETY: `values` is as large as the variable, and `copy` waits until it has been read.
        self.copy("write a global", stream, || unsafe {
            result::memcpy_htod_async(self.address, values, stream.cu_stream())
        })
    }

    fn copy(
        &self,
        operation: &str,
        stream: &CudaStream,
        queue: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<()> {
        let context = self.module.context();
        if stream.context().cu_ctx() != context.cu_ctx() {
            let reason = format!(
                "it belongs to another context than the global `{}`",
                self.name
            );
            return Err(Error::InvalidInput {
                name: "the stream".into(),
                reason,
            });
        }
        // SAFETY: the stream is alive. cudarc's own call can fail, on a parked error, without waiting.
        let wait = |()| unsafe { result::stream::synchronize(stream.cu_stream()) };
        Ok(context
            .bind_to_thread()
            .and_then(|()| queue())
            .and_then(wait)
            .during(operation, context)?)
    }

    fn wrong_size(&self, given_bytes: usize) -> Error {
        Error::GlobalSize {
            name: self.name.clone(),
            bytes: self.size,
            given_bytes,
        }
    }
}
