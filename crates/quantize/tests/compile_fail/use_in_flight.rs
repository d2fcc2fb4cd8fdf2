use quantize::gpu_device::{CudaSlice, DeviceBuffer, PinnedBuffer};
use quantize::pipeline::{InPlace, Pipeline};
use quantize::{Cpu, Decode, Encode, Gpu};

type Values = DeviceBuffer<f32>;
type Message = PinnedBuffer<u8>;

fn read_the_output(gpu: &Pipeline<Gpu>, how: Encode, values: Values, packed: Message) {
    let _pending = gpu.encode(how, values, (), packed);
    let _ = packed.as_slice();
}

fn write_the_input(gpu: &Pipeline<Gpu>, how: Decode, values: Values, mut packed: Message) {
    let _pending = gpu.decode(how, packed, values);
    let _ = packed.as_mut_slice();
}

fn free_after_a_leak(gpu: &Pipeline<Gpu>, how: Decode, values: Values, packed: CudaSlice<u8>) {
    std::mem::forget(gpu.decode(how, packed, values));
    drop(values);
}

fn read_the_residual(cpu: &Pipeline<Cpu>, how: Encode, residual: Vec<f32>) {
    let _pending = cpu.encode(how, vec![1.0_f32], InPlace(residual), vec![0; 4]);
    let _ = residual[0];
}

fn main() {}
