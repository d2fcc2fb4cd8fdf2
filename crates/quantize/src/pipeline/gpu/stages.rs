//! Queues one call: copies to the GPU, kernels, and copies to the host, each on its stream.

use std::mem;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_device::cudarc::driver::result;
use gpu_device::{CudaEvent, CudaStream, During, ForeignSlice, PinnedBuffer};

use super::flight::{Flight, Loan, State};
use super::lent::LentBuffer;
use super::queue::{Queue, check_context};
use super::wait::bind;
use crate::{DeviceResidual, Layout, Result};

/// What the kernels do with a buffer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
    /// The kernels write everything but the layout's padding. A staging buffer is cleared first, or
    /// the padding would carry an earlier call's bytes to the host.
    WritePadded,
    Update,
}

/// A buffer, and the device memory that kernels use for it.
pub(super) struct Placed<'a, T> {
    pub(super) device: ForeignSlice<T>,
    fetch_into: Option<&'a mut PinnedBuffer<T>>,
}

/// The old residual if it is apart, and the new one.
pub(super) struct Residuals<'a, F>(Option<Placed<'a, F>>, pub(super) Option<Placed<'a, F>>);

impl<F> Residuals<'_, F> {
    pub(super) fn device(&mut self) -> DeviceResidual<'_, F> {
        match (&self.0, &mut self.1) {
            (Some(old), Some(new)) => DeviceResidual::Separate(&old.device, &mut new.device),
            (None, Some(both)) => DeviceResidual::InPlace(&mut both.device),
            (_, None) => DeviceResidual::None,
        }
    }
}

pub(super) struct Stages<'q> {
    queue: &'q Queue,
    flight: Flight,
    /// The one event through which this call's streams wait for each other. It can be recorded
    /// again at once, because a stream waits for the recording that was current when it was told to
    /// wait.
    event: Arc<CudaEvent>,
    assigned: bool,
    /// Whether anything may have been queued that uses the call's memory.
    started: bool,
}

