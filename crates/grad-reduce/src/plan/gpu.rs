//! The steps on a GPU.

use std::sync::Arc;

use gpu_device::{CudaStream, DevicePtr, DevicePtrMut};
use quantize::{Element, Gpu, Wide};

use super::calls::{Calls, Lent};
use crate::coding::Processor;
use crate::{Plan, Result, Round};

/// The arithmetic of one round on a GPU, over cudarc's slices or another library's memory
/// ([`ForeignSlice`](gpu_device::ForeignSlice)).
///
/// Each step is that of the same name on [`CpuSteps`](crate::CpuSteps), and returns once it is
/// queued on the stream. With rotated and exact tensors, a step of an unsplit plan is one launch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GpuSteps<'a> {
    calls: Calls<'a>,
    gpu: &'a Gpu,
    stream: &'a Arc<CudaStream>,
}

impl Plan {
    /// The steps of one round on a stream of a GPU.
    pub fn on_gpu<'a>(
        &'a self,
        gpu: &'a Gpu,
        stream: &'a Arc<CudaStream>,
        round: Round,
    ) -> GpuSteps<'a> {
        let calls = Calls::new(self, round);
        GpuSteps { calls, gpu, stream }
    }
}

impl GpuSteps<'_> {
    /// Multiplies the sum over ranks by this, and not by one over their number.
    pub fn factor(mut self, factor: f64) -> Self {
        self.calls.scalars.factor = factor;
        self
    }

    /// Step 1: packs the bucket for the all-to-all.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn encode<T: Element>(
        &self,
        values: &(impl DevicePtr<T> + ?Sized),
        residual: Option<&mut dyn DevicePtrMut<T::Wide>>,
        sent: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        self.run(values, residual, sent, |lent| self.calls.encode::<T>(lent))
    }

    /// Step 2: averages what the all-to-all delivered, and packs that for the all-gather.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn recode<F: Wide>(
        &self,
        received: &(impl DevicePtr<u8> + ?Sized),
        residual: Option<&mut dyn DevicePtrMut<F>>,
        mean: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        self.run(received, residual, mean, |lent| {
            self.calls.recode::<F>(lent)
        })
    }

    /// Step 3: unpacks what the all-gather delivered into the bucket.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn decode<T: Element>(
        &self,
        gathered: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.run::<_, T, _>(gathered, None, values, |lent| self.calls.decode::<T>(lent))
    }

    /// Ends a reduce-scatter: averages what the all-to-all delivered into this rank's stripe.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn reduce<T: Element>(
        &self,
        received: &(impl DevicePtr<u8> + ?Sized),
        stripe: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        self.run::<_, T, _>(received, None, stripe, |lent| self.calls.reduce::<T>(lent))
    }

    fn run<A, F, B>(
        &self,
        from: &(impl DevicePtr<A> + ?Sized),
        residual: Option<&mut dyn DevicePtrMut<F>>,
        to: &mut (impl DevicePtrMut<B> + ?Sized),
        step: impl FnOnce(Lent) -> Result<()>,
    ) -> Result<()> {
        let on = (self.gpu, &**self.stream);
        let (from, _read) = Processor::lend(on, from)?;
        let residual = residual.map(|residual| Processor::lend_mut(on, residual));
        let (residual, _kept) = residual.transpose()?.unzip();
        let (to, _written) = Processor::lend_mut(on, to)?;
        let processor = Processor::Gpu(self.gpu.clone(), self.stream.clone());
        // SAFETY: the buffers are borrowed, and the guards order their other uses with the stream.
        step(unsafe { Lent::new(processor, [from, residual.unwrap_or_default(), to]) })
    }
}
