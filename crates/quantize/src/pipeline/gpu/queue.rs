//! The streams and the pool that a pipeline's calls are queued on.

use std::sync::Arc;

use gpu_device::{Allocator, CudaContext, CudaStream, During};

use super::pool::Pool;
use crate::pipeline::PipelineOptions;
use crate::{Error, Gpu, Result};

#[derive(Clone, Debug)]
pub struct Queue {
    pub(super) caller: Arc<CudaStream>,
    pub(super) shared: Arc<Shared>,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) gpu: Gpu,
    pub(super) pool: Pool,
    dedicated: Option<Arc<CudaStream>>,
    pub(super) fetch: Arc<CudaStream>,
    pub(super) assign: Arc<CudaStream>,
    pub(super) synchronous: bool,
}

pub(super) fn check_context(gpu: &Gpu, what: &'static str, context: &CudaContext) -> Result<()> {
    if context.cu_ctx() == gpu.context().cu_ctx() {
        Ok(())
    } else {
        Err(Error::OtherContext { what })
    }
}

pub(super) fn check_stream(gpu: &Gpu, stream: &CudaStream) -> Result<()> {
    // CUDA's per-thread stream is one handle that means a different stream on each thread. A call
    // may be waited for or detached on another thread, which would then use the wrong stream.
    if *stream == *stream.context().per_thread_stream() {
        return Err(Error::InvalidOption {
            reason: "a pipeline cannot follow CUDA's per-thread stream; use Device::stream",
        });
    }
    check_context(gpu, "the stream", stream.context())
}

impl Queue {
    pub(super) fn new(
        options: PipelineOptions,
        gpu: &Gpu,
        allocator: &Allocator,
        stream: &Arc<CudaStream>,
    ) -> Result<Self> {
        check_stream(gpu, stream)?;
        let context = gpu.context();
        let new_stream = || context.new_stream().during("create a stream", context);
        Ok(Self {
            caller: stream.clone(),
            shared: Arc::new(Shared {
                gpu: gpu.clone(),
                pool: Pool::new(allocator),
                dedicated: options.dedicated_stream.then(new_stream).transpose()?,
                fetch: new_stream()?,
                assign: new_stream()?,
                synchronous: options.synchronous,
            }),
        })
    }

    pub(super) fn compute(&self) -> &Arc<CudaStream> {
        self.shared.dedicated.as_ref().unwrap_or(&self.caller)
    }
}
