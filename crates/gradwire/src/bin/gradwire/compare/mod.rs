//! `gradwire compare`.

mod loss;
mod report;
mod speed;

use std::path::PathBuf;

use anyhow::{Context, Result};
use gradwire::quantize::{Codec, ElementType};

use crate::device::DeviceArg;
use crate::files::packed::refuse_packed;
use crate::files::{Source, Tensor, TensorFile};
use crate::terminal;
use report::{Input, Report, Row, Timed};
use speed::Matrix;

static SAMPLE: &[u8] = include_bytes!("../../../../data/sample.safetensors");
const SAMPLE_NAME: &str = "the built-in sample of distilgpt2's gradients";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Gradients in a safetensors or .npy file [default: a built-in sample from distilgpt2]
    file: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArg,
    /// Time the codecs on this many MiB [default: 128 to 512, to outgrow the caches]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    timed_mib: Option<u16>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (name, file) = match &args.file {
        Some(path) => (path.display().to_string(), TensorFile::open(path)?),
        None => (
            SAMPLE_NAME.into(),
            TensorFile::parse(Source::Memory(SAMPLE.into()))?,
        ),
    };
    let cannot_compare = || format!("cannot compare codecs on {name:?}");
    refuse_packed(&file).with_context(cannot_compare)?;
    let floats: Vec<(&Tensor, ElementType)> = file
        .tensors
        .values()
        .filter_map(|tensor| Some((tensor, tensor.element()?)))
        .collect();
    let largest = floats
        .iter()
        .filter(|(tensor, _)| tensor.len() > 0)
        .max_by_key(|(tensor, _)| tensor.size());
    let &(largest, element) = largest
        .context("it has no f16, bf16, f32 or f64 values")
        .with_context(cannot_compare)?;
    let fits = |codec: &Codec| {
        floats
            .iter()
            .all(|(tensor, _)| tensor.layout(*codec).is_ok())
    };
    let codecs: Vec<_> = Codec::ALL
        .iter()
        .copied()
        .filter(|&codec| codec != Codec::Exact)
        .filter(fits)
        .collect();

    let engine = args.device.open()?;
    let losses = loss::measure(&engine, &file, &codecs).with_context(cannot_compare)?;
    let matrix = Matrix::like(largest, element, args.timed_mib, &engine)?;
    let speeds = matrix
        .time(&engine, &codecs)
        .context("cannot time the codecs")?;

    let input = Input {
        name,
        tensors: floats.len(),
        values: floats.iter().map(|(tensor, _)| tensor.len() as u64).sum(),
        bytes: floats.iter().map(|(tensor, _)| tensor.size() as u64).sum(),
        other_tensors: file.tensors.len() - floats.len(),
        not_finite: losses
            .first()
            .map_or(&[], |loss| &loss.distortion.not_finite),
    };
    let report = Report {
        device: engine.to_json(),
        timed: Timed {
            element: element.name(),
            shape: matrix.shape,
            bytes: matrix.bytes(),
        },
        codecs: losses
            .iter()
            .zip(speeds)
            .map(|(loss, speed)| Row::new(loss, speed, input.bytes))
            .collect(),
        input,
    };
    if args.json {
        terminal::print(serde_json::to_string_pretty(&report)?)
    } else {
        terminal::print(report.render(&engine))
    }
}
