//! The steps on a GPU.

use std::sync::Arc;

use gpu_device::{CudaStream, DevicePtr, DevicePtrMut};
use quantize::{DeviceResidual, Element, Gpu, Residual, Wide};

use super::window::Window;
use super::{Calls, Span};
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
        self.calls.factor = factor;
        self
    }

    /// Step 1: packs the bucket for the all-to-all.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn encode<T: Element>(
        &self,
        values: &(impl DevicePtr<T> + ?Sized),
        mut residual: Option<&mut dyn DevicePtrMut<T::Wide>>,
        sent: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let kept = residual.as_ref().map(|residual| residual.len());
        for (how, span) in self.calls.encode(values.len(), kept, sent.len())? {
            let part = Window {
                buffer: values,
                range: span.values.clone(),
            };
            with_part_of(&mut residual, span, |residual| {
                self.gpu.encode(self.stream, how, &part, residual, sent)
            })?;
        }
        Ok(())
    }

    /// Step 2: averages what the all-to-all delivered, and packs that for the all-gather.
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn recode<F: Wide>(
        &self,
        received: &(impl DevicePtr<u8> + ?Sized),
        mut residual: Option<&mut dyn DevicePtrMut<F>>,
        mean: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let kept = residual.as_ref().map(|residual| residual.len());
        for (from, to, span) in self.calls.recode(received.len(), kept, mean.len())? {
            with_part_of(&mut residual, span, |residual| {
                self.gpu
                    .recode(self.stream, from, received, to, residual, mean)
            })?;
        }
        Ok(())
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
        let calls = self.calls.decode(gathered.len(), values.len())?;
        self.unpack(calls, gathered, values)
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
        let calls = self.calls.reduce(received.len(), stripe.len())?;
        self.unpack(calls, received, stripe)
    }

    fn unpack<'a, T: Element>(
        &self,
        calls: impl Iterator<Item = (quantize::Decode<'a>, Span)>,
        packed: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        for (how, span) in calls {
            let mut part = Window {
                buffer: &mut *values,
                range: span.values,
            };
            self.gpu.decode(self.stream, how, packed, &mut part)?;
        }
        Ok(())
    }
}

fn with_part_of<F, R>(
    residual: &mut Option<&mut dyn DevicePtrMut<F>>,
    span: Span,
    call: impl FnOnce(DeviceResidual<'_, F>) -> R,
) -> R {
    match (residual.as_deref_mut(), span.residual) {
        (Some(buffer), Some(range)) => call(Residual::InPlace(&mut Window { buffer, range })),
        _ => call(Residual::None),
    }
}
