//! The all-reduce of host memory.

use std::fmt;

use quantize::{Cpu, Element};

use super::background::Queue;
use super::pipeline::Pipeline;
use super::{Coder, Decoder, Encoder, HOST_MESSAGE_BYTES, Pending, Setup};
use crate::engine::HostLink;
use crate::{Group, Plan, Result, Round};

/// One rank's compressed all-reduce of one bucket in host memory.
///
/// All ranks must make the same collective calls in the same order. If an all-reduce or a
/// reduce-scatter fails on one rank, it fails on all that wait for it, its output is unspecified,
/// and the reducer refuses further work.
pub struct CpuReducer<T: Element> {
    queue: Queue<OnCpu<T>>,
    plan: Plan,
}

impl<T: Element> CpuReducer<T> {
    /// Makes the plan, and checks that all ranks have made the same. Collective.
    ///
    /// # Errors
    /// If the ranks disagree, if the setup is refused on any of them, or if the engine fails.
    pub fn new(setup: &Setup, group: Group, cpu: &Cpu) -> Result<Self> {
        let (cpu, residuals) = (cpu.clone(), Default::default());
        let (coder, link) = (OnCpu { cpu, residuals }, Box::new(HostLink::new(group)));
        let pipeline = Pipeline::new::<T>(setup, HOST_MESSAGE_BYTES, coder, link)?;
        Ok(Self {
            plan: pipeline.plan.clone(),
            queue: Queue::new(pipeline),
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
        self.queue.idle().all_reduce(values.len(), values)
    }

    /// Writes the mean over ranks of this rank's [stripe](Plan::stripe) of `values`. It is coded
    /// once, so it has less error than an all-reduce, for half the bytes. Collective.
    ///
    /// # Errors
    /// Those of [`all_reduce`](Self::all_reduce).
    pub fn reduce_scatter(&mut self, values: &[T], stripe: &mut [T]) -> Result<()> {
        self.queue
            .idle()
            .reduce_scatter((values.len(), values), (stripe.len(), stripe))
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
        self.queue.start(move |pipeline| {
            let slice = values.as_mut();
            pipeline.all_reduce(slice.len(), slice).map(|()| values)
        })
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
        self.queue.start(move |pipeline| {
            let (from, to) = (values.as_ref(), stripe.as_mut());
            pipeline.reduce_scatter((from.len(), from), (to.len(), to))?;
            Ok((values, stripe))
        })
    }

    /// The seed, and the number of the next step.
    pub fn round(&self) -> Round {
        self.queue.idle().round
    }

    /// Packed bytes that this rank has sent to the others, padding included.
    pub fn bytes_sent(&self) -> u64 {
        self.queue.idle().bytes_sent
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
        self.queue.idle().rescale(factor)
    }
}

impl<T: Element> fmt::Debug for CpuReducer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuReducer")
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}

struct OnCpu<T: Element> {
    cpu: Cpu,
    residuals: [Vec<T::Wide>; 2],
}

impl<T: Element> Coder for OnCpu<T> {
    type Wide = T::Wide;
    type Packed = Vec<u8>;

    fn upload(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bytes)
    }

    fn download(&self, packed: Vec<u8>) -> Result<Vec<u8>> {
        Ok(packed)
    }

    fn residuals(&self) -> Result<[Vec<T::Wide>; 2]> {
        Ok(self.residuals.clone())
    }

    fn set_residuals(&mut self, residuals: [Vec<T::Wide>; 2]) -> Result<()> {
        self.residuals = residuals;
        Ok(())
    }

    fn recode(
        &mut self,
        plan: &Plan,
        round: Round,
        from: &Vec<u8>,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        let (from, to) = (&from[..plan.scattered()], &mut to[..plan.gather_bytes()]);
        plan.on_cpu(&self.cpu, round)
            .recode(from, Some(&mut self.residuals[1]), to)
    }
}

impl<T: Element> Encoder<[T]> for OnCpu<T> {
    fn encode(&mut self, plan: &Plan, round: Round, from: &[T], to: &mut Vec<u8>) -> Result<()> {
        let (residual, to) = (&mut self.residuals[0], &mut to[..plan.scattered()]);
        plan.on_cpu(&self.cpu, round)
            .encode(from, Some(residual), to)
    }
}

impl<T: Element> Decoder<[T]> for OnCpu<T> {
    fn decode(&self, plan: &Plan, round: Round, from: &Vec<u8>, to: &mut [T]) -> Result<()> {
        plan.on_cpu(&self.cpu, round)
            .decode(&from[..plan.gathered()], to)
    }

    fn reduce(&self, plan: &Plan, round: Round, from: &Vec<u8>, to: &mut [T]) -> Result<()> {
        plan.on_cpu(&self.cpu, round)
            .reduce(&from[..plan.scattered()], to)
    }
}
