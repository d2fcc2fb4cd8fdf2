//! Tests that need a GPU, and some of them NVRTC. `cargo xtask gpu-bundle` packs them.

mod launch;
mod link;
mod module;

use std::sync::Arc;

use gpu_device::{CudaStream, Device};
use ptx_jit::{LaunchConfig, Module};

const KERNELS: &str = include_str!("../data/nvcc12.ptx");

fn stream() -> Arc<CudaStream> {
    Device::open(0).unwrap().stream().unwrap()
}

/// A stream, and `kernels.cu` loaded on its context.
fn kernels() -> (Arc<CudaStream>, Module) {
    let stream = stream();
    let module = Module::from_ptx(stream.context(), KERNELS).unwrap();
    (stream, module)
}

fn one_block(threads: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (threads, 1, 1),
        shared_mem_bytes: 0,
    }
}
