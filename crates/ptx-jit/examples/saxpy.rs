//! Compiles a kernel, runs it on host slices, and shows a wrong launch being refused.

use ptx_jit::gpu_device::Device;
use ptx_jit::{Arg, Compiler, Program, args};

const SOURCE: &str = r#"
extern "C" __global__ void saxpy(float a, const float* x, float* y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"#;

fn main() -> anyhow::Result<()> {
    let device = Device::open(0)?;
    let stream = device.stream()?;
    let saxpy = Compiler::find()?
        .load(device.context(), &Program::new(SOURCE))?
        .kernel("saxpy")?;
    let (x, mut y) = ([1.0_f32, 2.0, 3.0], [10.0_f32; 3]);
    let config = saxpy.config_for(x.len())?;

    // SAFETY: both slices hold the three floats that the kernel touches.
    unsafe {
        saxpy.launch(
            &stream,
            config,
            args![2.0_f32, Arg::input(&x), Arg::in_out(&mut y), 3_u32],
        )
    }?;
    println!("{y:?}, with {} registers a thread", saxpy.registers());

    // SAFETY: as above. A plain `2.0` is an `f64`, so nothing runs.
    let wrong = unsafe {
        saxpy.launch(
            &stream,
            config,
            args![2.0, Arg::input(&x), Arg::in_out(&mut y), 3_u32],
        )
    };
    if let Err(error) = wrong {
        println!("{error}");
    }
    Ok(())
}
