//! Makes a gradient on the best GPU, and averages it over two ranks in 4 bits. It needs NVRTC.

use gradwire::grad_reduce::{CpuReducer, Group, Policy, Setup, Tensor};
use gradwire::ptx_jit::{Arg, Compiler, Program, args};
use gradwire::{DeviceChoice, cudnn_tensor, quantize::Codec, quantize::Cpu};

const WAVE: &str = r#"extern "C" __global__ void wave(float* x, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = sinf(i);
}"#;

fn main() -> anyhow::Result<()> {
    let chosen = DeviceChoice::Wait.open()?; // gpu-select locks it, and gpu-device checks it
    println!("{chosen}: {}", chosen.reason());
    let device = chosen.gpu().expect("only `auto` and `cpu` give the CPU");
    let stream = device.stream()?;

    let len = cudnn_tensor::Layout::nchw([64, 32, 3, 3])?.span();
    let mut gradient = device.allocator().zeroed::<f32>(&stream, len)?;
    let module = Compiler::find()?.load(device.context(), &Program::new(WAVE))?;
    let wave = module.kernel("wave")?;
    let arguments = args![Arg::device_mut(&mut gradient), len as u32];
    // SAFETY: the kernel writes the `len` floats that it is given.
    unsafe { wave.launch(&stream, wave.config_for(len)?, arguments) }?;

    let setup = Setup::new([Tensor::new(&[len])]).policy(Policy::new(Codec::Rot4));
    let (mut ours, mut theirs) = (gradient.to_vec()?, vec![0.0_f32; len]);
    let mean = |group, values| CpuReducer::new(&setup, group, &Cpu::new())?.all_reduce(values);
    let [first, second] = Group::threads(2).try_into().expect("two ranks");
    std::thread::scope(|scope| {
        scope.spawn(|| mean(second, &mut theirs)); // if it fails, so does ours
        mean(first, &mut ours)
    })?;
    println!("half of sin 1 is about {}", ours[1]);
    Ok(())
}
