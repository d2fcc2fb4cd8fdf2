//! The host code of the GPU's codecs and pipeline, against a driver that records it.

#[allow(dead_code, reason = "these tests do not use the fake driver")]
#[path = "../../../../gpu-device/tests/support/build.rs"]
mod build;
#[allow(dead_code, reason = "these tests do not fork")]
#[path = "../../../../gpu-device/tests/support/process.rs"]
mod process;
#[path = "../../../../gpu-device/tests/recorder/mod.rs"]
mod recorder;

mod calls;
mod kernels;
mod pipeline;

use std::sync::Arc;

use bytemuck::Pod;
use quantize::Gpu;
use quantize::gpu_device::cudarc::driver::DeviceRepr;
use quantize::gpu_device::{CudaSlice, CudaStream, Device, DevicePtr};

struct Rig {
    device: Device,
    gpu: Gpu,
    stream: Arc<CudaStream>,
}

fn recorded(test: fn(&Rig)) {
    recorder::run(kernels::run, || {
        let device = Device::open(0).unwrap();
        let (gpu, stream) = (
            Gpu::new(device.context()).unwrap(),
            device.stream().unwrap(),
        );
        test(&Rig {
            device,
            gpu,
            stream,
        });
    });
}

/// Values whose bytes are all `byte`.
fn filled<T: Pod>(len: usize, byte: u8) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    bytemuck::cast_slice_mut(&mut values).fill(byte);
    values
}

fn handle(stream: &CudaStream) -> usize {
    stream.cu_stream().addr()
}

impl Rig {
    fn new_stream(&self) -> Arc<CudaStream> {
        self.device.context().new_stream().unwrap()
    }

    fn buffer<T: Pod + DeviceRepr>(&self, len: usize, byte: u8) -> CudaSlice<T> {
        self.stream.clone_htod(&filled::<T>(len, byte)).unwrap()
    }

    fn bytes<T: Pod + DeviceRepr>(&self, buffer: &impl DevicePtr<T>) -> Vec<u8> {
        bytemuck::cast_slice(&self.stream.clone_dtoh(buffer).unwrap()).to_vec()
    }
}
