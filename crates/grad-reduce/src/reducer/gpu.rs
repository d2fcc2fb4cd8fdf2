//! The all-reduce of device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use gpu_device::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, During};
use quantize::{Element, Gpu};

use super::background::Queue;
use super::core::{Call, Core, Shape};
use super::{Pending, Setup, group_pace};
use crate::engine::{Link, ThroughPinned};
use crate::schedule::{Collective, Pace, Processor, Traffic};
use crate::{Error, Group, Result, Round};

const ORDER: &str = "order an all-reduce with the caller's stream";

/// One rank's compressed all-reduce of one bucket in device memory.
///
/// Each method is that of the same name on [`CpuReducer`](crate::CpuReducer), and the ranks of a
/// [`Group`] may mix the two. A call follows the work that is on the stream given to it. Unless
/// it is only started, that stream's later work follows the call.
///
/// Over NCCL a call only queues work, and the host waits for nothing. Over a `Group` it returns
/// once the last bytes have arrived.
pub struct GpuReducer<T: Element> {
    queue: Queue,
    shape: Shape,
    coder: Coder<T>,
    /// Whether a call only queues work on the GPU, as over NCCL. Other reducers may share the
    /// communicator, so the work must be queued by the calling thread, in the order of the calls.
    only_queues: bool,
}

impl<T: Element> GpuReducer<T> {
    /// A reducer over threads or MPI. Packed bytes go through pinned host memory, so MPI need not
    /// know CUDA. Collective.
    ///
    /// # Errors
    /// If the ranks disagree, if the setup is refused on any of them, or if the engine or GPU fails.
    pub fn new(setup: &Setup, group: Group, gpu: &Gpu) -> Result<Self> {
        Self::over(setup, group_pace(), gpu, |stream| {
            ThroughPinned::new(group, stream)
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
        let pace = Pace::new(2).message_bytes(8 << 20);
        let mut reducer = Self::over(setup, pace, gpu, |stream| nccl.link(stream))?;
        reducer.only_queues = true;
        Ok(reducer)
    }

    fn over<L: Link + 'static>(
        setup: &Setup,
        pace: Pace,
        gpu: &Gpu,
        link: impl FnOnce(Arc<CudaStream>) -> L,
    ) -> Result<Self> {
        let stream = gpu
            .context()
            .new_stream()
            .during("make a reducer's stream", gpu.context())?;
        let processor = Processor::Gpu(gpu.clone(), stream.clone());
        let (core, shape) = Core::new::<T>(setup, pace, processor, Box::new(link(stream.clone())))?;
        Ok(Self {
            queue: Queue::new(core),
            shape,
            coder: Coder {
                gpu: gpu.clone(),
                stream,
                element: PhantomData,
            },
            only_queues: false,
        })
    }

    /// The number of values in the bucket.
    pub fn bucket_len(&self) -> usize {
        self.shape.len
    }

    /// The values that this rank gets from a reduce-scatter and gives to an all-gather; see
    /// [`Recipe::stripe`](crate::schedule::Recipe::stripe).
    pub fn stripe(&self) -> Range<usize> {
        self.shape.stripe.clone()
    }

    /// Replaces `values` with their mean over ranks. Collective.
    ///
    /// # Errors
    /// If a length or context is wrong, a rank fails or times out, or the engine or GPU fails.
    pub fn all_reduce<V>(&mut self, stream: &CudaStream, values: &mut V) -> Result<()>
    where
        V: DevicePtr<T> + DevicePtrMut<T> + ?Sized,
    {
        self.in_order(stream, |coder, core| coder.all_reduce(core, values))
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
        self.in_order(stream, |coder, core| {
            coder.call(
                core,
                Call::Packed(Collective::ReduceScatter),
                values,
                stripe,
            )
        })
    }

    /// Fills `values` with every rank's stripe, which keep every bit. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn all_gather(
        &mut self,
        stream: &CudaStream,
        stripe: &(impl DevicePtr<T> + ?Sized),
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.in_order(stream, |coder, core| {
            coder.call(core, Call::Exact(Collective::AllGather), stripe, values)
        })
    }

