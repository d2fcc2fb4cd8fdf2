//! Compresses a gradient that a plain cudarc program holds, on that program's own stream.

use quantize::gpu_device::cudarc::driver::CudaContext;
use quantize::{Codec, Cpu, Decode, Encode, Gpu, Layout, Residual, gpu_device};

fn main() -> anyhow::Result<()> {
    // cudarc panics where there is no driver, so ask first.
    gpu_device::driver_version()?;
    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    let values: Vec<f32> = (0..1 << 20).map(|i| (i as f32).sin()).collect();
    let gradient = stream.clone_htod(&values)?;

    let (layout, seed) = (Layout::new::<f32>(Codec::Rot4, &[1024, 1024])?, 7);
    let mut packed = stream.alloc_zeros::<u8>(layout.packed_len())?;
    let how = Encode::new(&layout).seed(seed);
    Gpu::new(&context)?.encode(&stream, how, &gradient, Residual::None, &mut packed)?;

    // The receiver needs no GPU, and decodes the same bits as one would.
    let received = stream.clone_dtoh(&packed)?;
    let mut decoded = vec![0.0_f32; layout.len()];
    Cpu::new().decode(Decode::new(&layout).seed(seed), &received, &mut decoded)?;

    let lost: f32 = values
        .iter()
        .zip(&decoded)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    let error = lost / values.iter().map(|a| a * a).sum::<f32>();
    println!(
        "{} bytes became {}, with an error of {error:.4}",
        gradient.num_bytes(),
        received.len()
    );
    Ok(())
}
