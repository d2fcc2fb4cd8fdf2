//! A reducer's device memory, and its coding on a stream of its own.

use std::sync::Arc;

use gpu_device::cudarc::driver::DeviceRepr;
use gpu_device::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, During};
use quantize::{Element, Gpu};

use crate::reducer::{Coder, Decoder, Encoder};
use crate::{GpuSteps, Plan, Result, Round};

pub(super) struct OnGpu<T: Element> {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    /// `None` where it would be empty.
    residuals: [Option<CudaSlice<T::Wide>>; 2],
}

impl<T: Element> OnGpu<T> {
    pub(super) fn new(gpu: &Gpu, stream: &Arc<CudaStream>) -> Self {
        Self {
            gpu: gpu.clone(),
            stream: stream.clone(),
            residuals: [None, None],
        }
    }

    fn steps<'a>(&'a self, plan: &'a Plan, round: Round) -> GpuSteps<'a> {
        plan.on_gpu(&self.gpu, &self.stream, round)
    }

    fn copy_to_device<X: DeviceRepr>(&self, values: &[X]) -> Result<CudaSlice<X>> {
        let copy = self.stream.clone_htod(values);
        let copy = copy.and_then(|copy| self.stream.synchronize().map(|()| copy));
        Ok(copy.during("fill a reducer's memory", self.gpu.context())?)
    }

    fn copy_to_host<X: DeviceRepr>(&self, values: &CudaSlice<X>) -> Result<Vec<X>> {
        let copy = self.stream.clone_dtoh(values);
        let copy = copy.and_then(|copy| self.stream.synchronize().map(|()| copy));
        Ok(copy.during("read a reducer's memory", self.gpu.context())?)
    }
}

fn erased<F>(residual: &mut Option<CudaSlice<F>>) -> Option<&mut dyn DevicePtrMut<F>> {
    residual.as_mut().map(|residual| residual as _)
}

impl<T: Element> Coder for OnGpu<T> {
    type Wide = T::Wide;
    type Packed = CudaSlice<u8>;

    fn upload(&self, bytes: Vec<u8>) -> Result<Self::Packed> {
        self.copy_to_device(&bytes)
    }

    fn download(&self, packed: Self::Packed) -> Result<Vec<u8>> {
        self.copy_to_host(&packed)
    }

    fn residuals(&self) -> Result<[Vec<T::Wide>; 2]> {
        let read = |kept: &Option<_>| {
            kept.as_ref()
                .map_or(Ok(Vec::new()), |r| self.copy_to_host(r))
        };
        Ok([read(&self.residuals[0])?, read(&self.residuals[1])?])
    }

    fn set_residuals(&mut self, residuals: [Vec<T::Wide>; 2]) -> Result<()> {
        let write = |new: &[_]| {
            (!new.is_empty())
                .then(|| self.copy_to_device(new))
                .transpose()
        };
        self.residuals = [write(&residuals[0])?, write(&residuals[1])?];
        Ok(())
    }

    fn recode(
        &mut self,
        plan: &Plan,
        round: Round,
        from: &Self::Packed,
        to: &mut Self::Packed,
    ) -> Result<()> {
        let (from, mut to) = (
            from.slice(..plan.scattered()),
            to.slice_mut(..plan.gather_bytes()),
        );
        let steps = plan.on_gpu(&self.gpu, &self.stream, round);
        steps.recode(&from, erased(&mut self.residuals[1]), &mut to)
    }
}

impl<T: Element, V: DevicePtr<T> + ?Sized> Encoder<V> for OnGpu<T> {
    fn encode(&mut self, plan: &Plan, round: Round, from: &V, to: &mut Self::Packed) -> Result<()> {
        let steps = plan.on_gpu(&self.gpu, &self.stream, round);
        let mut to = to.slice_mut(..plan.scattered());
        steps.encode(from, erased(&mut self.residuals[0]), &mut to)
    }
}

impl<T: Element, V: DevicePtrMut<T> + ?Sized> Decoder<V> for OnGpu<T> {
    fn decode(&self, plan: &Plan, round: Round, from: &Self::Packed, to: &mut V) -> Result<()> {
        self.steps(plan, round)
            .decode(&from.slice(..plan.gathered()), to)
    }

    fn reduce(&self, plan: &Plan, round: Round, from: &Self::Packed, to: &mut V) -> Result<()> {
        self.steps(plan, round)
            .reduce(&from.slice(..plan.scattered()), to)
    }
}
