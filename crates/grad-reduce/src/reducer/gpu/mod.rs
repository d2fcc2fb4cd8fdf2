//! The all-reduce of device memory.

mod coder;

use std::fmt;
use std::sync::Arc;

use coder::OnGpu;
use gpu_device::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, During};
use quantize::{Element, Gpu};

use super::background::Queue;
use super::pipeline::Pipeline;
use super::{HOST_MESSAGE_BYTES, Pending, Setup};
use crate::engine::{Link, Staged};
use crate::{Error, Group, Plan, Result, Round};

const ORDER: &str = "order an all-reduce with the caller's stream";

/// One rank's compressed all-reduce of one bucket in device memory.
///
/// Each method is that of the same name on [`CpuReducer`](crate::CpuReducer), and the ranks of a
/// [`Group`] may mix the two. A call follows the work that is on the stream given to it. After
/// `all_reduce` or `reduce_scatter`, that stream's later work follows the call.
///
/// Over NCCL those two only queue work, and the host waits for nothing. Over a `Group` they return
/// once the last bytes have arrived.
pub struct GpuReducer<T: Element> {
    queue: Queue<OnGpu<T>>,
    plan: Plan,
    /// The stream that codes.
    stream: Arc<CudaStream>,
    /// Whether calls only queue work, in an order that other reducers share.
    only_queues: bool,
}

impl<T: Element> GpuReducer<T> {
    /// A reducer over threads or MPI. Packed bytes go through pinned host memory, so MPI need not
    /// know CUDA. Collective.
    ///
    /// # Errors
    /// If the ranks disagree, if the setup is refused on any of them, or if the engine or GPU fails.
    pub fn new(setup: &Setup, group: Group, gpu: &Gpu) -> Result<Self> {
        Self::over(setup, HOST_MESSAGE_BYTES, gpu, |stream| {
            Staged::new(group, stream)
        })
    }

    /// A reducer over NCCL. Collective.
    ///
    /// # Errors
    /// Those of [`new`](Self::new), and if `nccl` and `gpu` have different contexts.
    #[cfg(feature = "nccl")]
    pub fn with_nccl(setup: &Setup, nccl: &crate::Nccl, gpu: &Gpu) -> Result<Self> {
        if nccl.context.cu_ctx() != gpu.context().cu_ctx() {
            return Err(Error::engine(
                "use the NCCL group",
                "it was joined in another context",
            ));
        }
        let mut reducer = Self::over(setup, 8 << 20, gpu, |stream| nccl.link(stream))?;
        reducer.only_queues = true;
        Ok(reducer)
    }

