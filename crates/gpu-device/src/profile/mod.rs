//! Timing named scopes on the GPU.

mod report;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};

pub use self::report::{Profile, ProfileEntry};
use crate::{Allocator, During, Result, fork};

/// Sums the GPU time of named scopes, over all threads.
///
/// A scope puts an event on its stream at each end, and never waits for the GPU.
///
/// ```no_run
/// let device = gpu_device::Device::options().profile(true).open(0)?;
/// let stream = device.stream()?;
/// {
///     let _scope = device.profiler().scope("clear", &stream);
///     device.allocator().zeroed::<f32>(&stream, 1 << 20)?;
/// }
/// println!("{}", device.profiler().report()?);
/// # Ok::<(), gpu_device::Error>(())
/// ```
#[derive(Debug)]
pub struct Profiler {
    enabled: AtomicBool,
    ledger: Mutex<Ledger>,
    allocator: Allocator,
    context: Arc<CudaContext>,
}

#[derive(Debug, Default)]
struct Ledger {
    /// Scopes that have ended on the host, but perhaps not yet on the GPU.
    pending: VecDeque<Timing>,
    spare: Vec<Timing>,
    totals: BTreeMap<&'static str, (u64, Duration)>,
}

#[derive(Debug)]
struct Timing {
    name: &'static str,
    start: CudaEvent,
    end: CudaEvent,
}

impl Ledger {
    /// Adds a finished timing to the totals, and keeps its events for reuse.
    fn settle(&mut self, timing: Timing, milliseconds: f32) {
        let (calls, time) = self.totals.entry(timing.name).or_default();
        *calls += 1;
        *time += Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default();
        self.spare.push(timing);
    }
}

impl Profiler {
    pub(crate) fn new(context: &Arc<CudaContext>, allocator: &Allocator, enabled: bool) -> Self {
        Self {
            enabled: enabled.into(),
            ledger: Mutex::default(),
            allocator: allocator.clone(),
            context: context.clone(),
        }
    }

    /// Turns timing on or off for scopes that begin from now on.
    pub fn set_enabled(&self, enabled: bool) {
        self.enabled.store(enabled, Relaxed);
    }

    /// Times the work that is queued on `stream` until the result is dropped.
    ///
    /// While the profiler is off this only reads a flag. A scope that the driver cannot time is
    /// logged and left out.
    #[inline]
    pub fn scope<'a>(&'a self, name: &'static str, stream: &'a CudaStream) -> Scope<'a> {
        Scope(if self.enabled.load(Relaxed) {
            self.begin(name, stream)
        } else {
            None
        })
    }

    fn begin<'a>(&'a self, name: &'static str, stream: &'a CudaStream) -> Option<Box<Running<'a>>> {
        if fork::is_forked() {
            return None;
        }
        let spare = self.ledger().spare.pop();
        let started = || {
            let event = || {
                self.context
                    .new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            };
            let timing = match spare {
                Some(spare) => Timing { name, ..spare },
                None => Timing {
                    name,
                    start: event()?,
                    end: event()?,
                },
            };
            timing.start.record(stream)?;
            Ok(Box::new(Running {
                profiler: self,
                stream,
                timing,
            }))
        };
        self.logged(name, started())
    }

    fn end(&self, timing: Timing, stream: &CudaStream) -> Result<(), DriverError> {
        timing.end.record(stream)?;
        let mut ledger = self.ledger();
        ledger.pending.push_back(timing);
        while let Some(timing) = ledger
            .pending
            .pop_front_if(|timing| timing.end.is_complete())
        {
            let milliseconds = timing.start.elapsed_ms(&timing.end)?;
            ledger.settle(timing, milliseconds);
        }
        Ok(())
    }

    fn logged<T>(&self, name: &str, result: Result<T, DriverError>) -> Option<T> {
        let result = result.during("time a scope", &self.context);
        result
            .inspect_err(|error| tracing::warn!("{name} is missing from the profile: {error}"))
            .ok()
    }

    /// Waits for the scopes that have ended, and reports them with the allocator's figures.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`](crate::Error::ContextLost) if work on the GPU faulted.
    pub fn report(&self) -> Result<Profile> {
        const OPERATION: &str = "read the profile";
        fork::refuse_fork(OPERATION)?;
        // The lock is not held while waiting, or other threads' scopes would stall.
        let pending = std::mem::take(&mut self.ledger().pending);
        for timing in pending {
            let milliseconds = timing
                .start
                .elapsed_ms(&timing.end)
                .during(OPERATION, &self.context)?;
            self.ledger().settle(timing, milliseconds);
        }
        let entry = |(&name, &(calls, time))| ProfileEntry { name, calls, time };
        let mut entries: Vec<_> = self.ledger().totals.iter().map(entry).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.time));
        Ok(Profile {
            entries,
            memory: self.allocator.usage()?,
        })
    }

    /// Forgets the scopes that have ended, such as those of a warm-up.
    pub fn reset(&self) {
        if !fork::is_forked() {
            *self.ledger() = Ledger::default();
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A scope of a [`Profiler`], which ends when this is dropped.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope<'a>(Option<Box<Running<'a>>>);

#[derive(Debug)]
struct Running<'a> {
    profiler: &'a Profiler,
    stream: &'a CudaStream,
    timing: Timing,
}

impl Running<'_> {
    #[inline(never)]
    fn end(self) {
        let Self {
            profiler,
            stream,
            timing,
        } = self;
        if !fork::is_forked() {
            profiler.logged(timing.name, profiler.end(timing, stream));
        }
    }
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(running) = self.0.take() {
            running.end();
        }
    }
}
