//! `gradwire compare`.

mod loss;
mod speed;

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use gradwire::quantize::{Codec, ElementType};
use serde::Serialize;
use serde_json::Value;

use crate::device::{DeviceArg, Engine};
use crate::files::packed::refuse_packed;
use crate::files::{Source, Tensor, TensorFile};
use crate::terminal::{self, counted, printable};
use loss::Loss;
use speed::{Matrix, Speed};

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

#[derive(Debug, Serialize)]
struct Report<'a> {
    device: Value,
    input: Input<'a>,
    timed: Timed,
    codecs: Vec<Row<'a>>,
}

/// The tensors that the codecs take.
#[derive(Debug, Serialize)]
struct Input<'a> {
    name: String,
    tensors: usize,
    values: u64,
    bytes: u64,
    other_tensors: usize,
    not_finite: &'a [&'a str],
}

#[derive(Debug, Serialize)]
struct Timed {
    dtype: &'static str,
    shape: [usize; 2],
    bytes: usize,
}

#[derive(Debug, Serialize)]
struct Row<'a> {
    codec: &'static str,
    ratio: f64,
    error: Option<f64>,
    worst_error: Option<f64>,
    worst_tensor: Option<&'a str>,
    encode_gb_per_s: f64,
    decode_gb_per_s: f64,
    pays_below_gbit_per_s: Option<f64>,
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
        not_finite: losses.first().map_or(&[], |loss| &loss.not_finite),
    };
    let report = Report {
        device: engine.to_json(),
        timed: Timed {
            dtype: element.name(),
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

impl<'a> Row<'a> {
    fn new(loss: &Loss<'a>, speed: Speed, bytes: u64) -> Self {
        let ratio = bytes as f64 / loss.packed_bytes as f64;
        let (worst_error, worst_tensor) = loss.worst.unzip();
        // Where the time that a byte saves on the link equals the time to encode and decode it.
        let break_even = (1.0 - 1.0 / ratio) / (1.0 / speed.encode + 1.0 / speed.decode);
        Self {
            codec: loss.codec.name(),
            ratio,
            error: worst_error.map(|_| loss.total.relative()),
            worst_error,
            worst_tensor,
            encode_gb_per_s: speed.encode / 1e9,
            decode_gb_per_s: speed.decode / 1e9,
            pays_below_gbit_per_s: (ratio > 1.0).then_some(break_even * 8.0 / 1e9),
        }
    }

    fn cells(&self) -> [String; 7] {
        [
            self.codec.into(),
            format!("{:.1}x", self.ratio),
            self.error.map_or("-".into(), figure),
            self.worst_error.map_or("-".into(), figure),
            format!("{} GB/s", figure(self.encode_gb_per_s)),
            format!("{} GB/s", figure(self.decode_gb_per_s)),
            self.pays_below_gbit_per_s
                .map_or("never".into(), |link| format!("{} Gbit/s", figure(link))),
        ]
    }
}

impl Report<'_> {
    fn render(&self, engine: &Engine) -> String {
        let Self { input, timed, .. } = self;
        let mut about = format!(
            "{}: {}, {}",
            input.name,
            counted(input.tensors, "tensor"),
            ByteSize(input.bytes).display().si()
        );
        if input.other_tensors > 0 {
            about += &format!(", besides {} of other types", input.other_tensors);
        }
        if let Some(first) = input.not_finite.first() {
            let count = input.not_finite.len();
            about += &format!(
                "; the errors leave out {count} with a NaN or an infinity, such as {first:?}"
            );
        }
        let header = [
            "CODEC",
            "RATIO",
            "ERROR",
            "WORST",
            "ENCODE",
            "DECODE",
            "PAYS BELOW",
        ];
        format!(
            "device  {}\n\
             input   {}\n\n\
             {}\n\n\
             ERROR       squared error over squared norm, after one encode\n\
             WORST       the same, for the tensor that fares worst\n\
             ENCODE      timed on {} of {} in columns of {}; CNTK's codecs with a residual\n\
             PAYS BELOW  on a slower link, encoding, sending and decoding beats sending as it is",
            printable(engine),
            printable(about),
            terminal::table(header, 1, self.codecs.iter().map(Row::cells)),
            ByteSize(timed.bytes as u64).display().si(),
            timed.dtype,
            timed.shape[1],
        )
    }
}

/// With two significant digits at least.
fn figure(value: f64) -> String {
    match value {
        _ if !value.is_normal() => format!("{value:.0}"),
        ..1e-5 | 1e6.. => format!("{value:.1e}"),
        _ => format!(
            "{value:.*}",
            (1.0 - value.log10().floor()).max(0.0) as usize
        ),
    }
}
