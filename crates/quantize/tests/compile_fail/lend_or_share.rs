use std::sync::Arc;

use quantize::gpu_device::{DeviceBuffer, PinnedBuffer};
use quantize::pipeline::Pipeline;
use quantize::{Decode, Gpu};

type Values = DeviceBuffer<f32>;
type Message = PinnedBuffer<u8>;

// Leaking the handle would end the borrow while the GPU still writes.
fn lend_the_output(gpu: &Pipeline<Gpu>, how: Decode, packed: Message, values: &mut Values) {
    let _ = gpu.decode::<f32, _, _>(how, packed, values);
}

// Another owner could read it meanwhile.
fn share_the_output(gpu: &Pipeline<Gpu>, how: Decode, packed: Message, values: Arc<Values>) {
    let _ = gpu.decode::<f32, _, _>(how, packed, values);
}

fn main() {}
