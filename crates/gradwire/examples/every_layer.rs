//! Takes the best GPU, makes a gradient with a kernel of its own, and compresses it. Needs NVRTC.

use gradwire::ptx_jit::{Arg, Compiler, Program, args};
use gradwire::quantize::{Codec, Cpu, Decode, DeviceResidual, Encode, Gpu, Layout};
use gradwire::{DeviceChoice, cudnn_tensor};

const WAVE: &str = r#"extern "C" __global__ void wave(float* x, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = sinf(i);
}"#;

fn main() -> anyhow::Result<()> {
    let chosen = DeviceChoice::Wait.open()?; // gpu-select locks it, and gpu-device checks it
    println!("{chosen}: {}", chosen.reason());
    let device = chosen.gpu().expect("only `auto` and `cpu` give the CPU");
    let (stream, memory) = (device.stream()?, device.allocator());

    let len = cudnn_tensor::Layout::nchw([64, 32, 3, 3])?.span();
    let mut gradient = memory.zeroed::<f32>(&stream, len)?;
    let module = Compiler::find()?.load(&Program::new(WAVE), device.context())?;
    let wave = module.kernel("wave")?;
    let arguments = args![Arg::device_mut(&mut gradient), len as u32];
    // SAFETY: the kernel writes the `len` floats that it is given.
    unsafe { wave.launch(&stream, wave.config_for(len)?, arguments) }?;

    let layout = Layout::new::<f32>(Codec::Rot4, &[len])?;
    let mut packed = memory.zeroed(&stream, layout.packed_len())?;
    let (gpu, how) = (Gpu::new(device.context())?, Encode::new(&layout));
    gpu.encode(&stream, how, &gradient, DeviceResidual::None, &mut packed)?;

    let mut received = vec![0.0_f32; len];
    Cpu::new().decode(Decode::new(&layout), &packed.to_vec()?, &mut received)?;
    println!(
        "sin 1 is about {}, from {} bytes",
        received[1],
        packed.len()
    );
    Ok(())
}