    /// Fills `values` with every rank's stripe, packed with the gather codec. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn all_gather_packed(
        &mut self,
        stream: &CudaStream,
        stripe: &(impl DevicePtr<T> + ?Sized),
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.in_order(stream, |coder, core| {
            coder.call(core, Call::Packed(Collective::AllGather), stripe, values)
        })
    }

    /// Replaces `values` with those of rank `root`, which keep every bit. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce), and if there is no such rank.
    pub fn broadcast(
        &mut self,
        stream: &CudaStream,
        root: usize,
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        let call = Call::Exact(Collective::Broadcast { root });
        self.in_order(stream, |coder, core| coder.in_place(core, call, values))
    }

    /// Gathers bytes whose number may differ from rank to rank and from call to call. The host waits
    /// for the other ranks' lengths, over NCCL too. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce), and [`Error::Limit`].
    pub fn all_gather_bytes(
        &mut self,
        stream: &Arc<CudaStream>,
        own: &(impl DevicePtr<u8> + ?Sized),
        limit: usize,
    ) -> Result<(CudaSlice<u8>, Vec<Range<usize>>)> {
        let (places, mut all) = {
            let mut core = self.queue.idle();
            let places = core.poll_lengths(own.len(), limit)?;
            let all = stream.alloc_zeros(places.last().map_or(0, |last| last.end));
            let all = all.during("allocate the gathered bytes", stream.context());
            (places, core.together(|_| Ok(all?))?)
        };
        self.in_order(stream, |coder, core| {
            let on = (&coder.gpu, &*coder.stream);
            let (from, _read) = core.together(|_| Processor::lend(on, own))?;
            let (to, _written) = core.together(|_| Processor::lend_mut(on, &mut all))?;
            // SAFETY: the buffers are this GPU's, and the guards order their other uses.
            unsafe { core.gather_bytes(&places, from, to) }
        })?;
        Ok((all, places))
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
        self.start(stream, values, Coder::all_reduce)
    }

    /// Starts a reduce-scatter, as [`start_all_reduce`](Self::start_all_reduce) starts an
    /// all-reduce.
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
        self.start(stream, (values, stripe), |coder, core, (values, stripe)| {
            coder.call(
                core,
                Call::Packed(Collective::ReduceScatter),
                &*values,
                stripe,
            )
        })
    }

    /// Waits until the GPU has finished every call, and checks that none failed there.
    ///
    /// # Errors
    /// If a collective failed or timed out, or the GPU did.
    pub fn synchronize(&self) -> Result<()> {
        let core = self.queue.idle();
        self.coder
            .stream
            .synchronize()
            .during("wait for an all-reduce", self.coder.stream.context())?;
        core.check()
    }

    /// The seed, and the number of the next step.
    pub fn round(&self) -> Round {
        self.queue.idle().round()
    }

    /// The bytes that this rank has sent to the others, or queued for them.
    pub fn traffic(&self) -> Traffic {
        self.queue.idle().traffic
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
        self.queue.idle().rescale::<T::Wide>(factor)
    }

    fn in_order(
        &mut self,
        stream: &CudaStream,
        call: impl FnOnce(&Coder<T>, &mut Core) -> Result<()>,
    ) -> Result<()> {
        let mut core = self.queue.idle();
        let called = follow(&mut core, &self.coder.stream, mark(stream))
            .and_then(|()| call(&self.coder, &mut core));
        // Even a call that failed may have queued work on the caller's buffers.
        let ordered = stream
            .join(&self.coder.stream)
            .during(ORDER, stream.context());
        called.and(ordered.map_err(Error::from))
    }

    fn start<B: Send + 'static>(
        &mut self,
        stream: &CudaStream,
        mut buffers: B,
        call: fn(&Coder<T>, &mut Core, &mut B) -> Result<()>,
    ) -> Result<Pending<B>> {
        let (coder, ready) = (self.coder.clone(), mark(stream));
        let queue_up = move |core: &mut Core| {
            let called =
                follow(core, &coder.stream, ready).and_then(|()| call(&coder, core, &mut buffers));
            let queued = Queued {
                end: mark(&coder.stream)?,
                buffers: Some(buffers),
            };
            called.map(|()| queued)
        };
        if !self.only_queues {
            return self.queue.start(|core| queue_up(core)?.wait());
        }
        let queued = queue_up(&mut self.queue.idle())?;
        self.queue.watch(|| queued.wait())
    }
}

/// Hands buffers of `T` to a reducer's core.
#[derive(Clone)]
struct Coder<T> {
    gpu: Gpu,
    /// The reducer's own stream, which runs the codecs' kernels.
    stream: Arc<CudaStream>,
    element: PhantomData<fn(T)>,
}

impl<T> Coder<T> {
    fn all_reduce(
        &self,
        core: &mut Core,
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.in_place(core, Call::Packed(Collective::AllReduce), values)
    }

    fn in_place(
        &self,
        core: &mut Core,
        call: Call,
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        let on = (&self.gpu, &*self.stream);
        let (values, _written) = core.together(|_| Processor::lend_mut(on, values))?;
        // SAFETY: the buffer is this GPU's, and the guard orders its other uses with the stream.
        unsafe { core.call(call, values, values) }
    }

    fn call(
        &self,
        core: &mut Core,
        call: Call,
        from: &(impl DevicePtr<T> + ?Sized),
        to: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        let on = (&self.gpu, &*self.stream);
        let (from, _read) = core.together(|_| Processor::lend(on, from))?;
        let (to, _written) = core.together(|_| Processor::lend_mut(on, to))?;
        // SAFETY: the buffers are this GPU's, and the guards order their other uses with the stream.
        unsafe { core.call(call, from, to) }
    }
}

fn mark(stream: &CudaStream) -> Result<CudaEvent> {
    Ok(stream.record_event(None).during(ORDER, stream.context())?)
}

fn follow(core: &mut Core, own: &CudaStream, ready: Result<CudaEvent>) -> Result<()> {
    core.together(|_| Ok(own.wait(&ready?).during(ORDER, own.context())?))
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
            .field("shape", &self.shape)
            .finish_non_exhaustive()
    }
}
