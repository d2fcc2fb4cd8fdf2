//! Tests that need a GPU, and fail if they find none.

#[path = "../common/mod.rs"]
mod common;
mod large;
mod lossless;
mod pipeline;
mod pipeline_order;
mod pipeline_rig;
mod pipeline_stress;

use std::sync::OnceLock;

use common::path::{Engine, Path};
use quantize::Gpu;
use quantize::gpu_device::Device;

/// The codecs, linked once for all tests, and this thread's stream.
fn gpu() -> Engine {
    static SHARED: OnceLock<(Device, Gpu)> = OnceLock::new();
    let (device, gpu) = SHARED.get_or_init(|| {
        let device = Device::open(0).unwrap();
        let gpu = Gpu::new(device.context()).unwrap();
        (device, gpu)
    });
    Engine::Gpu(gpu.clone(), device.stream().unwrap())
}

/// Also the instructions of compute capability 7, which decode without tensor cores.
fn paths() -> [Path; 2] {
    static OLDEST: OnceLock<Gpu> = OnceLock::new();
    let Engine::Gpu(newest, stream) = gpu() else {
        unreachable!()
    };
    let oldest = OLDEST.get_or_init(|| Gpu::without_tensor_cores(newest.context()).unwrap());
    [newest, oldest.clone()].map(|gpu| Engine::Gpu(gpu, stream.clone()).into())
}

common::conformance!(
    #[ignore = "needs a GPU"]
    paths
);
