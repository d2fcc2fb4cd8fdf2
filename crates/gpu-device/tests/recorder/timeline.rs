//! Streams and events: which work is known to come before which, and when it runs.

use std::collections::BTreeMap;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use super::log::{Call, note};
use super::memory::{Access, Allocations};

/// A host that polls one event this often is waiting for it, so the GPU goes on.
const POLLS_THAT_ARE_A_WAIT: usize = 500;
/// Ends a test whose work waits for a message that no rank will send.
const DEADLOCK: Duration = Duration::from_secs(60);

static GPU: LazyLock<Mutex<Gpu>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

pub(crate) fn gpu() -> MutexGuard<'static, Gpu> {
    GPU.lock().unwrap()
}

/// A vector clock: for each stream, how many of its jobs come before some moment.
#[derive(Clone, Default)]
pub(super) struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub(super) fn jobs_of(&self, stream: usize) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    fn join(&mut self, other: &Self) {
        for (&stream, &jobs) in &other.0 {
            self.0.insert(stream, jobs.max(self.jobs_of(stream)));
        }
    }

    fn covers(&self, other: &Self) -> bool {
        (other.0.iter()).all(|(&stream, &jobs)| self.jobs_of(stream) >= jobs)
    }
}

/// Does a job, or returns `false` if the job still lacks a message from another rank.
type Work = Box<dyn FnMut(&mut Access<'_>) -> bool + Send>;

struct Job {
    name: String,
    stream: usize,
    /// All that must have run before it.
    after: Clock,
    work: Work,
}

#[derive(Default)]
struct Event {
    recorded: Clock,
    polls: usize,
}

#[derive(Default)]
pub(crate) struct Gpu {
    pub(super) allocations: Allocations,
    pub(super) prompt: bool,
    streams: BTreeMap<usize, Clock>,
    events: BTreeMap<usize, Event>,
    /// The jobs that have not run, in the order in which they were queued.
    queued: Vec<Job>,
    ran: Clock,
    /// The jobs that the host has seen end. Its threads share this, since the driver cannot see
    /// how they wait for each other.
    seen: Clock,
}

impl Gpu {
    pub(crate) fn queue(
        &mut self,
        stream: usize,
        name: &str,
        work: impl FnMut(&mut Access<'_>) -> bool + Send + 'static,
    ) {
        let clock = self.streams.entry(stream).or_default();
        clock.join(&self.seen);
        let after = clock.clone();
        clock.0.insert(stream, after.jobs_of(stream) + 1);
        self.queued.push(Job {
            name: name.to_owned(),
            stream,
            after,
            work: Box::new(work),
        });
        while self.prompt && self.run_one(|_| true) {}
        CHANGED.notify_all();
    }

    /// Has waiting threads try again the jobs that lacked a message.
    pub(crate) fn wake(&self) {
        CHANGED.notify_all();
    }

    /// Runs the oldest wanted job that can run, and tells whether there was one.
    fn run_one(&mut self, wanted: impl Fn(&Job) -> bool) -> bool {
        let ran = self.queued.iter_mut().position(|job| {
            wanted(job) && self.ran.covers(&job.after) && {
                let on = Some(job.stream);
                (job.work)(&mut self.allocations.access(&job.name, on, &job.after))
            }
        });
        let Some(index) = ran else { return false };
        *self
            .ran
            .0
            .entry(self.queued.remove(index).stream)
            .or_default() += 1;
        CHANGED.notify_all();
        true
    }

    /// Runs jobs up to `moment`, and tells whether it was reached. Later jobs run only when one of
    /// those waits for a message, which another rank's jobs must first send.
    fn run_up_to(&mut self, moment: &Clock) -> bool {
        let is_due = |job: &Job| job.after.jobs_of(job.stream) < moment.jobs_of(job.stream);
        while !self.ran.covers(moment) {
            if !self.run_one(is_due) && !self.run_one(|_| true) {
                return false;
            }
        }
        true
    }

    /// Frees memory from the host, which must have seen all its uses end.
    pub(super) fn free_now(&mut self, address: usize) {
        (self
            .allocations
            .access("a free by the host", None, &self.seen))
        .free(address);
    }

    pub(super) fn end_of_stream(&self, stream: usize) -> Clock {
        self.streams.get(&stream).cloned().unwrap_or_default()
    }

    pub(super) fn record(&mut self, event: usize, stream: usize) {
        let recorded = self.end_of_stream(stream);
        self.events.insert(event, Event { recorded, polls: 0 });
    }

    pub(super) fn recording(&mut self, event: usize) -> Clock {
        self.events.entry(event).or_default().recorded.clone()
    }

    pub(super) fn hold(&mut self, stream: usize, event: usize) {
        let recorded = self.recording(event);
        self.streams.entry(stream).or_default().join(&recorded);
    }

    pub(super) fn poll(&mut self, event: usize) -> bool {
        let event = self.events.entry(event).or_default();
        event.polls += 1;
        let (recorded, polls) = (event.recorded.clone(), event.polls);
        if polls >= POLLS_THAT_ARE_A_WAIT && !self.ran.covers(&recorded) {
            note(Call::Block);
            while self.run_one(|_| true) {}
        }
        let ended = self.ran.covers(&recorded);
        if ended {
            self.seen.join(&recorded);
        }
        ended
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty()
    }

    pub(super) fn follows(&self, later: usize, earlier: usize) -> bool {
        let mut before_next = self.end_of_stream(later);
        before_next.join(&self.seen);
        before_next.jobs_of(earlier) >= self.end_of_stream(earlier).jobs_of(earlier)
    }
}

/// Blocks the host until the GPU has reached the moment that `until` picks.
pub(super) fn wait(until: impl FnOnce(&mut Gpu) -> Clock) {
    let mut gpu = gpu();
    let moment = until(&mut gpu);
    if !gpu.seen.covers(&moment) {
        note(Call::Block);
    }
    while !gpu.run_up_to(&moment) {
        let (woken, wait) = CHANGED.wait_timeout(gpu, DEADLOCK).unwrap();
        assert!(!wait.timed_out(), "the host waits for work that cannot end");
        gpu = woken;
    }
    gpu.seen.join(&moment);
}

pub(super) fn wait_for_everything() {
    wait(|gpu| {
        let mut end = Clock::default();
        gpu.streams.values().for_each(|clock| end.join(clock));
        end
    });
}
