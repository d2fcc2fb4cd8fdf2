//! The pipeline on a CPU: one thread stands in for the stream, and the jobs own their buffers.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use super::backend::sealed::Engine;
use super::buffers::sealed::{Buffer, Owned};
use super::pending::{Work, outcome};
use super::{Failure, Feedback, Input, Output, Pending, PipelineOptions, Started, input_len};
use crate::{Cpu, Decode, Element, Encode, Error, HostResidual, Layout, Result, Wide};

type Job = Box<dyn FnOnce(&Cpu) + Send>;

/// The queue of the pipeline's thread, which ends once every clone is dropped and every job has
/// run.
#[derive(Clone, Debug)]
pub struct Queue {
    jobs: mpsc::Sender<Job>,
    cpu: Cpu,
    synchronous: bool,
}

impl Queue {
    pub(super) fn new(options: PipelineOptions, cpu: Cpu) -> Result<Self> {
        let (jobs, queued) = mpsc::channel::<Job>();
        let worker = cpu.clone();
        thread::Builder::new()
            .name("quantize-pipeline".to_owned())
            .spawn(move || queued.into_iter().for_each(|job| job(&worker)))
            .map_err(|cause| Error::Threads {
                threads: 1,
                cause: cause.to_string(),
            })?;
        Ok(Self {
            jobs,
            cpu,
            synchronous: options.synchronous,
        })
    }

    fn start<B: Send + 'static>(
        &self,
        mut buffers: B,
        work: impl FnOnce(&Cpu, &mut B) -> Result<()> + Send + 'static,
    ) -> Started<B> {
        let slot = Arc::new(Slot {
            result: Mutex::new(None),
            filled: Condvar::new(),
        });
        let ticket = Ticket {
            slot: slot.clone(),
            redeemed: false,
        };
        let job = move |cpu: &Cpu| {
            let result = catch_unwind(AssertUnwindSafe(|| {
                outcome(work(cpu, &mut buffers), buffers)
            }));
            *slot.lock() = Some(result);
            slot.filled.notify_all();
        };
        if self.synchronous {
            job(&self.cpu);
        } else if let Err(unsent) = self.jobs.send(Box::new(job)) {
            (unsent.0)(&self.cpu);
        }
        Ok(Pending(Work::Cpu(ticket)))
    }
}

/// A job's buffers, or the panic that a fault in this crate would cause.
type Ended<B> = thread::Result<Result<B, Failure<B>>>;

struct Slot<B> {
    result: Mutex<Option<Ended<B>>>,
    filled: Condvar,
}

impl<B> Slot<B> {
    fn lock(&self) -> MutexGuard<'_, Option<Ended<B>>> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Ticket<B> {
    slot: Arc<Slot<B>>,
    redeemed: bool,
}

impl<B> Ticket<B> {
    pub(super) fn is_done(&self) -> bool {
        self.slot.lock().is_some()
    }

    pub(super) fn wait(&self) {
        // The job may need the rayon pool that this thread belongs to. A thread of a pool therefore
        // runs the pool's tasks while it waits, since sleeping could deadlock.
        while !self.is_done() {
            match rayon::yield_now() {
                Some(rayon::Yield::Executed) => {}
                Some(rayon::Yield::Idle) => thread::yield_now(),
                None => drop(
                    self.slot
                        .filled
                        .wait_while(self.slot.lock(), |r| r.is_none()),
                ),
            }
        }
    }

    pub(super) fn redeem(mut self) -> Result<B, Failure<B>> {
        self.redeemed = true;
        loop {
            self.wait();
            if let Some(ended) = self.slot.lock().take() {
                return ended.unwrap_or_else(|panic| resume_unwind(panic));
            }
        }
    }
}

impl<B> Drop for Ticket<B> {
    fn drop(&mut self) {
        if !self.redeemed {
            self.wait();
            // The buffers are dropped here and now. Left in the slot, they might be dropped later,
            // by the job's thread.
            drop(self.slot.lock().take());
        }
    }
}

