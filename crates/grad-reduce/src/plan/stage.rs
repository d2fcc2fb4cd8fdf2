//! The codec calls that fill or read one packed buffer.

use std::ops::Range;

use quantize::{Layout, LayoutBuilder};

use super::bucket::Bucket;
use crate::Result;

/// One call of a codec: consecutive values, and a layout that is padded to span the whole buffer.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) values: Range<usize>,
    pub(crate) layout: Layout,
    pub(crate) feedback: bool,
}

#[derive(Debug)]
pub(crate) struct Stage {
    /// Bytes in each rank's piece, with its padding.
    pub(crate) stride: usize,
    /// Covers the pieces of all ranks, back to back.
    pub(crate) all: Vec<Run>,
    /// Covers this rank's piece alone.
    pub(crate) own: Vec<Run>,
}

impl Stage {
    pub(super) fn new(
        bucket: &Bucket,
        layout: &Layout,
        pieces: &[Range<usize>],
        rank: usize,
    ) -> Result<Self> {
        let mut stride = 0;
        for piece in pieces {
            stride = layout.packed_range(piece.clone())?.len().max(stride);
        }
        Ok(Self {
            stride,
            all: runs(bucket, layout, pieces, stride)?,
            own: runs(bucket, layout, &pieces[rank..=rank], stride)?,
        })
    }
}

struct OpenRun {
    values: Range<usize>,
    feedback: bool,
    builder: LayoutBuilder,
    bytes: usize,
}

/// Puts piece `i` at byte `i * stride`, in as few runs as gaps and changes of feedback allow.
fn runs(
    bucket: &Bucket,
    layout: &Layout,
    pieces: &[Range<usize>],
    stride: usize,
) -> Result<Vec<Run>> {
    let mut runs = Vec::<OpenRun>::new();
    for (index, piece) in pieces.iter().enumerate() {
        let mut at = index.saturating_mul(stride);
        for &(ref zone, feedback) in &bucket.zones {
            let values = piece.start.max(zone.start)..piece.end.min(zone.end);
            if values.is_empty() {
                continue;
            }
            let continued = runs.pop_if(|r| (r.values.end, r.feedback) == (values.start, feedback));
            let mut run = continued.unwrap_or_else(|| OpenRun {
                values: values.clone(),
                feedback,
                builder: bucket.empty.clone(),
                bytes: 0,
            });
            let slice = layout.slice(values.clone())?;
            run.builder.pad(at - run.bytes)?.append(&slice)?;
            at += slice.packed_len();
            (run.values.end, run.bytes) = (values.end, at);
            runs.push(run);
        }
    }
    let total = pieces.len().saturating_mul(stride);
    let close = |mut run: OpenRun| {
        Ok(Run {
            layout: run.builder.pad(total - run.bytes)?.build(),
            values: run.values,
            feedback: run.feedback,
        })
    };
    runs.into_iter().map(close).collect()
}
