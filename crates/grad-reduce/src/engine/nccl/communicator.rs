//! An NCCL communicator, and the checks that abort it when an exchange fails or is overdue.
//!
//! cudarc's safe `Comm` can neither report an asynchronous error nor be aborted without a panic,
//! so this uses its raw bindings.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cudarc::nccl::sys::{self, ncclDataType_t::ncclUint8, ncclResult_t};
use gpu_device::{CudaEvent, CudaStream, During, Library};

use super::alarm::Alarm;
use crate::engine::DEFAULT_TIMEOUT;
use crate::schedule::{Among, Exchange, Message, Pattern, RawBytes, Transfer};
use crate::{Error, Result};

pub(super) const ID_LEN: usize = 128;

/// How long a rank that leaves waits for NCCL to close its communicator.
const CLOSING_PATIENCE: Duration = Duration::from_secs(10);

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

/// Turns NCCL's status into a result. `ncclInProgress` counts as success, because
/// [`Communicator::settle`] then waits for the call's outcome.
fn check(operation: &'static str, result: ncclResult_t) -> Result<()> {
    if matches!(
        result,
        ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress
    ) {
        return Ok(());
    }
    // SAFETY: NCCL gave this result, so it is loaded, and its descriptions are static strings.
    let cause = unsafe { CStr::from_ptr(sys::ncclGetErrorString(result)) };
    Err(Error::engine(operation, cause.to_string_lossy()))
}

const QUEUE: &str = "queue an NCCL exchange";

/// # Safety
/// As for [`Communicator::queue`], with a communicator that is alive.
unsafe fn add_to_group(
    transfer: &Transfer,
    scratch: RawBytes,
    raw: sys::ncclComm_t,
    stream: &CudaStream,
) -> Result<()> {
    let on = stream.cu_stream().cast();
    // NCCL's own all-gather is faster than the same sends and receives. An all-to-all gains nothing
    // from a collective call, since NCCL runs it as sends and receives too.
    if transfer.among() == Among::AllRanks
        && let Some((Pattern::AllGather, from, to)) = transfer.as_collective()
    {
        let (from, to) = (scratch.part(from)?, scratch.part(to)?.address());
        // SAFETY: both parts lie in the scratch.
        let queued = unsafe {
            sys::ncclAllGather(from.address() as _, to as _, from.len(), ncclUint8, raw, on)
        };
        return check(QUEUE, queued);
    }
    let post = |message: &Message, sends: bool| {
        let (bytes, peer) = (scratch.part(message.bytes())?, message.peer as c_int);
        let (at, len) = (bytes.address(), bytes.len());
        // SAFETY: the message lies in the scratch.
        check(QUEUE, unsafe {
            match sends {
                true => sys::ncclSend(at as _, len, ncclUint8, peer, raw, on),
                false => sys::ncclRecv(at as _, len, ncclUint8, peer, raw, on),
            }
        })
    };
    transfer
        .sends()
        .iter()
        .try_for_each(|message| post(message, true))?;
    transfer
        .receives()
        .iter()
        .try_for_each(|message| post(message, false))
}

