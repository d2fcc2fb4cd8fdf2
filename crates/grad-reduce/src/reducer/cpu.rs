//! The all-reduce of host memory.

use std::fmt;
use std::marker::PhantomData;

use quantize::{Cpu, Element};

use super::background::Queue;
use super::core::Core;
use super::{Pending, Setup, group_pace};
use crate::schedule::{Collective, Processor, RawBytes, Traffic};
use crate::{Group, Plan, Result, Round};

/// One rank's compressed all-reduce of one bucket in host memory.
///
/// All ranks must make the same collective calls in the same order. If a collective
/// fails on one rank, it fails on all that wait for it, its output is unspecified,
/// and the reducer refuses further work.
pub struct CpuReducer<T: Element> {
    queue: Queue,
    plan: Plan,
    element: PhantomData<fn(T)>,
}

impl<T: Element> CpuReducer<T> {
    /// Makes the plan, and checks that all ranks have made the same. Collective.
    ///
    /// # Errors
    /// If the ranks disagree, if the setup is refused on any of them, or if the engine fails.
    pub fn new(setup: &Setup, group: Group, cpu: &Cpu) -> Result<Self> {
        let processor = Processor::Cpu(cpu.clone());
        let (core, plan) = Core::new::<T>(setup, group_pace(), processor, Box::new(group))?;
        Ok(Self {
            queue: Queue::new(core),
            plan,
            element: PhantomData,
        })
    }

    /// The plan, which tells this rank's [stripe](Plan::stripe).
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Replaces `values` with their mean over ranks, to the same bits on each. Collective.
    ///
    /// # Errors
    /// If the length is wrong on any rank, a rank fails or times out, or the engine fails.
    pub fn all_reduce(&mut self, values: &mut [T]) -> Result<()> {
        all_reduce(&mut self.queue.idle(), values)
    }

    /// Writes the mean over ranks of this rank's [stripe](Plan::stripe) of `values`. It is coded
    /// once, so it has less error than an all-reduce, for half the bytes. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn reduce_scatter(&mut self, values: &[T], stripe: &mut [T]) -> Result<()> {
        from_one_to_other(
            &mut self.queue.idle(),
            Collective::ReduceScatter,
            values,
            stripe,
        )
    }

    /// Fills `values` with every rank's stripe, to the same bits on each. The stripes are packed with
    /// the gather codec and without error feedback, this rank's own too. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn all_gather(&mut self, stripe: &[T], values: &mut [T]) -> Result<()> {
        from_one_to_other(
            &mut self.queue.idle(),
            Collective::AllGather,
            stripe,
            values,
        )
    }

    /// Starts an [`all_reduce`](Self::all_reduce) in the background. It follows calls that were
    /// started earlier, and any other method waits for it.
    ///
    /// # Errors
    /// If no thread can be started, or MPI was not initialised for threads.
    pub fn start_all_reduce<B>(&mut self, mut values: B) -> Result<Pending<B>>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.queue
            .start(move |core| all_reduce(core, values.as_mut()).map(|()| values))
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter) in the background.
    ///
    /// # Errors
    /// Those of [`start_all_reduce`](Self::start_all_reduce).
    pub fn start_reduce_scatter<B, S>(
        &mut self,
        values: B,
        mut stripe: S,
    ) -> Result<Pending<(B, S)>>
    where
        B: AsRef<[T]> + Send + 'static,
        S: AsMut<[T]> + Send + 'static,
    {
        self.queue.start(move |core| {
            let (from, to) = (values.as_ref(), stripe.as_mut());
            from_one_to_other(core, Collective::ReduceScatter, from, to)?;
            Ok((values, stripe))
        })
    }

    /// The seed, and the number of the next step.
    pub fn round(&self) -> Round {
        self.queue.idle().round()
    }

    /// Bytes that this rank has sent to the others, padding included.
    pub fn bytes_sent(&self) -> u64 {
        let traffic = self.traffic();
        traffic.between_hosts + traffic.inside_host
    }

    /// The bytes of [`bytes_sent`](Self::bytes_sent), split into those for other hosts and for this
    /// one.
    pub fn traffic(&self) -> Traffic {
        self.queue.idle().traffic
    }

    /// The seed, the step and this rank's residuals. Without error feedback it is 40 bytes, and
    /// serves any rank of a group of any size.
    ///
    /// # Errors
    /// If an earlier call failed.
    pub fn save(&self) -> Result<Vec<u8>> {
        self.queue.idle().save()
    }

    /// Goes back to what [`save`](Self::save) gave, so that a run continues bit for bit. Collective.
    ///
    /// A run that was on [`Levels::Flat`](crate::Levels::Flat) stays on it until a [`reset`](Self::reset).
    ///
    /// # Errors
    /// If any rank's state is damaged, not its own, or of another step. No rank has then changed.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.queue.idle().restore(saved)
    }

    /// Goes back to step 0, with residuals of zero. Collective.
    ///
    /// # Errors
    /// If a rank or the engine fails.
    pub fn reset(&mut self) -> Result<()> {
        self.queue.idle().reset()
    }

    /// Multiplies the residuals by `factor`: the new loss scale over the old.
    ///
    /// # Errors
    /// Only on a GPU, if the driver fails.
    pub fn rescale(&mut self, factor: f64) -> Result<()> {
        self.queue.idle().rescale::<T::Wide>(factor)
    }
}

impl<T: Element> fmt::Debug for CpuReducer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuReducer")
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}

fn all_reduce<T>(core: &mut Core, values: &mut [T]) -> Result<()> {
    let values = RawBytes::of_mut(values);
    // SAFETY: the slice is host memory, and is borrowed until the call has ended.
    unsafe { core.call(Collective::AllReduce, values, values) }
}

fn from_one_to_other<T>(
    core: &mut Core,
    collective: Collective,
    from: &[T],
    to: &mut [T],
) -> Result<()> {
    // SAFETY: both slices are host memory, and are borrowed until the call has ended.
    unsafe { core.call(collective, RawBytes::of(from), RawBytes::of_mut(to)) }
}
