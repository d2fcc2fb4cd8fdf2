//! The results, as JSON and as a table.

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::Value;

use super::loss::Loss;
use super::speed::Speed;
use crate::device::Engine;
use crate::terminal::{self, counted, figure, printable};

#[derive(Debug, Serialize)]
pub(super) struct Report<'a> {
    pub(super) device: Value,
    pub(super) input: Input<'a>,
    pub(super) timed: Timed,
    pub(super) codecs: Vec<Row<'a>>,
}

/// The tensors that the codecs take.
#[derive(Debug, Serialize)]
pub(super) struct Input<'a> {
    pub(super) name: String,
    pub(super) tensors: usize,
    pub(super) values: u64,
    pub(super) bytes: u64,
    pub(super) other_tensors: usize,
    pub(super) not_finite: &'a [&'a str],
}

#[derive(Debug, Serialize)]
pub(super) struct Timed {
    #[serde(rename = "type")]
    pub(super) element: &'static str,
    pub(super) shape: [usize; 2],
    pub(super) bytes: usize,
}

#[derive(Debug, Serialize)]
pub(super) struct Row<'a> {
    codec: &'static str,
    ratio: f64,
    error: Option<f64>,
    worst_error: Option<f64>,
    worst_tensor: Option<&'a str>,
    encode_gb_per_s: f64,
    decode_gb_per_s: f64,
    /// An upper bound that scripts may read. The table leaves it out, since it measures no link.
    pays_below_gbit_per_s: Option<f64>,
}

impl<'a> Row<'a> {
    pub(super) fn new(loss: &Loss<'a>, speed: Speed, bytes: u64) -> Self {
        let ratio = bytes as f64 / loss.packed_bytes as f64;
        let (worst_error, worst_tensor) = loss.distortion.worst.unzip();
        // On a link of this speed, a byte saves as much time as encoding and decoding it takes.
        let break_even = (1.0 - 1.0 / ratio) / (1.0 / speed.encode + 1.0 / speed.decode);
        Self {
            codec: loss.codec.name(),
            ratio,
            error: worst_error.map(|_| loss.distortion.total.relative()),
            worst_error,
            worst_tensor,
            encode_gb_per_s: speed.encode / 1e9,
            decode_gb_per_s: speed.decode / 1e9,
            pays_below_gbit_per_s: (ratio > 1.0).then_some(break_even * 8.0 / 1e9),
        }
    }

    fn cells(&self) -> [String; 6] {
        [
            self.codec.into(),
            format!("{:.1}x", self.ratio),
            self.error.map_or("-".into(), figure),
            self.worst_error.map_or("-".into(), figure),
            format!("{} GB/s", figure(self.encode_gb_per_s)),
            format!("{} GB/s", figure(self.decode_gb_per_s)),
        ]
    }
}

impl Report<'_> {
    pub(super) fn render(&self, engine: &Engine) -> String {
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
        let header = ["CODEC", "RATIO", "ERROR", "WORST", "ENCODE", "DECODE"];
        format!(
            "device  {}\n\
             input   {}\n\n\
             {}\n\n\
             ERROR   squared error over squared norm, after one encode\n\
             WORST   the same, for the tensor that fares worst\n\
             ENCODE  timed on {} of {} in columns of {}; CNTK's codecs with a residual\n\n\
             No link was measured, so these figures do not tell whether a job gets faster.\n\
             `gradwire probe` measures a job's links and predicts its step.",
            printable(engine),
            printable(about),
            terminal::table(header, 1, self.codecs.iter().map(Row::cells)),
            ByteSize(timed.bytes as u64).display().si(),
            timed.element,
            timed.shape[1],
        )
    }
}
