//! The steps on a CPU.

use quantize::{Cpu, Element, Wide};

use super::calls::{Calls, Lent};
use crate::coding::{Processor, RawBytes};
use crate::{Plan, Result, Round};

/// The arithmetic of one round on a CPU. See [`Plan`] for an example, and for the residuals, which
/// a plan without feedback ignores.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CpuSteps<'a> {
    calls: Calls<'a>,
    cpu: &'a Cpu,
}

impl Plan {
    /// The steps of one round on a CPU.
    pub fn on_cpu<'a>(&'a self, cpu: &'a Cpu, round: Round) -> CpuSteps<'a> {
        let calls = Calls::new(self, round);
        CpuSteps { calls, cpu }
    }
}

impl CpuSteps<'_> {
    /// Multiplies the sum over ranks by this, and not by one over their number.
    pub fn factor(mut self, factor: f64) -> Self {
        self.calls.scalars.factor = factor;
        self
    }

    /// Step 1: packs the bucket into `sent`, which holds [`Plan::scatter_bytes`] for each rank.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn encode<T: Element>(
        &self,
        values: &[T],
        residual: Option<&mut [T::Wide]>,
        sent: &mut [u8],
    ) -> Result<()> {
        self.calls.encode::<T>(self.lend(values, residual, sent))
    }

    /// Step 2: averages what the all-to-all delivered, and packs that into `mean`, which holds
    /// [`Plan::gather_bytes`]. `F` is the values' wide type.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn recode<F: Wide>(
        &self,
        received: &[u8],
        residual: Option<&mut [F]>,
        mean: &mut [u8],
    ) -> Result<()> {
        self.calls.recode::<F>(self.lend(received, residual, mean))
    }

    /// Step 3: unpacks what the all-gather delivered into the bucket.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn decode<T: Element>(&self, gathered: &[u8], values: &mut [T]) -> Result<()> {
        self.calls
            .decode::<T>(self.lend::<_, T, _>(gathered, None, values))
    }

    /// Ends a reduce-scatter, in place of steps 2 and 3: averages what the all-to-all delivered
    /// into `stripe`, which is as long as [`Plan::stripe`].
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn reduce<T: Element>(&self, received: &[u8], stripe: &mut [T]) -> Result<()> {
        self.calls
            .reduce::<T>(self.lend::<_, T, _>(received, None, stripe))
    }

    fn lend<A, F, B>(&self, from: &[A], residual: Option<&mut [F]>, to: &mut [B]) -> Lent {
        let residual = residual.map(RawBytes::of_mut).unwrap_or_default();
        let parts = [RawBytes::of(from), residual, RawBytes::of_mut(to)];
        // SAFETY: each step passes its own arguments, which are borrowed until it has returned.
        unsafe { Lent::new(Processor::Cpu(self.cpu.clone()), parts) }
    }
}
