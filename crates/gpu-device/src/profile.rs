//! Timing named scopes on the GPU.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};

use crate::{Allocator, During, MemoryUsage, Result, driver};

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
    pending: VecDeque<Span>,
    spare: Vec<Span>,
    totals: BTreeMap<&'static str, (u64, Duration)>,
}

#[derive(Debug)]
struct Span {
    name: &'static str,
    start: CudaEvent,
    end: CudaEvent,
}

impl Ledger {
    /// Adds a finished span to the totals, and keeps its events for reuse.
    fn settle(&mut self, span: Span, milliseconds: f32) {
        let (calls, time) = self.totals.entry(span.name).or_default();
        *calls += 1;
        *time += Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default();
        self.spare.push(span);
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
        if driver::is_forked() {
            return None;
        }
        let spare = self.ledger().spare.pop();
        let started = || {
            let event = || {
                self.context
                    .new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            };
            let span = match spare {
                Some(spare) => Span { name, ..spare },
                None => Span {
                    name,
                    start: event()?,
                    end: event()?,
                },
            };
            span.start.record(stream)?;
            Ok(Box::new(Running {
                profiler: self,
                stream,
                span,
            }))
        };
        self.logged(name, started())
    }

    fn end(&self, span: Span, stream: &CudaStream) -> Result<(), DriverError> {
        span.end.record(stream)?;
        let mut ledger = self.ledger();
        ledger.pending.push_back(span);
        while let Some(span) = ledger.pending.pop_front_if(|span| span.end.is_complete()) {
            let milliseconds = span.start.elapsed_ms(&span.end)?;
            ledger.settle(span, milliseconds);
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
        driver::refuse_fork(OPERATION)?;
        // The lock is not held while waiting, or other threads' scopes would stall.
        let pending = std::mem::take(&mut self.ledger().pending);
        for span in pending {
            let milliseconds = span
                .start
                .elapsed_ms(&span.end)
                .during(OPERATION, &self.context)?;
            self.ledger().settle(span, milliseconds);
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
        if !driver::is_forked() {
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
    span: Span,
}

impl Running<'_> {
    #[inline(never)]
    fn end(self) {
        let Self {
            profiler,
            stream,
            span,
        } = self;
        if !driver::is_forked() {
            profiler.logged(span.name, profiler.end(span, stream));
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

/// A [`Profiler`]'s report. It displays the 15 longest entries, or 5 with `{:.5}`.
#[derive(Clone, Debug)]
pub struct Profile {
    entries: Vec<ProfileEntry>,
    memory: MemoryUsage,
}

impl Profile {
    /// Every name, longest first.
    pub fn entries(&self) -> &[ProfileEntry] {
        &self.entries
    }

    /// The sum of the entries, which counts nested and concurrent scopes more than once.
    pub fn total(&self) -> Duration {
        self.entries.iter().map(ProfileEntry::time).sum()
    }

    /// The allocator's figures.
    pub fn memory(&self) -> MemoryUsage {
        self.memory
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        writeln!(f, "{:>12} {:>9}  scope", "GPU ms", "calls")?;
        for ProfileEntry { name, calls, time } in
            self.entries.iter().take(f.precision().unwrap_or(15))
        {
            writeln!(f, "{:>12.3} {calls:>9}  {name}", milliseconds(*time))?;
        }
        writeln!(
            f,
            "{:>12.3} {:>9}  all {} scopes",
            milliseconds(self.total()),
            "",
            self.entries.len()
        )?;
        write!(f, "memory: {}", self.memory)
    }
}

/// The scopes of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProfileEntry {
    name: &'static str,
    calls: u64,
    time: Duration,
}

impl ProfileEntry {
    /// The name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// How many scopes had it.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Their time on the GPU.
    pub fn time(&self) -> Duration {
        self.time
    }
}
