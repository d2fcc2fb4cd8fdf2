//! Device memory over an engine that moves host memory, by way of a pinned copy of the scratch.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use gpu_device::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use gpu_device::{CudaStream, During, PinnedBuffer};

use super::{Group, Link, Membership, nothing_in_flight};
use crate::schedule::{Exchange, RawBytes};
use crate::{Error, Result};

const COPY: &str = "copy messages between the GPU and the host";

pub(crate) struct ThroughPinned {
    group: Group,
    /// The stream that runs the codecs' kernels, and the copies to and from the mirror.
    stream: Arc<CudaStream>,
    /// The pinned copy of the scratch. Each message has the same offset in both.
    mirror: Option<PinnedBuffer<u8>>,
    /// The scratch of each exchange in flight, and the bytes that it receives.
    in_flight: VecDeque<(RawBytes, Vec<Range<usize>>)>,
}

impl ThroughPinned {
    pub(crate) fn new(group: Group, stream: Arc<CudaStream>) -> Self {
        Self {
            group,
            stream,
            mirror: None,
            in_flight: VecDeque::new(),
        }
    }

    /// Returns the first `len` bytes of the mirror, which is replaced if it is too small. No
    /// exchange can be using the old mirror then, because the scratch grows only between calls.
    fn mirror(&mut self, len: usize) -> Result<RawBytes> {
        let mirror = match &mut self.mirror {
            Some(mirror) if mirror.len() >= len => mirror,
            smaller => {
                self.stream
                    .synchronize()
                    .during(COPY, self.stream.context())?;
                smaller.insert(PinnedBuffer::zeroed(self.stream.context(), len.max(1))?)
            }
        };
        Ok(RawBytes::new(
            mirror.as_ptr().expose_provenance() as u64,
            len,
        ))
    }
}

impl Link for ThroughPinned {
    fn membership(&self) -> Membership {
        self.group.membership()
    }

    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        let (mirror, context) = (self.mirror(scratch.len())?, self.stream.context());
        context.bind_to_thread().during(COPY, context)?;
        for bytes in exchange.sent_bytes() {
            let (from, to) = (scratch.part(bytes.clone())?, mirror.part(bytes)?);
            // SAFETY: both have one length, and no exchange in flight receives these bytes.
            unsafe {
                memcpy_dtoh_async(to.write::<u8>()?, from.address(), self.stream.cu_stream())
            }
            .during(COPY, context)?;
        }
        // The messages must have reached the mirror before the group sends them. This wait also
        // ends earlier copies from the mirror to the GPU, so new messages may overwrite those
        // bytes.
        self.stream.synchronize().during(COPY, context)?;
        self.in_flight
            .push_back((scratch, exchange.received_bytes()));
        // SAFETY: the mirror is host memory, which is leaked if the group is busy when it is dropped.
        unsafe { self.group.start(exchange, mirror) }
    }

    fn finish(&mut self) -> Result<()> {
        self.group.finish()?;
        let (scratch, received) = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        let mirror = self.mirror(scratch.len())?;
        for bytes in received {
            let (from, to) = (mirror.part(bytes.clone())?, scratch.part(bytes)?);
            // SAFETY: both have one length, and the mirror is next changed once the stream is idle.
            unsafe { memcpy_htod_async(to.address(), from.read::<u8>()?, self.stream.cu_stream()) }
                .during(COPY, self.stream.context())?;
        }
        Ok(())
    }

    /// The group uses only the mirror, so a failed exchange cannot write to the GPU's scratch
    /// later.
    fn is_busy(&self) -> bool {
        false
    }

    fn fail(&mut self, error: &Error) {
        self.group.fail(error);
    }

    fn check_background(&self) -> Result<()> {
        self.group.check_background()
    }
}

impl Drop for ThroughPinned {
    fn drop(&mut self) {
        // If this fails the context is lost, and copies nothing more.
        let _ = self.stream.synchronize();
        if self.group.is_busy() {
            std::mem::forget(self.mirror.take());
        }
    }
}
