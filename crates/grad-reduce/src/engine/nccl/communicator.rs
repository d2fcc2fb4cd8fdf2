//! An NCCL communicator, and the watch over its collectives.
//!
//! cudarc's safe `Comm` can neither report an asynchronous error nor be aborted without a panic,
//! so this uses its raw bindings.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::nccl::sys::{self, ncclDataType_t::ncclUint8, ncclResult_t};
use gpu_device::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, During, Library};

use crate::engine::{Collective, DEFAULT_TIMEOUT, Exchange};
use crate::{Error, Result};

pub(super) const ID_LEN: usize = 128;

fn load() -> Result<()> {
    Ok(Library::Nccl.load()?.require([
        "ncclAllGather",
        "ncclCommAbort",
        "ncclCommDestroy",
        "ncclCommGetAsyncError",
        "ncclCommInitRank",
        "ncclGetErrorString",
        "ncclGetUniqueId",
        "ncclGroupEnd",
        "ncclGroupStart",
        "ncclRecv",
        "ncclSend",
    ])?)
}

fn check(operation: &'static str, result: ncclResult_t) -> Result<()> {
    if result == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL gave this result, so it is loaded, and its descriptions are static strings.
    let cause = unsafe { CStr::from_ptr(sys::ncclGetErrorString(result)) };
    Err(Error::engine(operation, cause.to_string_lossy()))
}

pub(super) fn unique_id() -> Result<[u8; ID_LEN]> {
    load()?;
    let mut id = sys::ncclUniqueId {
        internal: [0; ID_LEN],
    };
    // SAFETY: NCCL is loaded, and writes one id.
    check("make an NCCL id", unsafe { sys::ncclGetUniqueId(&mut id) })?;
    Ok(bytemuck::cast(id.internal))
}

pub(super) struct Communicator {
    /// Or why it was aborted.
    raw: Result<sys::ncclComm_t, String>,
    ranks: usize,
    stream: Arc<CudaStream>,
    pub(super) timeout: Duration,
    /// The end of each collective that may still be running.
    unfinished: VecDeque<Arc<CudaEvent>>,
    /// When the oldest of those became the oldest.
    since: Instant,
    /// Events that `queue` will destroy. The watch must not: that needs a lock of the driver's, which
    /// a thread holds for as long as its copy to the host waits for a dead rank.
    finished: Vec<Arc<CudaEvent>>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    pub(super) fn new(
        stream: Arc<CudaStream>,
        id: &[u8; ID_LEN],
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        const JOIN: &str = "join the NCCL group";
        load()?;
        stream
            .context()
            .bind_to_thread()
            .during(JOIN, stream.context())?;
        let (mut raw, internal) = (std::ptr::null_mut(), bytemuck::cast(*id));
        let id = sys::ncclUniqueId { internal };
        // SAFETY: NCCL is loaded, and the GPU's context is current.
        check(JOIN, unsafe {
            sys::ncclCommInitRank(&mut raw, ranks as c_int, id, rank as c_int)
        })?;
        Ok(Self {
            raw: Ok(raw),
            ranks,
            stream,
            timeout: DEFAULT_TIMEOUT,
            unfinished: VecDeque::new(),
            since: Instant::now(),
            finished: Vec::new(),
        })
    }

    pub(super) fn alive(&self) -> Result<sys::ncclComm_t> {
        self.raw
            .clone()
            .map_err(|cause| Error::engine("use the NCCL group", cause))
    }

    pub(super) fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Queues a collective after the work that is on `after`, and gives the event of its end.
    ///
    /// # Safety
    /// The buffers must fit the exchange, and not be used or freed ahead of that event.
    pub(super) unsafe fn queue(
        &mut self,
        after: &CudaStream,
        exchange: &mut Exchange<CudaSlice<u8>>,
    ) -> Result<Arc<CudaEvent>> {
        const QUEUE: &str = "queue an NCCL collective";
        self.finished.clear();
        let (raw, stream, stride) = (self.alive()?, &self.stream, exchange.stride);
        stream.join(after).during(QUEUE, stream.context())?;
        let (from, _read) = exchange.from.device_ptr(stream);
        let (to, _written) = exchange.to.device_ptr_mut(stream);
        let on = stream.cu_stream().cast();
        match exchange.collective {
            // SAFETY: the caller vouches for the buffers, and the communicator is alive.
            Collective::AllGather => check(QUEUE, unsafe {
                sys::ncclAllGather(from as _, to as _, stride, ncclUint8, raw, on)
            })?,
            // SAFETY: likewise, and the group is ended on every path.
            Collective::AllToAll => unsafe {
                check(QUEUE, sys::ncclGroupStart())?;
                let queued = (0..self.ranks).try_for_each(|peer| {
                    let (at, peer) = ((peer * stride) as u64, peer as c_int);
                    check(
                        QUEUE,
                        sys::ncclSend((from + at) as _, stride, ncclUint8, peer, raw, on),
                    )?;
                    check(
                        QUEUE,
                        sys::ncclRecv((to + at) as _, stride, ncclUint8, peer, raw, on),
                    )
                });
                queued.and(check(QUEUE, sys::ncclGroupEnd()))?;
            },
        }
        let end = Arc::new(stream.record_event(None).during(QUEUE, stream.context())?);
        if self.unfinished.is_empty() {
            self.since = Instant::now();
        }
        self.unfinished.push_back(end.clone());
        Ok(end)
    }

    /// Forgets finished collectives, and aborts if one has failed or is overdue.
    pub(super) fn watch(&mut self) {
        if let Err(error) = self.progress() {
            self.abort(&error);
        }
    }

    fn progress(&mut self) -> Result<()> {
        const WATCH: &str = "reach the other ranks";
        let (Ok(raw), false) = (&self.raw, self.unfinished.is_empty()) else {
            return Ok(());
        };
        while let Some(end) = self.unfinished.front() {
            if !end.try_is_complete().during(WATCH, self.stream.context())? {
                break;
            }
            self.finished.extend(self.unfinished.pop_front());
            self.since = Instant::now();
        }
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is alive.
        check(WATCH, unsafe {
            sys::ncclCommGetAsyncError(*raw, &mut state)
        })?;
        check(WATCH, state)?;
        let timeout = self.timeout;
        if !self.unfinished.is_empty() && self.since.elapsed() > timeout {
            return Err(Error::Timeout { timeout });
        }
        Ok(())
    }

    /// Ends the kernels that wait for other ranks, and closes the connections to those.
    pub(super) fn abort(&mut self, error: &Error) {
        let Ok(raw) = self.raw else { return };
        self.raw = Err(error.to_string());
        self.finished.extend(self.unfinished.drain(..));
        // The first error is the one to report.
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: the communicator was alive, and is not used again.
        unsafe { sys::ncclCommAbort(raw) };
        let _ = self.stream.synchronize();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        while !self.unfinished.is_empty() {
            self.watch();
            std::thread::sleep(super::NAP);
        }
        if let (Ok(raw), Ok(())) = (&self.raw, self.stream.context().bind_to_thread()) {
            // SAFETY: the communicator is alive and idle, and is not used again.
            unsafe { sys::ncclCommDestroy(*raw) };
        }
    }
}
