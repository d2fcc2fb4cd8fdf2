//! The pipeline on a GPU: an assign, a compute and a fetch stream, ordered by events.

mod flight;
mod lent;
mod pool;
mod queue;
mod stages;
mod wait;

use std::sync::Arc;

pub(super) use flight::Flight;
use gpu_device::{Allocator, CudaStream, Device};
use lent::LentBuffer;
use queue::{Queue, check_stream};
use stages::{Access, Stages};

use super::backend::sealed::Engine;
use super::buffers::sealed::Owned;
use super::pending::Work;
use super::{
    Failure, Feedback, Input, Output, Pending, Pipeline, PipelineOptions, Started, input_len,
};
use crate::{Decode, Element, Encode, Gpu, Result, Wide};

impl Queue {
    fn start<B: Owned>(
        &self,
        mut buffers: B,
        stages: impl FnOnce(&mut Stages<'_>, &Gpu, &mut B) -> Result<()>,
    ) -> Started<B> {
        match Stages::run(self, |call| stages(call, &self.shared.gpu, &mut buffers)) {
            Ok(flight) => Ok(Pending(Work::Gpu {
                flight,
                buffers,
                guard: B::guard,
            })),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }
}

impl PipelineOptions {
    /// A pipeline whose calls follow the work on `stream`, with staging memory from `allocator`.
    ///
    /// # Errors
    /// If the stream is of another context or is CUDA's per-thread stream, or the
    /// driver cannot make more streams.
    pub fn gpu(
        self,
        gpu: &Gpu,
        allocator: &Allocator,
        stream: &Arc<CudaStream>,
    ) -> Result<Pipeline<Gpu>> {
        Queue::new(self, gpu, allocator, stream).map(|queue| Pipeline { queue })
    }
}

impl Pipeline<Gpu> {
    /// A pipeline with the default [options](PipelineOptions), on this thread's stream of `device`.
    ///
    /// # Errors
    /// If the driver cannot make more streams.
    pub fn gpu(device: &Device) -> Result<Self> {
        let gpu = Gpu::new(device.context())?;
        PipelineOptions::new().gpu(&gpu, device.allocator(), &device.stream()?)
    }
}

impl Pipeline<Gpu> {
    /// A clone whose calls follow another caller's stream, such as another thread's.
    ///
    /// # Errors
    /// If the stream is of another context, or is CUDA's per-thread stream.
    pub fn with_stream(&self, stream: &Arc<CudaStream>) -> Result<Self> {
        let shared = self.queue.shared.clone();
        check_stream(&shared.gpu, stream)?;
        let caller = stream.clone();
        Ok(Self {
            queue: Queue { caller, shared },
        })
    }

    /// The stream that runs the kernels: the caller's, or the dedicated one.
    pub fn compute_stream(&self) -> &Arc<CudaStream> {
        self.queue.compute()
    }

    /// The stream that copies to the host. Other copies may be queued on it too.
    pub fn fetch_stream(&self) -> &Arc<CudaStream> {
        &self.queue.shared.fetch
    }

    /// The stream that copies to the GPU. Other copies may be queued on it too.
    pub fn assign_stream(&self) -> &Arc<CudaStream> {
        &self.queue.shared.assign
    }

    /// Gives the allocator back the staging buffers that no [`Pending`] holds.
    pub fn trim(&self) {
        self.queue.shared.pool.trim();
    }
}

impl Engine for Gpu {
    type Queue = Queue;
    type Ref<'a, T: 'static> = LentBuffer<'a, T>;
    type Mut<'a, T: 'static> = LentBuffer<'a, T>;

    fn start_encode<T, V, R, P>(
        queue: &Queue,
        how: Encode<'_>,
        buffers: (V, R, P),
    ) -> Started<(V, R, P)>
    where
        T: Element,
        V: Input<Self, T>,
        R: Feedback<Self, T::Wide>,
        P: Output<Self, u8>,
    {
        queue.start(buffers, |call, gpu, (values, residual, packed)| {
            let len = how.layout.len();
            let values = call.place("the input", values.lend(), len, Access::Read)?;
            let mut residuals = call.place_residuals(residual.lend_both(), len)?;
            let mut packed = call.place_packed(packed.lend_mut(), how.layout)?;
            call.compute(|stream| {
                gpu.encode(
                    stream,
                    how,
                    &values.device,
                    residuals.device(),
                    &mut packed.device,
                )
            })?;
            call.fetch(Some(packed))?;
            call.fetch(residuals.1)
        })
    }

    fn start_decode<T, P, V>(queue: &Queue, how: Decode<'_>, buffers: (P, V)) -> Started<(P, V)>
    where
        T: Element,
        P: Input<Self, u8>,
        V: Output<Self, T>,
    {
        queue.start(buffers, |call, gpu, (packed, values)| {
            let access = if how.accumulate {
                Access::Update
            } else {
                Access::Write
            };
            let mut values =
                call.place("the output", values.lend_mut(), how.layout.len(), access)?;
            let packed = call.place(
                "the packed input",
                packed.lend(),
                input_len(how),
                Access::Read,
            )?;
            call.compute(|stream| gpu.decode(stream, how, &packed.device, &mut values.device))?;
            call.fetch(Some(values))
        })
    }

    fn start_recode<F, I, R, P>(
        queue: &Queue,
        from: Decode<'_>,
        to: Encode<'_>,
        buffers: (I, R, P),
    ) -> Started<(I, R, P)>
    where
        F: Wide,
        I: Input<Self, u8>,
        R: Feedback<Self, F>,
        P: Output<Self, u8>,
    {
        queue.start(buffers, |call, gpu, (inputs, residual, packed)| {
            let inputs = call.place(
                "the packed input",
                inputs.lend(),
                input_len(from),
                Access::Read,
            )?;
            let mut residuals = call.place_residuals(residual.lend_both(), to.layout.len())?;
            let mut packed = call.place_packed(packed.lend_mut(), to.layout)?;
            call.compute(|stream| {
                gpu.recode(
                    stream,
                    from,
                    &inputs.device,
                    to,
                    residuals.device(),
                    &mut packed.device,
                )
            })?;
            call.fetch(Some(packed))?;
            call.fetch(residuals.1)
        })
    }
}