impl<'q> Stages<'q> {
    /// Queues a call with `stages`. If that fails, none of it is left running.
    pub(super) fn run(
        queue: &'q Queue,
        stages: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Flight> {
        let (shared, context) = (&queue.shared, queue.caller.context());
        if shared.synchronous {
            let idle = context.synchronize();
            idle.during("wait for the work before a synchronous call", context)?;
        }
        let mut call = Self {
            event: shared.pool.event(context)?,
            flight: Flight {
                shared: shared.clone(),
                compute: queue.compute().clone(),
                loan: Loan::default(),
                state: State::Running,
            },
            queue,
            assigned: false,
            started: false,
        };
        let result = stages(&mut call).and_then(|()| call.finish());
        if result.is_err() {
            call.abandon();
        }
        call.flight.loan.computed = Some(call.event);
        result.map(|()| call.flight)
    }

    /// Gives the kernels the first `len` values of a buffer, which has that many.
    pub(super) fn place<'a, T: Pod>(
        &mut self,
        what: &'static str,
        memory: LentBuffer<'a, T>,
        len: usize,
        access: Access,
    ) -> Result<Placed<'a, T>> {
        check_context(&self.queue.shared.gpu, what, memory.context())?;
        // Asking for the address makes the buffer's own stream wait for the buffer's earlier uses,
        // and `follow` makes the kernels wait for that stream. Dropping the guard would record this
        // use. That costs a driver call, and is needless while the call owns the buffer.
        let (address, fetch_into) = match memory {
            LentBuffer::Read(buffer) => {
                let (address, guard) = buffer.device_ptr(buffer.stream());
                mem::forget(guard);
                self.follow(buffer.stream())?;
                (address, None)
            }
            LentBuffer::Written(buffer) => {
                let home = buffer.stream().clone();
                let (address, guard) = buffer.device_ptr_mut(&home);
                mem::forget(guard);
                self.follow(&home)?;
                (address, None)
            }
            LentBuffer::Pinned(_) if len == 0 => (0, None),
            LentBuffer::Pinned(host) => {
                let address = self.stage(host, len, access)?;
                (address, (access != Access::Read).then_some(host))
            }
        };
        Ok(Placed {
            device: self.slice(address, len),
            fetch_into,
        })
    }

    pub(super) fn place_residuals<'a, F: Pod>(
        &mut self,
        (old, new): (Option<LentBuffer<'a, F>>, Option<LentBuffer<'a, F>>),
        len: usize,
    ) -> Result<Residuals<'a, F>> {
        let access = if old.is_some() {
            Access::Write
        } else {
            Access::Update
        };
        let mut place = |memory: Option<_>, access| {
            let placed = memory.map(|memory| self.place("the residual", memory, len, access));
            placed.transpose()
        };
        Ok(Residuals(place(old, Access::Read)?, place(new, access)?))
    }

    pub(super) fn place_packed<'a>(
        &mut self,
        memory: LentBuffer<'a, u8>,
        layout: &Layout,
    ) -> Result<Placed<'a, u8>> {
        let written: usize = layout.parts().iter().map(|part| part.bytes().len()).sum();
        let access = if written < layout.packed_len() {
            Access::WritePadded
        } else {
            Access::Write
        };
        self.place("the packed buffer", memory, layout.packed_len(), access)
    }

    /// Queues `kernels` after the caller's work and the copies to the GPU.
    pub(super) fn compute(
        &mut self,
        kernels: impl FnOnce(&Arc<CudaStream>) -> Result<()>,
    ) -> Result<()> {
        let (queue, compute) = (self.queue, self.queue.compute());
        self.order(&queue.caller, compute)?;
        if self.assigned {
            self.order(&queue.shared.assign, compute)?;
        }
        self.started = true;
        kernels(compute)?;
        let recorded = self.event.record(compute);
        recorded.during("record the end of the kernels", compute.context())?;
        self.end_stage(compute, "run the pipeline's kernels")
    }

    /// Copies an output to the host after the kernels, if that is where it belongs.
    pub(super) fn fetch<T: Pod>(&mut self, output: Option<Placed<'_, T>>) -> Result<()> {
        const OPERATION: &str = "copy the pipeline's output to the host";
        let Some(Placed {
            device,
            fetch_into: Some(host),
        }) = output
        else {
            return Ok(());
        };
        let (pool, fetch) = (&self.queue.shared.pool, &self.queue.shared.fetch);
        if self.flight.loan.fetched.is_none() {
            fetch.wait(&self.event).during(OPERATION, fetch.context())?;
            self.flight.loan.fetched = Some(pool.event(fetch.context())?);
        }
        host.copy_from_device(fetch, &device)?;
        self.end_stage(fetch, OPERATION)
    }

    fn finish(&self) -> Result<()> {
        let (fetched, fetch) = (&self.flight.loan.fetched, &self.queue.shared.fetch);
        let recorded = fetched.as_ref().map_or(Ok(()), |end| end.record(fetch));
        recorded.during("record the end of a copy", fetch.context())?;
        if self.queue.shared.synchronous && fetched.is_some() {
            // A synchronous call must poll as done, so it also waits for the event just recorded.
            self.end_stage(fetch, "end a synchronous call")?;
        }
        Ok(())
    }

    /// Takes staging memory for a pinned buffer, fills it as `access` needs, and gives its address.
    fn stage<T: Pod>(
        &mut self,
        host: &mut PinnedBuffer<T>,
        len: usize,
        access: Access,
    ) -> Result<u64> {
        let (shared, bytes) = (&self.queue.shared, len * size_of::<T>());
        let assigns = matches!(access, Access::Read | Access::Update);
        let stream = if assigns {
            &shared.assign
        } else {
            self.queue.compute()
        };
        let staging = shared.pool.staging(stream, bytes)?;
        let address = staging.address;
        let slots = &mut self.flight.loan.staging;
        slots.rotate_right(1);
        slots[0] = Some(staging);
        // The stream may still have the staging buffer's allocation or its previous call queued. So
        // from here on a failure must wait for the streams, even if nothing else was queued.
        self.started = true;
        if assigns {
            self.assigned = true;
            host.copy_to_device(stream, &mut self.slice(address, len))?;
            self.end_stage(stream, "copy the pipeline's input to the GPU")?;
        } else if access == Access::WritePadded {
            let context = stream.context();
            // SAFETY: the staging buffer holds that many bytes, and is this stream's to use.
            let clear =
                |()| unsafe { result::memset_d8_async(address, 0, bytes, stream.cu_stream()) };
            bind(context)
                .and_then(clear)
                .during("clear padding", context)?;
        }
        Ok(address)
    }

    fn slice<T>(&self, address: u64, len: usize) -> ForeignSlice<T> {
        // SAFETY: the call owns this memory until it ends, and orders each of its uses by events.
        unsafe { ForeignSlice::new(self.queue.compute(), address, len) }
    }

    /// Makes the kernels wait for a buffer's own stream. That is needless for the caller's stream,
    /// which `compute` always waits for.
    fn follow(&self, home: &CudaStream) -> Result<()> {
        if *home == *self.queue.caller {
            return Ok(());
        }
        self.order(home, self.queue.compute())
    }

    fn order(&self, first: &CudaStream, then: &CudaStream) -> Result<()> {
        if first == then {
            return Ok(());
        }
        let ordered = self
            .event
            .record(first)
            .and_then(|()| then.wait(&self.event));
        Ok(ordered.during("order the pipeline's streams", then.context())?)
    }

    fn end_stage(&self, stream: &CudaStream, operation: &str) -> Result<()> {
        if self.queue.shared.synchronous {
            stream.synchronize().during(operation, stream.context())?;
        }
        Ok(())
    }

    /// Waits for whatever part of a failed call was queued, as no event may mark its end.
    fn abandon(&mut self) {
        let shared = &self.queue.shared;
        if self.started && bind(shared.gpu.context()).is_ok() {
            for stream in [&shared.assign, self.queue.compute(), &shared.fetch] {
                // SAFETY: the stream is alive. If the wait fails, the context can run nothing more.
                let _ = unsafe { result::stream::synchronize(stream.cu_stream()) };
            }
        }
        self.flight.state = State::Ended;
    }
}
