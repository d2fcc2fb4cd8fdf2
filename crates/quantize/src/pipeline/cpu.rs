//! The pipeline on a CPU: one thread stands in for the stream, and the jobs own their buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use super::backend::sealed::Engine;
use super::buffers::sealed::{Buffer, Owned};
use super::failure::outcome;
use super::pending::Work;
use super::ticket::Ticket;
use super::{Feedback, Input, Output, Pending, Pipeline, PipelineOptions, Started, input_len};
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

impl PipelineOptions {
    /// A pipeline that runs its calls in order, from a thread of its own, on `cpu`'s threads.
    ///
    /// # Errors
    /// If the thread cannot be started.
    pub fn cpu(self, cpu: &Cpu) -> Result<Pipeline<Cpu>> {
        Queue::new(self, cpu.clone()).map(|queue| Pipeline { queue })
    }
}

impl Pipeline<Cpu> {
    /// A pipeline with the default [options](PipelineOptions), on `cpu`'s threads.
    ///
    /// # Errors
    /// If its thread cannot be started.
    pub fn cpu(cpu: &Cpu) -> Result<Self> {
        PipelineOptions::new().cpu(cpu)
    }
}

impl Queue {
    fn new(options: PipelineOptions, cpu: Cpu) -> Result<Self> {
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
        let (ticket, slot) = Ticket::new();
        let job = move |cpu: &Cpu| {
            let result = catch_unwind(AssertUnwindSafe(|| {
                outcome(work(cpu, &mut buffers), buffers)
            }));
            slot.fill(result);
        };
        if self.synchronous {
            job(&self.cpu);
        } else if let Err(unsent) = self.jobs.send(Box::new(job)) {
            (unsent.0)(&self.cpu);
        }
        Ok(Pending(Work::Cpu(ticket)))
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
        let sum = Decode::new(&self.layout)
            .seed(self.seed)
            .inputs(self.inputs);
        sum.factor(self.factor).accumulate(self.accumulate)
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
            let how = Encode::new(&layout).seed(seed);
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
            let to = Encode::new(&layout).seed(seed);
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
