//! What a call on the GPU holds until it ends.

use std::sync::Arc;

use gpu_device::{CudaContext, CudaEvent, CudaStream, During};

use super::pool::Staging;
use super::queue::Shared;
use super::wait::{bind, synchronize};
use crate::Result;
use crate::pipeline::buffers::Hold;

/// The most buffers that a call has: its input, the old and the new residual, and its output.
pub(super) const MOST_BUFFERS: usize = 4;

/// A call's events and staging buffers, which go back to the pool when this is dropped.
#[derive(Default)]
pub(super) struct Loan {
    /// An event that is recorded after the call's kernels.
    pub(super) computed: Option<Arc<CudaEvent>>,
    /// An event that is recorded after the call's copies to the host, if it has any.
    pub(super) fetched: Option<Arc<CudaEvent>>,
    pub(super) staging: [Option<Staging>; MOST_BUFFERS],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Running,
    Detached,
    Ended,
}

pub(in crate::pipeline) struct Flight {
    pub(super) shared: Arc<Shared>,
    pub(super) compute: Arc<CudaStream>,
    pub(super) loan: Loan,
    pub(super) state: State,
}

impl Flight {
    fn end(&self) -> Option<&Arc<CudaEvent>> {
        self.loan.fetched.as_ref().or(self.loan.computed.as_ref())
    }

    fn context(&self) -> &Arc<CudaContext> {
        self.compute.context()
    }

    pub(in crate::pipeline) fn is_done(&self) -> Result<bool> {
        let poll = |end: &Arc<CudaEvent>| bind(self.context()).and_then(|()| end.try_is_complete());
        let done = self.end().map_or(Ok(true), poll);
        Ok(done.during("poll a call of the pipeline", self.context())?)
    }

    pub(in crate::pipeline) fn wait(&mut self) -> Result<()> {
        let waited = self.end().map_or(Ok(()), |end| synchronize(end));
        self.state = State::Ended;
        Ok(waited.during("wait for a call of the pipeline", self.context())?)
    }

    pub(in crate::pipeline) fn order_before(&self, stream: &CudaStream) -> Result<()> {
        hold(stream, self.end())
    }

    /// Lets go of the call without waiting for it. `guard` must order each buffer's later uses
    /// after the kernels, and is given a function that makes a stream wait for them.
    pub(in crate::pipeline) fn detach(
        mut self,
        guard: impl FnOnce(Hold<'_>) -> Result<()>,
    ) -> Result<()> {
        guard(&|stream| {
            if *stream == *self.compute {
                return Ok(());
            }
            hold(stream, self.loan.computed.as_ref())
        })?;
        // If cudarc could not record a buffer's use, it stored the error in the context. That
        // buffer is then unguarded, so the call must be waited for after all.
        let recorded = self.context().check_err();
        recorded.during("detach a call of the pipeline", self.context())?;
        self.state = State::Detached;
        Ok(())
    }
}

fn hold(stream: &CudaStream, event: Option<&Arc<CudaEvent>>) -> Result<()> {
    let held = event.map_or(Ok(()), |event| stream.wait(event));
    Ok(held.during("make a stream wait for the pipeline", stream.context())?)
}

impl Drop for Flight {
    fn drop(&mut self) {
        if self.state == State::Running {
            // A drop cannot return the error. The context keeps a fault, and its next call reports
            // it.
            let _ = self.wait();
        }
        let busy_until = self
            .end()
            .filter(|_| self.state == State::Detached)
            .cloned();
        let Loan {
            computed,
            fetched,
            staging,
        } = std::mem::take(&mut self.loan);
        let events = [computed, fetched].into_iter().flatten();
        let pool = &self.shared.pool;
        pool.put_back(staging.into_iter().flatten(), busy_until, events);
    }
}
