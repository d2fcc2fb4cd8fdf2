//! The all-reduce of host memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use quantize::{Cpu, Element};

use super::background::Queue;
use super::core::{Call, Core, Shape};
use super::{Pending, Setup, group_pace};
use crate::schedule::{Collective, Processor, RawBytes, Traffic};
use crate::{Error, Group, Result, Round};

/// One rank's compressed all-reduce of one bucket in host memory.
///
/// All ranks must make the same collective calls in the same order. If a collective
/// fails on one rank, it fails on all that wait for it, its output is unspecified,
/// and the reducer refuses further work.
pub struct CpuReducer<T: Element> {
    queue: Queue,
    shape: Shape,
    element: PhantomData<fn(T)>,
}

impl<T: Element> CpuReducer<T> {
    /// Checks that all ranks have the same setup, and prepares for it. Collective.
    ///
    /// # Errors
    /// If the ranks disagree, if the setup is refused on any of them, or if the engine fails.
    pub fn new(setup: &Setup, group: Group, cpu: &Cpu) -> Result<Self> {
        let processor = Processor::Cpu(cpu.clone());
        let (core, shape) = Core::new::<T>(setup, group_pace(), processor, Box::new(group))?;
        Ok(Self {
            queue: Queue::new(core),
            shape,
            element: PhantomData,
        })
    }

    /// The number of values in the bucket.
    pub fn bucket_len(&self) -> usize {
        self.shape.len
    }

    /// The values that this rank gets from a reduce-scatter and gives to an all-gather; see
    /// [`Recipe::stripe`](crate::schedule::Recipe::stripe).
    pub fn stripe(&self) -> Range<usize> {
        self.shape.stripe.clone()
    }

    /// Replaces `values` with their mean over ranks, to the same bits on each. Collective.
    ///
    /// # Errors
    /// If the length is wrong on any rank, a rank fails or times out, or the engine fails.
    pub fn all_reduce(&mut self, values: &mut [T]) -> Result<()> {
        all_reduce(&mut self.queue.idle(), values)
    }

    /// Writes the mean over ranks of this rank's [stripe](Self::stripe) of `values`. It is coded
    /// once, so it has less error than an all-reduce, for half the bytes. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn reduce_scatter(&mut self, values: &[T], stripe: &mut [T]) -> Result<()> {
        from_one_to_other(
            &mut self.queue.idle(),
            Call::Packed(Collective::ReduceScatter),
            values,
            stripe,
        )
    }

    /// Fills `values` with every rank's stripe. They keep every bit, as weights must. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn all_gather(&mut self, stripe: &[T], values: &mut [T]) -> Result<()> {
        let call = Call::Exact(Collective::AllGather);
        from_one_to_other(&mut self.queue.idle(), call, stripe, values)
    }

    /// Like [`all_gather`](Self::all_gather), for gradients: the stripes are packed with the gather
    /// codec and without error feedback. All ranks get the same bits. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn all_gather_packed(&mut self, stripe: &[T], values: &mut [T]) -> Result<()> {
        let call = Call::Packed(Collective::AllGather);
        from_one_to_other(&mut self.queue.idle(), call, stripe, values)
    }

    /// Replaces `values` with those of rank `root`, which keep every bit. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce), and if there is no such rank.
    pub fn broadcast(&mut self, root: usize, values: &mut [T]) -> Result<()> {
        let call = Call::Exact(Collective::Broadcast { root });
        in_place(&mut self.queue.idle(), call, values)
    }

    /// Gathers bytes whose number may differ from rank to rank and from call to call. Returns all
    /// ranks' bytes back to back, and where each rank's lie. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce). If the bytes of all ranks exceed any rank's
    /// `limit`, all get [`Error::Limit`] before anything is allocated, and the reducer stays usable.
    pub fn all_gather_bytes(
        &mut self,
        own: &[u8],
        limit: usize,
    ) -> Result<(Vec<u8>, Vec<Range<usize>>)> {
        let (mut core, mut all) = (self.queue.idle(), Vec::new());
        let places = core.poll_lengths(own.len(), limit)?;
        let len = places.last().map_or(0, |last| last.end);
        let refusal = |cause| Error::engine("allocate the gathered bytes", cause);
        core.together(|_| all.try_reserve_exact(len).map_err(refusal))?;
        all.resize(len, 0);
        // SAFETY: both are host memory, and are borrowed until the call has ended.
        unsafe { core.gather_bytes(&places, RawBytes::of(own), RawBytes::of_mut(&mut all)) }?;
        Ok((all, places))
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
            from_one_to_other(core, Call::Packed(Collective::ReduceScatter), from, to)?;
            Ok((values, stripe))
        })
    }

    /// The seed, and the number of the next step.
    pub fn round(&self) -> Round {
        self.queue.idle().round()
    }

    /// The bytes that this rank has sent to the others.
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
    /// If the residuals were laid out otherwise, as on other hosts or by an older version, they are
    /// summed and shared out anew. The run then loses nothing, but its bits differ.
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
            .field("shape", &self.shape)
            .finish_non_exhaustive()
    }
}

fn all_reduce<T>(core: &mut Core, values: &mut [T]) -> Result<()> {
    in_place(core, Call::Packed(Collective::AllReduce), values)
}

fn in_place<T>(core: &mut Core, call: Call, values: &mut [T]) -> Result<()> {
    let values = RawBytes::of_mut(values);
    // SAFETY: the slice is host memory, and is borrowed until the call has ended.
    unsafe { core.call(call, values, values) }
}

fn from_one_to_other<T>(core: &mut Core, call: Call, from: &[T], to: &mut [T]) -> Result<()> {
    // SAFETY: both slices are host memory, and are borrowed until the call has ended.
    unsafe { core.call(call, RawBytes::of(from), RawBytes::of_mut(to)) }
}
