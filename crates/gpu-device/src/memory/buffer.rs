//! GPU memory that remembers every stream that has used it.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cudarc::driver::{
    CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop, result,
};

use super::{Allocator, drain, is_per_thread};
use crate::{During, Result, fork};

/// Memory from an [`Allocator`], usable wherever cudarc takes a slice.
///
/// On the stream that allocated it, using it costs no driver call. Another stream first waits for
/// the work that is queued on that one. Writes wait for all earlier uses, reads for earlier writes,
/// and after a drop the memory is not reused until every use on every stream has ended.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    address: u64,
    len: usize,
    home: Arc<CudaStream>,
    visits: OnceLock<Box<Visit>>,
    allocator: Allocator,
    element: PhantomData<T>,
}

/// The buffer's latest use on one stream other than its own. These form a list that only grows, so
/// that a guard can borrow an entry's event through a shared reference to the buffer.
#[derive(Debug)]
struct Visit {
    stream: usize,
    ended: CudaEvent,
    wrote: AtomicBool,
    next: OnceLock<Box<Visit>>,
}

impl<T> DeviceBuffer<T> {
    pub(super) fn new(
        allocator: &Allocator,
        home: &Arc<CudaStream>,
        address: u64,
        len: usize,
    ) -> Self {
        let (home, allocator) = (home.clone(), allocator.clone());
        Self {
            address,
            len,
            home,
            visits: OnceLock::new(),
            allocator,
            element: PhantomData,
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    fn visits(&self) -> impl Iterator<Item = &Visit> {
        std::iter::successors(self.visits.get(), |visit| visit.next.get()).map(Box::as_ref)
    }

    fn visit_of(&self, stream: &CudaStream) -> Result<&Visit, DriverError> {
        let key = stream.cu_stream().addr();
        let mut link = &self.visits;
        loop {
            match link.get() {
                Some(visit) if visit.stream == key => return Ok(visit),
                Some(visit) => link = &visit.next,
                None => {
                    let ended = stream.context().new_event(None)?;
                    let visit = Visit {
                        stream: key,
                        ended,
                        wrote: false.into(),
                        next: OnceLock::new(),
                    };
                    // If another thread got here first, the loop goes on from its entry.
                    let _ = link.set(Box::new(visit));
                }
            }
        }
    }

    /// Orders a use on `stream` after those that it conflicts with, and gives the guard that marks
    /// its end.
    fn order<'a>(
        &'a self,
        stream: &'a CudaStream,
        writes: bool,
    ) -> Result<SyncOnDrop<'a>, DriverError> {
        // A stream also waits for the last visit under its own handle, because the driver may have
        // given that handle to a new stream since.
        let conflicts = |visit: &&Visit| {
            writes || visit.wrote.load(Relaxed) || visit.stream == stream.cu_stream().addr()
        };
        self.visits()
            .filter(conflicts)
            .try_for_each(|visit| stream.wait(&visit.ended))?;
        if *stream == *self.home {
            return Ok(SyncOnDrop::Record(None));
        }
        stream.join(&self.home)?;
        // cudarc's guard records an event only while it is managing the context's streams.
        let context = stream.context();
        if !context.is_managing_stream_synchronization()
            || context != self.home.context()
            || is_per_thread(stream)
        {
            return Ok(SyncOnDrop::sync_stream(stream));
        }
        let visit = self.visit_of(stream)?;
        visit.wrote.fetch_or(writes, Relaxed);
        Ok(SyncOnDrop::Record(Some((&visit.ended, stream))))
    }

    fn access<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> (u64, SyncOnDrop<'a>) {
        let guard = self.order(stream, writes).unwrap_or_else(|error| {
            // cudarc's traits cannot return an error. It is stored in the context instead, and
            // cudarc returns it from the stream's next call.
            stream.context().record_err::<()>(Err(error));
            SyncOnDrop::sync_stream(stream)
        });
        (self.address, guard)
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Waits for earlier writes, and copies the values to the host.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`](crate::Error::ContextLost) if work on the GPU faulted.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        const OPERATION: &str = "copy from the GPU";
        fork::refuse_fork(OPERATION)?;
        let mut values = vec![T::zeroed(); self.len];
        if self.bytes() > 0 {
            let (stream, context) = (&self.home, self.home.context());
            let _read = self.order(stream, false).during(OPERATION, context)?;
            context.bind_to_thread().during(OPERATION, context)?;
            // SAFETY: the sizes are equal, and `values` outlives the copy.
            unsafe { result::memcpy_dtoh_async(&mut values, self.address, stream.cu_stream()) }
                .and_then(|()| drain(stream))
                .during(OPERATION, context)?;
        }
        Ok(values)
    }
}

impl<T> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.home
    }
}

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.access(stream, false)
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.access(stream, true)
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if self.bytes() == 0 || fork::is_forked() {
            return;
        }
        let freed = self.order(&self.home, true).and_then(|_written| {
            // SAFETY: the address is this buffer's, and its stream now waits for all the others.
            unsafe {
                self.allocator
                    .release(&self.home, self.address, self.bytes())
            }
        });
        if let Err(error) = freed.during("free GPU memory", self.home.context()) {
            tracing::debug!("{error}");
        }
    }
}
