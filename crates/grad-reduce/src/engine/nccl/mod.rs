//! Ranks as GPUs, joined by NCCL.

mod alarm;
mod communicator;

use std::collections::VecDeque;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fmt, time::Duration};

use communicator::{Communicator, ID_LEN};
use gpu_device::{CudaContext, CudaEvent, CudaStream, During};

use super::{Link, Membership, nothing_in_flight};
use crate::error::check_rank;
use crate::schedule::{Exchange, Host, RawBytes};
use crate::{Error, Result};

const WATCH_EVERY: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);

/// How many exchanges the host may queue ahead of the GPU. With many more, NCCL's own queue would
/// fill, and a call would block while it holds the communicator's lock. The watchdog needs that
/// lock to abort an exchange with a dead rank.
const MOST_UNFINISHED: usize = 64;

/// One GPU's membership of an NCCL group.
///
/// Clones share the communicator, so one serves all buckets, provided that every rank makes its
/// calls in the same order. A thread watches the collectives, and aborts them when NCCL reports an
/// error or one outlasts the timeout. So a stream that waits for a dead rank goes on. The outputs
/// of the calls that it had queued are then NaN, and
/// [`GpuReducer::synchronize`](crate::GpuReducer::synchronize) and every later call give the error.
#[derive(Clone)]
pub struct Nccl {
    _watchdog: Arc<Watchdog>,
    communicator: Arc<Mutex<Communicator>>,
    pub(crate) context: Arc<CudaContext>,
    rank: usize,
    ranks: usize,
    host: Host,
}

impl Nccl {
    /// Makes the id of a new group. One rank calls this, and hands the bytes to the others.
    ///
    /// # Errors
    /// If NCCL is not installed, or fails.
    pub fn unique_id() -> Result<[u8; ID_LEN]> {
        communicator::unique_id()
    }

    /// Joins the group, and returns once all its ranks have. The timeout does not cover this wait.
    ///
    /// # Errors
    /// If there is no such rank, or if NCCL is not installed or fails.
    pub fn join(
        context: &Arc<CudaContext>,
        id: &[u8; ID_LEN],
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        check_rank(rank, ranks)?;
        let stream = context.new_stream().during("make NCCL's stream", context)?;
        let communicator = Arc::new(Mutex::new(Communicator::new(stream, id, rank, ranks)?));
        Ok(Self {
            _watchdog: Arc::new(Watchdog::start(communicator.clone())?),
            communicator,
            context: context.clone(),
            rank,
            ranks,
            host: Host::current(),
        })
    }

    /// Names this rank's host, in place of [`Host::current`], for the reducers made from the result.
    #[must_use]
    pub fn on_host(self, name: &str) -> Self {
        let host = Host::named(name);
        Self { host, ..self }
    }

    /// Sets how long a collective may take, for all clones. The default is five minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        lock(&self.communicator).timeout = timeout;
        self
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Fails if the communicator has been aborted. An exchange that an abort ended looks finished
    /// on the stream, but has brought no data.
    pub(crate) fn check(&self) -> Result<()> {
        let mut communicator = lock(&self.communicator);
        communicator.watch();
        communicator.alive().map(drop)
    }

    pub(crate) fn link(&self, stream: Arc<CudaStream>) -> NcclLink {
        NcclLink {
            nccl: self.clone(),
            stream,
            in_flight: VecDeque::new(),
        }
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nccl")
            .field("rank", &self.rank)
            .field("ranks", &self.ranks)
            .finish_non_exhaustive()
    }
}

/// The thread that aborts failed and overdue exchanges. It is stopped when the last clone of its
/// [`Nccl`] is dropped, so that it never calls NCCL while the process exits.
struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    fn start(communicator: Arc<Mutex<Communicator>>) -> Result<Self> {
        let (stop, stopped) = channel();
        let thread = thread::Builder::new()
            .name("nccl-watch".into())
            .spawn(move || {
                while stopped.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                    lock(&communicator).watch();
                }
            });
        let thread = thread.map_err(|cause| Error::engine("start a thread", cause))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn lock(communicator: &Mutex<Communicator>) -> MutexGuard<'_, Communicator> {
    communicator.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct NcclLink {
    nccl: Nccl,
    /// The stream that runs the codecs' kernels. The scratch memory is freed on it too.
    stream: Arc<CudaStream>,
    /// The end of each exchange that the coding stream does not wait for yet.
    in_flight: VecDeque<Arc<CudaEvent>>,
}

impl Link for NcclLink {
    fn membership(&self) -> Membership {
        let Nccl {
            rank, ranks, host, ..
        } = self.nccl;
        Membership { rank, ranks, host }
    }

    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        while lock(&self.nccl.communicator).unfinished() >= MOST_UNFINISHED {
            thread::sleep(NAP);
            self.nccl.check()?;
        }
        let mut communicator = lock(&self.nccl.communicator);
        // SAFETY: the scratch is used again or freed only once its stream waits for the event, or
        // once an abort has ended the exchange.
        let queued = unsafe { communicator.queue(&self.stream, exchange, scratch) };
        let end = queued.inspect_err(|error| communicator.abort(error))?;
        self.in_flight.push_back(end);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let end = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        let ordered = self
            .stream
            .wait(&end)
            .during("wait for NCCL", self.stream.context());
        ordered
            .map_err(Error::from)
            .inspect_err(|error| self.fail(error))
    }

    unsafe fn guard(&mut self, output: RawBytes) -> Result<()> {
        // SAFETY: the call's codings write the output on this stream too.
        unsafe { (lock(&self.nccl.communicator).alarm).guard(&self.stream, output) }
    }

    /// The scratch never needs to be leaked: dropping the link makes the coding stream wait for all
    /// exchanges, and the scratch is freed on that stream afterwards.
    fn is_busy(&self) -> bool {
        false
    }

    fn fail(&mut self, error: &Error) {
        lock(&self.nccl.communicator).abort(error);
    }

    fn check(&self) -> Result<()> {
        self.nccl.check()
    }

    fn check_background(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for NcclLink {
    fn drop(&mut self) {
        while self.finish().is_ok() {}
    }
}
