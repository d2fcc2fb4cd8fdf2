//! Sends a model's gradients to the host layer by layer, and brings them back, with all in flight
//! at once. It runs on the CPU, or on the GPU whose index or UUID is given.
//!
//!     cargo run --release -p quantize --example pipeline [-- GPU]

use anyhow::Result;
use quantize::gpu_device::{Device, DeviceId, PinnedBuffer};
use quantize::pipeline::{Backend, Output, Pipeline};
use quantize::{Codec, Cpu, Decode, Encode, Layout};

const LAYERS: usize = 8;

/// The same code serves both back ends. Only the kinds of buffer differ.
fn round_trip<D: Backend, V: Output<D, f32>, P: Output<D, u8>>(
    pipeline: &Pipeline<D>,
    layout: &Layout,
    layers: impl Iterator<Item = Result<(V, P)>>,
) -> Result<Vec<V>> {
    let mut encodes = Vec::new();
    for (seed, layer) in (0..).zip(layers) {
        let (gradient, message) = layer?;
        encodes.push(pipeline.encode(Encode::new(layout).seed(seed), gradient, (), message)?);
    }
    let mut decodes = Vec::new();
    for (seed, encode) in (0..).zip(encodes) {
        let (gradient, (), message) = encode.wait()?;
        // A trainer would exchange `message` here, while later layers are still being encoded.
        decodes.push(pipeline.decode(Decode::new(layout).seed(seed), message, gradient)?);
    }
    decodes
        .into_iter()
        .map(|decode| Ok(decode.wait()?.1))
        .collect()
}

fn main() -> Result<()> {
    let layout = Layout::new::<f32>(Codec::Rot4, &[512, 512])?;
    let gradient: Vec<f32> = (0..layout.len()).map(|i| (i as f32).sin()).collect();
    let bytes = layout.packed_len();

    let decoded = if let Some(id) = std::env::args().nth(1) {
        let device = Device::open(id.parse::<DeviceId>()?)?;
        let stream = device.stream()?;
        let layers = (0..LAYERS).map(|_| {
            let on_gpu = device.allocator().copy_of(&stream, &gradient)?;
            Ok((on_gpu, PinnedBuffer::zeroed(device.context(), bytes)?))
        });
        let decoded = round_trip(&Pipeline::gpu(&device)?, &layout, layers)?;
        decoded
            .iter()
            .map(|layer| layer.to_vec())
            .collect::<Result<_, _>>()?
    } else {
        let layers = (0..LAYERS).map(|_| Ok((gradient.clone(), vec![0; bytes])));
        round_trip(&Pipeline::cpu(&Cpu::new())?, &layout, layers)?
    };

    let norm: f32 = gradient.iter().map(|value| value * value).sum();
    for (index, layer) in decoded.iter().enumerate() {
        let error: f32 = gradient
            .iter()
            .zip(layer)
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        println!(
            "layer {index}: {bytes} bytes, relative squared error {:.4}",
            error / norm
        );
    }
    Ok(())
}