    fn over<L: Link<CudaSlice<u8>> + 'static>(
        setup: &Setup,
        message_bytes: usize,
        gpu: &Gpu,
        link: impl FnOnce(Arc<CudaStream>) -> L,
    ) -> Result<Self> {
        let stream = gpu
            .context()
            .new_stream()
            .during("make a reducer's stream", gpu.context())?;
        let (coder, link) = (OnGpu::new(gpu, &stream), Box::new(link(stream.clone())));
        let pipeline = Pipeline::new::<T>(setup, message_bytes, coder, link)?;
        Ok(Self {
            plan: pipeline.plan.clone(),
            queue: Queue::new(pipeline),
            stream,
            only_queues: false,
        })
    }

    /// The plan, which tells this rank's [stripe](Plan::stripe).
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Replaces `values` with their mean over ranks. Collective.
    ///
    /// # Errors
    /// If a length or context is wrong, a rank fails or times out, or the engine or GPU fails.
    pub fn all_reduce<V>(&mut self, stream: &CudaStream, values: &mut V) -> Result<()>
    where
        V: DevicePtr<T> + DevicePtrMut<T> + ?Sized,
    {
        self.in_order(stream, |pipeline| pipeline.all_reduce(values.len(), values))
    }

    /// Writes the mean over ranks of this rank's stripe of `values`. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn reduce_scatter(
        &mut self,
        stream: &CudaStream,
        values: &(impl DevicePtr<T> + ?Sized),
        stripe: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.in_order(stream, |pipeline| {
            pipeline.reduce_scatter((values.len(), values), (stripe.len(), stripe))
        })
    }

    /// Starts an all-reduce that neither the host nor `stream` waits for. When it has been waited
    /// for, the GPU has finished it.
    ///
    /// # Errors
    /// If no thread can be started, MPI was not initialised for threads, or the GPU fails.
    pub fn start_all_reduce<V>(&mut self, stream: &CudaStream, values: V) -> Result<Pending<V>>
    where
        V: DevicePtr<T> + DevicePtrMut<T> + Send + 'static,
    {
        self.start(stream, values, |pipeline, values| {
            pipeline.all_reduce(values.len(), values)
        })
    }

    /// Starts a reduce-scatter likewise.
    ///
    /// # Errors
    /// Those of [`start_all_reduce`](Self::start_all_reduce).
    pub fn start_reduce_scatter<V, S>(
        &mut self,
        stream: &CudaStream,
        values: V,
        stripe: S,
    ) -> Result<Pending<(V, S)>>
    where
        V: DevicePtr<T> + Send + 'static,
        S: DevicePtrMut<T> + Send + 'static,
    {
        self.start(stream, (values, stripe), |pipeline, (values, stripe)| {
            pipeline.reduce_scatter((values.len(), &*values), (stripe.len(), stripe))
        })
    }

    /// Waits until the GPU has finished every call, and checks that none failed there.
    ///
    /// # Errors
    /// If a collective failed or timed out, or the GPU did.
    pub fn synchronize(&self) -> Result<()> {
        let pipeline = self.queue.idle();
        self.stream
            .synchronize()
            .during("wait for an all-reduce", self.stream.context())?;
        pipeline.check()
    }

    /// The seed, and the number of the next step.
    pub fn round(&self) -> Round {
        self.queue.idle().round
    }

    /// Packed bytes that this rank has sent or queued for the others.
    pub fn bytes_sent(&self) -> u64 {
        self.queue.idle().bytes_sent
    }

    /// The seed, the step and the residuals, in a form that a CPU's reducer can restore too.
    ///
    /// # Errors
    /// If an earlier call failed, or the GPU does.
    pub fn save(&self) -> Result<Vec<u8>> {
        self.queue.idle().save()
    }

    /// Goes back to a saved state. Collective.
    ///
    /// # Errors
    /// If any rank's state is damaged, not its own, or of another step, or if the GPU fails.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.queue.idle().restore(saved)
    }

    /// Goes back to step 0, with residuals of zero. Collective.
    ///
    /// # Errors
    /// If a rank, the engine or the GPU fails.
    pub fn reset(&mut self) -> Result<()> {
        self.queue.idle().reset()
    }

    /// Multiplies the residuals, if there are any, by `factor`. They go through the host for it.
    ///
    /// # Errors
    /// If the GPU fails.
    pub fn rescale(&mut self, factor: f64) -> Result<()> {
        self.queue.idle().rescale(factor)
    }

    fn in_order(
        &mut self,
        stream: &CudaStream,
        call: impl FnOnce(&mut Pipeline<OnGpu<T>>) -> Result<()>,
    ) -> Result<()> {
        let mut pipeline = self.queue.idle();
        let called =
            follow(&mut pipeline, &self.stream, mark(stream)).and_then(|()| call(&mut pipeline));
        // Even a call that failed may have queued work on the caller's buffers.
        let ordered = stream.join(&self.stream).during(ORDER, stream.context());
        called.and(ordered.map_err(Error::from))
    }

    fn start<B: Send + 'static>(
        &mut self,
        stream: &CudaStream,
        mut buffers: B,
        call: fn(&mut Pipeline<OnGpu<T>>, &mut B) -> Result<()>,
    ) -> Result<Pending<B>> {
        let (own, ready) = (self.stream.clone(), mark(stream));
        let queue_up = move |pipeline: &mut Pipeline<OnGpu<T>>| {
            let called = follow(pipeline, &own, ready).and_then(|()| call(pipeline, &mut buffers));
            let queued = Queued {
                end: mark(&own)?,
                buffers: Some(buffers),
            };
            called.map(|()| queued)
        };
        if !self.only_queues {
            return self.queue.start(|pipeline| queue_up(pipeline)?.wait());
        }
        let queued = queue_up(&mut self.queue.idle())?;
        self.queue.watch(|| queued.wait())
    }
}

fn mark(stream: &CudaStream) -> Result<CudaEvent> {
    Ok(stream.record_event(None).during(ORDER, stream.context())?)
}

fn follow<T: Element>(
    pipeline: &mut Pipeline<OnGpu<T>>,
    own: &CudaStream,
    ready: Result<CudaEvent>,
) -> Result<()> {
    pipeline.together(|_| Ok(own.wait(&ready?).during(ORDER, own.context())?))
}

/// Buffers that the GPU may still be using. They are not let go until it has finished.
struct Queued<B> {
    end: CudaEvent,
    buffers: Option<B>,
}

impl<B> Queued<B> {
    fn wait(mut self) -> Result<B> {
        const WAIT: &str = "wait for an all-reduce";
        self.end.synchronize().during(WAIT, self.end.context())?;
        self.buffers
            .take()
            .ok_or_else(|| Error::engine(WAIT, "it has no buffers"))
    }
}

impl<B> Drop for Queued<B> {
    fn drop(&mut self) {
        // If this fails the context is lost, and runs nothing.
        let _ = self.end.synchronize();
    }
}

impl<T: Element> fmt::Debug for GpuReducer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuReducer")
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}