fn host_residual<'a, F>((old, new): (Option<&'a [F]>, Option<&'a mut [F]>)) -> HostResidual<'a, F> {
    match (old, new) {
        (Some(old), Some(new)) => HostResidual::Separate(old, new),
        (None, Some(both)) => HostResidual::InPlace(both),
        (_, None) => HostResidual::None,
    }
}

/// A decode's options, kept past the borrow of their layout.
struct KeptDecode {
    layout: Layout,
    seed: u64,
    inputs: usize,
    factor: f64,
    accumulate: bool,
}

impl KeptDecode {
    fn new(how: Decode<'_>) -> Self {
        Self {
            layout: how.layout.clone(),
            seed: how.seed,
            inputs: how.inputs,
            factor: how.factor,
            accumulate: how.accumulate,
        }
    }

    fn get(&self) -> Decode<'_> {
        Decode {
            layout: &self.layout,
            seed: self.seed,
            inputs: self.inputs,
            factor: self.factor,
            accumulate: self.accumulate,
        }
    }
}

impl Engine for Cpu {
    type Queue = Queue;
    type Ref<'a, T: 'static> = &'a [T];
    type Mut<'a, T: 'static> = &'a mut [T];

    fn start_encode<T, V, R, P>(
        queue: &Queue,
        how: Encode<'_>,
        buffers: (V, R, P),
    ) -> Started<(V, R, P)>
    where
        T: Element,
        V: Input<Self, T>,
        R: Feedback<Self, T::Wide>,
        P: Output<Self, u8>,
    {
        let (layout, seed) = (how.layout.clone(), how.seed);
        queue.start(buffers, move |cpu, (values, residual, packed)| {
            let how = Encode {
                layout: &layout,
                seed,
            };
            let packed = &mut packed.lend_mut()[..layout.packed_len()];
            cpu.encode(
                how,
                values.lend(),
                host_residual(residual.lend_both()),
                packed,
            )
        })
    }

    fn start_decode<T, P, V>(queue: &Queue, how: Decode<'_>, buffers: (P, V)) -> Started<(P, V)>
    where
        T: Element,
        P: Input<Self, u8>,
        V: Output<Self, T>,
    {
        let (len, how) = (input_len(how), KeptDecode::new(how));
        queue.start(buffers, move |cpu, (packed, values)| {
            cpu.decode(how.get(), &packed.lend()[..len], values.lend_mut())
        })
    }

    fn start_recode<F, I, R, P>(
        queue: &Queue,
        from: Decode<'_>,
        to: Encode<'_>,
        buffers: (I, R, P),
    ) -> Started<(I, R, P)>
    where
        F: Wide,
        I: Input<Self, u8>,
        R: Feedback<Self, F>,
        P: Output<Self, u8>,
    {
        let (len, from) = (input_len(from), KeptDecode::new(from));
        let (layout, seed) = (to.layout.clone(), to.seed);
        queue.start(buffers, move |cpu, (inputs, residual, packed)| {
            let to = Encode {
                layout: &layout,
                seed,
            };
            let packed = &mut packed.lend_mut()[..layout.packed_len()];
            let residual = host_residual(residual.lend_both());
            cpu.recode(from.get(), &inputs.lend()[..len], to, residual, packed)
        })
    }
}

macro_rules! inputs {
    ($($buffer:ty),+) => {$(
        impl<T: Send + Sync + 'static> Owned for $buffer {}

        impl<T: Send + Sync + 'static> Buffer for $buffer {
            fn count(&self) -> usize {
                self.len()
            }
        }

        impl<T: Send + Sync + 'static> Input<Cpu, T> for $buffer {
            fn lend(&mut self) -> &[T] {
                self
            }
        }
    )+};
}
inputs!(Vec<T>, Box<[T]>, Arc<Vec<T>>, Arc<[T]>);

impl<T: Send + Sync + 'static> Output<Cpu, T> for Vec<T> {
    fn lend_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Send + Sync + 'static> Output<Cpu, T> for Box<[T]> {
    fn lend_mut(&mut self) -> &mut [T] {
        self
    }
}