/// Runs `work` on a thread of its own, and waits for it no longer than `patience`.
fn wait_at_most(patience: Duration, work: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    // If no thread can be started, the work is dropped with `running`, and the wait ends at once.
    let _ = std::thread::Builder::new()
        .name("nccl-close".into())
        .spawn(move || {
            work();
            drop(running);
        });
    let _ = ended.recv_timeout(patience);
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
    /// The communicator, or else why it was aborted.
    raw: Result<sys::ncclComm_t, String>,
    stream: Arc<CudaStream>,
    pub(super) alarm: Alarm,
    pub(super) timeout: Duration,
    /// For each exchange that may still be running, oldest first, an event that follows it.
    unfinished: VecDeque<Arc<CudaEvent>>,
    /// When the wait for the oldest unfinished exchange began. The timeout counts from here.
    since: Instant,
    /// The events of finished exchanges, which `queue` destroys later. The watching thread must not
    /// destroy them: that takes a lock in the driver, and a user's thread holds that lock for as
    /// long as its copy to the host waits for a dead rank.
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
        let alarm = Alarm::new(stream.context())?;
        let (mut raw, internal) = (std::ptr::null_mut(), bytemuck::cast(*id));
        let id = sys::ncclUniqueId { internal };
        // SAFETY: NCCL is loaded, and the GPU's context is current.
        check(JOIN, unsafe {
            sys::ncclCommInitRank(&mut raw, ranks as c_int, id, rank as c_int)
        })?;
        let mut communicator = Self {
            raw: Ok(raw),
            stream,
            alarm,
            timeout: DEFAULT_TIMEOUT,
            unfinished: VecDeque::new(),
            since: Instant::now(),
            finished: Vec::new(),
        };
        let joined = communicator.settle(JOIN, Duration::MAX);
        joined.inspect_err(|error| communicator.abort(error))?;
        Ok(communicator)
    }

    /// Waits until NCCL has finished with the last call. With `NCCL_COMM_BLOCKING=0` a call may
    /// return while it is still in progress. Until it has ended, its work is not yet on the stream,
    /// and NCCL allows no further call.
    fn settle(&self, operation: &'static str, timeout: Duration) -> Result<()> {
        let (raw, began, mut state) = (self.alive()?, Instant::now(), ncclResult_t::ncclInProgress);
        while state == ncclResult_t::ncclInProgress {
            if began.elapsed() > timeout {
                return Err(Error::Timeout { timeout });
            }
            // SAFETY: the communicator is alive.
            check(operation, unsafe {
                sys::ncclCommGetAsyncError(raw, &mut state)
            })?;
            if state == ncclResult_t::ncclInProgress {
                std::thread::yield_now();
            }
        }
        check(operation, state)
    }

    pub(super) fn alive(&self) -> Result<sys::ncclComm_t> {
        self.raw
            .clone()
            .map_err(|cause| Error::engine("use the NCCL group", cause))
    }

    pub(super) fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Queues an exchange after the work that is on `after`, and gives the event of its end.
    ///
    /// # Safety
    /// `scratch` must be device memory. The exchange's bytes must not be used or freed before that event.
    pub(super) unsafe fn queue(
        &mut self,
        after: &CudaStream,
        exchange: &Exchange,
        scratch: RawBytes,
    ) -> Result<Arc<CudaEvent>> {
        self.finished.clear();
        let (raw, stream) = (self.alive()?, &self.stream);
        stream.join(after).during(QUEUE, stream.context())?;
        // SAFETY: the caller vouches for the scratch, the communicator is alive, and the group of
        // calls is ended on every path.
        unsafe {
            check(QUEUE, sys::ncclGroupStart())?;
            let add = |transfer| add_to_group(transfer, scratch, raw, stream);
            let queued = exchange.transfers().iter().try_for_each(add);
            queued.and(check(QUEUE, sys::ncclGroupEnd()))?;
        }
        self.settle(QUEUE, self.timeout)?;
        let end = Arc::new(stream.record_event(None).during(QUEUE, stream.context())?);
        if self.unfinished.is_empty() {
            self.since = Instant::now();
        }
        self.unfinished.push_back(end.clone());
        Ok(end)
    }

    /// Forgets the exchanges that have finished. Aborts the communicator if NCCL reports an error,
    /// or if the oldest exchange has outlasted the timeout.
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

    /// Ends NCCL's kernels, which may be waiting for other ranks, and closes the connections to
    /// those ranks. Every later call fails with `error` as its cause.
    pub(super) fn abort(&mut self, error: &Error) {
        let Ok(raw) = self.raw else { return };
        self.raw = Err(error.to_string());
        self.alarm.raise();
        self.finished.extend(self.unfinished.drain(..));
        self.close(raw, sys::ncclCommAbort);
        // The abort has ended the kernels. An error here would only hide the one that caused it.
        let _ = self.stream.synchronize();
    }

    /// NCCL's destroy and abort can wait for the other ranks of the host to close theirs too. A rank
    /// that fails or leaves alone must not hang on that, so it leaves the call to a thread.
    fn close(&self, raw: sys::ncclComm_t, how: unsafe fn(sys::ncclComm_t) -> ncclResult_t) {
        let (address, context) = (raw.expose_provenance(), self.stream.context().clone());
        wait_at_most(CLOSING_PATIENCE.min(self.timeout), move || {
            let _ = context.bind_to_thread();
            // SAFETY: the communicator was alive, and nothing else uses it from now on.
            unsafe { how(std::ptr::with_exposed_provenance_mut(address)) };
        });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        while !self.unfinished.is_empty() {
            self.watch();
            std::thread::sleep(super::NAP);
        }
        if let Ok(raw) = self.raw {
            self.close(raw, sys::ncclCommDestroy);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_close_that_waits_for_other_ranks_is_left_behind_and_a_prompt_one_is_awaited() {
        let (other_ranks, wait) = mpsc::channel::<()>();
        let (closed, is_closed) = mpsc::channel();
        let late = closed.clone();
        wait_at_most(Duration::from_millis(20), move || {
            let _ = wait.recv();
            let _ = late.send("late");
        });
        wait_at_most(Duration::from_secs(100), move || {
            closed.send("prompt").unwrap()
        });
        assert_eq!(is_closed.try_recv(), Ok("prompt"));
        drop(other_ranks);
        assert_eq!(is_closed.recv(), Ok("late"));
    }
}
