//! Tests on a real GPU.

#[path = "../support/process.rs"]
mod process;

mod device;
mod faults;
mod gate;
mod handles;
mod memory;

fn open() -> gpu_device::Device {
    gpu_device::Device::open(0).unwrap()
}

/// Runs a test in a process of its own.
fn alone(body: impl FnOnce()) {
    process::isolated(|_| (), body);
}
