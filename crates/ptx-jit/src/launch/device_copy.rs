//! The device copy of a host slice, for the length of one launch.

use gpu_device::cudarc::driver::{CudaStream, DriverError, result};

use super::arg::Host;

pub(super) struct DeviceCopy<'a> {
    stream: &'a CudaStream,
    /// Null for an empty slice.
    address: u64,
    destination: Option<&'a mut [u8]>,
}

impl<'a> DeviceCopy<'a> {
    /// The stream's context must be current.
    pub(super) fn upload(
        stream: &'a CudaStream,
        host: &'a mut Host<'_>,
    ) -> Result<Self, DriverError> {
        let (bytes, is_read): (&[u8], _) = match host {
            Host::In(bytes) => (bytes, true),
            Host::InOut(bytes) => (bytes, true),
            Host::Out(bytes) => (bytes, false),
        };
        let mut copy = Self {
            stream,
            address: 0,
            destination: None,
        };
        if bytes.is_empty() {
            return Ok(copy);
        }
        // SAFETY: the allocation is as long as `bytes`, which stay borrowed until `drop` has
        // waited for the stream.
        unsafe {
            copy.address = if stream.context().has_async_alloc() {
                result::malloc_async(stream.cu_stream(), bytes.len())?
            } else {
                result::malloc_sync(bytes.len())?
            };
            if is_read {
                result::memcpy_htod_async(copy.address, bytes, stream.cu_stream())?;
            } else {
                result::memset_d8_async(copy.address, 0, bytes.len(), stream.cu_stream())?;
            }
        }
        if let Host::Out(bytes) | Host::InOut(bytes) = host {
            copy.destination = Some(bytes);
        }
        Ok(copy)
    }

    pub(super) fn address(&self) -> u64 {
        self.address
    }

    pub(super) fn download(&mut self) -> Result<(), DriverError> {
        let Some(bytes) = &mut self.destination else {
            return Ok(());
        };
        // SAFETY: as in `upload`.
        unsafe { result::memcpy_dtoh_async(bytes, self.address, self.stream.cu_stream()) }
    }
}

impl Drop for DeviceCopy<'_> {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        let stream = self.stream.cu_stream();
        // SAFETY: the allocation is ours, and the work that uses it has ended before it is freed.
        let freed = unsafe {
            let waited = result::stream::synchronize(stream);
            waited.and(if self.stream.context().has_async_alloc() {
                result::free_async(self.address, stream)
            } else {
                result::free_sync(self.address)
            })
        };
        if let Err(error) = freed {
            tracing::debug!(%error, "could not free the device copy of a host slice");
        }
    }
}
