//! The steps on a CPU.

use quantize::{Cpu, Element, HostResidual, Residual, Wide};

use super::{Calls, Span};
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
        self.calls.factor = factor;
        self
    }

    /// Step 1: packs the bucket into `sent`, which holds [`Plan::scatter_bytes`] for each rank.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn encode<T: Element>(
        &self,
        values: &[T],
        mut residual: Option<&mut [T::Wide]>,
        sent: &mut [u8],
    ) -> Result<()> {
        let kept = residual.as_deref().map(<[_]>::len);
        for (how, span) in self.calls.encode(values.len(), kept, sent.len())? {
            let residual = part_of(&mut residual, &span);
            self.cpu.encode(how, &values[span.values], residual, sent)?;
        }
        Ok(())
    }

    /// Step 2: averages what the all-to-all delivered, and packs that into `mean`, which holds
    /// [`Plan::gather_bytes`]. `F` is the values' wide type.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn recode<F: Wide>(
        &self,
        received: &[u8],
        mut residual: Option<&mut [F]>,
        mean: &mut [u8],
    ) -> Result<()> {
        let kept = residual.as_deref().map(<[_]>::len);
        for (from, to, span) in self.calls.recode(received.len(), kept, mean.len())? {
            let residual = part_of(&mut residual, &span);
            self.cpu.recode(from, received, to, residual, mean)?;
        }
        Ok(())
    }

    /// Step 3: unpacks what the all-gather delivered into the bucket.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn decode<T: Element>(&self, gathered: &[u8], values: &mut [T]) -> Result<()> {
        for (how, span) in self.calls.decode(gathered.len(), values.len())? {
            self.cpu.decode(how, gathered, &mut values[span.values])?;
        }
        Ok(())
    }

    /// Ends a reduce-scatter, in place of steps 2 and 3: averages what the all-to-all delivered
    /// into `stripe`, which is as long as [`Plan::stripe`].
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the plan.
    pub fn reduce<T: Element>(&self, received: &[u8], stripe: &mut [T]) -> Result<()> {
        for (how, span) in self.calls.reduce(received.len(), stripe.len())? {
            self.cpu.decode(how, received, &mut stripe[span.values])?;
        }
        Ok(())
    }
}

fn part_of<'a, F>(residual: &'a mut Option<&mut [F]>, span: &Span) -> HostResidual<'a, F> {
    match (residual, span.residual.clone()) {
        (Some(residual), Some(range)) => Residual::InPlace(&mut residual[range]),
        _ => Residual::None,
    }
}
