//! What the pipeline's GPU tests share.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use bytemuck::Pod;
use quantize::gpu_device::cudarc::driver::{DeviceRepr, result, sys};
use quantize::gpu_device::{CudaSlice, CudaStream, Device, DeviceBuffer, PinnedBuffer};
use quantize::pipeline::{Output, Pipeline, PipelineOptions};
use quantize::{Cpu, Decode, DeviceResidual, Element, Encode, Gpu, Layout};

#[path = "../../../gpu-device/tests/gpu/gate.rs"]
pub(crate) mod gate;
#[allow(dead_code, reason = "these tests do not fork")]
#[path = "../../../gpu-device/tests/support/process.rs"]
mod process;

/// Runs a test in its own process, where no other test allocates or waits for the whole GPU.
pub(crate) fn alone(test: impl FnOnce(Rig)) {
    process::isolated(|_| {}, || test(Rig::new()));
}

pub(crate) fn wave(len: usize, phase: f32) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.7 + phase).sin()).collect()
}

pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) gpu: Gpu,
    pub(crate) stream: Arc<CudaStream>,
    /// Freeing pinned memory waits for the GPU, which would hide races.
    spare_pinned: RefCell<Vec<Box<dyn Any>>>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        let device = Device::open(0).unwrap();
        Self::on(&device, &Gpu::new(device.context()).unwrap())
    }

    pub(crate) fn on(device: &Device, gpu: &Gpu) -> Self {
        Self {
            stream: device.stream().unwrap(),
            device: device.clone(),
            gpu: gpu.clone(),
            spare_pinned: RefCell::default(),
        }
    }

    pub(crate) fn pipeline(&self, options: PipelineOptions) -> Pipeline<Gpu> {
        options
            .gpu(&self.gpu, self.device.allocator(), &self.stream)
            .unwrap()
    }

    pub(crate) fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.stream.clone_htod(values).unwrap()
    }

    pub(crate) fn make<T: Value, K: Kind<T>>(&self, values: &[T]) -> K {
        K::load(self, &self.upload(values))
    }

    /// The bytes that the codec gives with no pipeline.
    pub(crate) fn encoded<T: Element>(
        &self,
        layout: &Layout,
        seed: u64,
        values: &[T],
        residual: Option<&mut Vec<T::Wide>>,
    ) -> Vec<u8> {
        let mut packed = self.upload(&vec![0; layout.packed_len()]);
        let mut on_gpu = residual.as_ref().map(|residual| self.upload(residual));
        let feedback = match &mut on_gpu {
            Some(on_gpu) => DeviceResidual::InPlace(on_gpu),
            None => DeviceResidual::None,
        };
        let (how, values) = (Encode::new(layout).seed(seed), self.upload(values));
        self.gpu
            .encode(&self.stream, how, &values, feedback, &mut packed)
            .unwrap();
        if let Some((residual, on_gpu)) = residual.zip(on_gpu) {
            *residual = on_gpu.unload(self);
        }
        packed.unload(self)
    }

    /// Bytes in use from this rig's allocator.
    pub(crate) fn in_use(&self) -> u64 {
        self.device.allocator().usage().unwrap().in_use_bytes()
    }

    /// Bytes in use from the pool of cudarc's slices, now and at most since the last call.
    pub(crate) fn default_pool_use(&self) -> [u64; 2] {
        use sys::CUmemPool_attribute::{
            CU_MEMPOOL_ATTR_USED_MEM_CURRENT as NOW, CU_MEMPOOL_ATTR_USED_MEM_HIGH as MOST,
        };
        self.device.synchronize().unwrap();
        // SAFETY: both attributes are 64-bit integers.
        unsafe {
            let pool = result::device::get_mem_pool(self.device.context().cu_device()).unwrap();
            let figures = [NOW, MOST].map(|attribute| {
                let mut bytes = 0_u64;
                sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast())
                    .result()
                    .unwrap();
                bytes
            });
            sys::cuMemPoolSetAttribute(pool, MOST, std::ptr::from_mut(&mut 0_u64).cast())
                .result()
                .unwrap();
            figures
        }
    }
}

/// What the CPU makes of `values` by a decode, which every device must match to the bit.
pub(crate) fn decoded<T: Element>(how: Decode<'_>, packed: &[u8], values: &[T]) -> Vec<T> {
    let mut values = values.to_vec();
    Cpu::new().decode(how, packed, &mut values).unwrap();
    values
}

pub(crate) trait Value: Pod + DeviceRepr + Send + Sync {}
impl<T: Pod + DeviceRepr + Send + Sync> Value for T {}

/// A kind of buffer.
pub(crate) trait Kind<T: Value>: Output<Gpu, T> {
    /// Makes one that the rig's stream will fill from `source`. This does not wait.
    fn load(rig: &Rig, source: &CudaSlice<T>) -> Self;
    fn unload(self, rig: &Rig) -> Vec<T>;
}

impl<T: Value> Kind<T> for CudaSlice<T> {
    fn load(rig: &Rig, source: &Self) -> Self {
        rig.stream.clone_dtod(source).unwrap()
    }

    fn unload(self, rig: &Rig) -> Vec<T> {
        let values = rig.stream.clone_dtoh(&self).unwrap();
        rig.stream.synchronize().unwrap();
        values
    }
}

impl<T: Value> Kind<T> for DeviceBuffer<T> {
    fn load(rig: &Rig, source: &CudaSlice<T>) -> Self {
        let mut buffer = rig
            .device
            .allocator()
            .zeroed(&rig.stream, source.len())
            .unwrap();
        rig.stream.memcpy_dtod(source, &mut buffer).unwrap();
        buffer
    }

    fn unload(self, _: &Rig) -> Vec<T> {
        self.to_vec().unwrap()
    }
}

impl<T: Value> Kind<T> for PinnedBuffer<T> {
    fn load(rig: &Rig, source: &CudaSlice<T>) -> Self {
        let mut spare = rig.spare_pinned.borrow_mut();
        let fits = |spare: &Self| spare.len() == source.len();
        let mut buffer = match spare
            .iter()
            .position(|any| any.downcast_ref().is_some_and(fits))
        {
            Some(index) => *spare.swap_remove(index).downcast().unwrap(),
            None => Self::zeroed(rig.device.context(), source.len()).unwrap(),
        };
        buffer.copy_from_device(&rig.stream, source).unwrap();
        buffer
    }

    fn unload(self, rig: &Rig) -> Vec<T> {
        let values = self.as_slice().unwrap().to_vec();
        rig.spare_pinned.borrow_mut().push(Box::new(self));
        values
    }
}
