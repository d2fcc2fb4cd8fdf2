//! ResNet-50's gradients as a list of separate buffers, against one tensor of the same size.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use gradwire::gpu_device::CudaSlice;
use gradwire::quantize::{Codec, Decode, DeviceResidual, Encode, Layout};
use serde_json::{Value, json};

use super::case;
use super::gpu::untracked;
use crate::device::OnGpu;
use crate::timing;

const CODEC: Codec = Codec::Rot4;
const RUNS: usize = 51;

/// The sizes of its parameters: each convolution is followed by a batch norm's weight and bias.
fn resnet50() -> Vec<usize> {
    let mut convolutions = vec![(3 * 7 * 7, 64)];
    let mut channels = 64;
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            convolutions.extend([(channels, width), (width * 9, width), (width, 4 * width)]);
            convolutions.extend((block == 0).then_some((channels, 4 * width)));
            channels = 4 * width;
        }
    }
    let layers = convolutions
        .into_iter()
        .flat_map(|(inputs, outputs)| [inputs * outputs, outputs, outputs]);
    layers.chain([channels * 1000, 1000]).collect()
}

/// Times to encode and to decode.
pub(super) struct Comparison {
    list: [Duration; 2],
    flat: [Duration; 2],
}

pub(super) fn measure(gpu: &OnGpu) -> Result<Comparison> {
    let lens = resnet50();
    Ok(Comparison {
        list: time(gpu, &lens)?,
        flat: time(gpu, &[lens.iter().sum()])?,
    })
}

fn time(OnGpu { codecs, stream, .. }: &OnGpu, lens: &[usize]) -> Result<[Duration; 2]> {
    let mut builder = Layout::builder::<f32>();
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for &len in lens {
        builder.tensor(CODEC, &[len])?;
        inputs.push(stream.clone_htod(&(0..len).map(case::input).collect::<Vec<f32>>())?);
        outputs.push(stream.alloc_zeros::<f32>(len)?);
    }
    let layout = builder.build();
    let packed = stream.alloc_zeros::<u8>(layout.packed_len())?;
    // SAFETY: every buffer lives to the end of this function, and only this stream uses them.
    let (values, mut decoded, mut packed) = unsafe {
        let all = |buffers: &[CudaSlice<f32>]| {
            buffers
                .iter()
                .map(|b| untracked(b, b.len()))
                .collect::<Vec<_>>()
        };
        (
            all(&inputs),
            all(&outputs),
            untracked(&packed, packed.len()),
        )
    };
    let (encode, decode) = (Encode::new(&layout), Decode::new(&layout));

    codecs.encode_list(stream, encode, &values, DeviceResidual::None, &mut packed)?;
    codecs.decode_list(stream, decode, &packed, &mut decoded)?;
    for output in &outputs {
        let error = case::error::<f32>(0, stream.clone_dtoh(output)?.into_iter());
        ensure!(
            error < case::error_limit(CODEC),
            "a list of tensors decoded with an error of {error}"
        );
    }
    Ok([
        timing::on_gpu(stream, RUNS, || {
            Ok(codecs.encode_list(stream, encode, &values, DeviceResidual::None, &mut packed)?)
        })?,
        timing::on_gpu(stream, RUNS, || {
            Ok(codecs.decode_list(stream, decode, &packed, &mut decoded)?)
        })?,
    ])
}

impl Comparison {
    fn rows(&self) -> [(&str, f64, f64); 2] {
        let microseconds = |time: Duration| 1e6 * time.as_secs_f64();
        [(0, "encode"), (1, "decode")]
            .map(|(i, name)| (name, microseconds(self.list[i]), microseconds(self.flat[i])))
    }

    pub(super) fn to_json(&self) -> Value {
        let row = |(name, list, flat)| json!({ "operation": name, "list_microseconds": list, "flat_microseconds": flat });
        self.rows().map(row).into()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ResNet-50's {} gradients as a list, with {CODEC}",
            resnet50().len()
        )?;
        self.rows().iter().try_for_each(|(name, list, flat)| {
            write!(
                f,
                "\n{name}: {list:.1} us, {:.2} times one flat tensor ({flat:.1} us)",
                list / flat
            )
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shapes_are_those_of_torchvisions_resnet50() {
        let lens = super::resnet50();
        assert_eq!((lens.len(), lens.iter().sum()), (161, 25_557_032));
    }
}
