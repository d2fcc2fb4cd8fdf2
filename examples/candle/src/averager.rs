//! Averages candle's gradients over ranks. This file is all that joins candle to `grad-reduce`.

use std::cell::RefCell;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, Device, Error, InplaceOp1, Layout, Result, Tensor, Var, bail};
use grad_reduce::quantize::Cpu;
use grad_reduce::schedule::Traffic;
use grad_reduce::{CpuReducer, Group, Policy, Setup};

/// One rank's all-reduce of the gradients of f32 parameters.
pub struct Averager {
    parameters: Vec<Var>,
    /// candle lends an operation by `&self`.
    reducer: RefCell<Reducer>,
}

enum Reducer {
    Cpu(CpuReducer<f32>),
    #[cfg(feature = "cuda")]
    Gpu(grad_reduce::GpuReducer<f32>),
}

impl Averager {
    /// Every rank of the group calls this, with parameters that are all on `device`.
    pub fn new(
        parameters: &[Var],
        device: &Device,
        group: Group,
        policy: Policy,
    ) -> anyhow::Result<Self> {
        let shapes = parameters.iter().map(|parameter| parameter.dims());
        let setup = Setup::new(shapes.map(grad_reduce::Tensor::new)).policy(policy);
        let reducer = match device {
            Device::Cpu => Reducer::Cpu(CpuReducer::new(&setup, group, &Cpu::new())?),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                let gpu = grad_reduce::quantize::Gpu::new(device.cuda_stream().context())?;
                Reducer::Gpu(grad_reduce::GpuReducer::new(&setup, group, &gpu)?)
            }
            other => anyhow::bail!("there is no reducer for {other:?}"),
        };
        Ok(Self {
            parameters: parameters.to_vec(),
            reducer: RefCell::new(reducer),
        })
    }

    /// Replaces each parameter's gradient with its mean over ranks. The gradients are joined into
    /// one tensor on their own device, which is reduced in place, and the results are views of it.
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        let flat = self.parameters.iter().map(|parameter| {
            match gradients.get(parameter) {
                Some(gradient) => gradient.flatten_all(),
                // Another rank's batch may have used this parameter.
                None => parameter.zeros_like()?.flatten_all(),
            }
        });
        let bucket = Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?;
        bucket.inplace_op1(self)?;
        let mut start = 0;
        for parameter in &self.parameters {
            let mean = bucket.narrow(0, start, parameter.elem_count())?;
            gradients.insert(parameter, mean.reshape(parameter.shape())?);
            start += parameter.elem_count();
        }
        Ok(())
    }

    /// The bytes that this rank has sent.
    pub fn traffic(&self) -> Traffic {
        match &*self.reducer.borrow() {
            Reducer::Cpu(reducer) => reducer.traffic(),
            #[cfg(feature = "cuda")]
            Reducer::Gpu(reducer) => reducer.traffic(),
        }
    }
}

/// The bucket fills its storage. If it did not, the reducer would refuse the storage's length.
impl InplaceOp1 for Averager {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        match (&mut *self.reducer.borrow_mut(), storage) {
            (Reducer::Cpu(reducer), CpuStorage::F32(values)) => {
                reducer.all_reduce(values).map_err(Error::wrap)
            }
            _ => bail!("the gradients must be f32, on the device that was named"),
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        let Reducer::Gpu(reducer) = &mut *self.reducer.borrow_mut() else {
            bail!("the gradients are on a GPU, but the CPU was named");
        };
        // The reducer follows the backward pass on candle's stream, and the optimizer follows it.
        let stream = storage.device.cuda_stream();
        let values = storage.as_cuda_slice_mut::<f32>()?;
        reducer.all_reduce(&stream, values).map_err(Error::wrap)
    }
}
