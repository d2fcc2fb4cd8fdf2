//! Packs pieces of a bucket into slots of one size, in as few calls of a codec as possible.

use std::ops::Range;

use quantize::{Layout, LayoutBuilder};

use crate::Result;
use crate::bucket::Bucket;

/// One call of a codec: consecutive values, and a layout that is padded to span all the slots.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) values: Range<usize>,
    pub(crate) layout: Layout,
    pub(crate) feedback: bool,
}

/// One of a bucket's two layouts, and a slot size that fits each of some pieces.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a> {
    bucket: &'a Bucket,
    layout: &'a Layout,
    /// Bytes in a slot, with its padding.
    pub(crate) stride: usize,
}

struct OpenRun {
    values: Range<usize>,
    feedback: bool,
    builder: LayoutBuilder,
    bytes: usize,
}

impl<'a> Slots<'a> {
    pub(crate) fn new(
        bucket: &'a Bucket,
        layout: &'a Layout,
        pieces: &[Range<usize>],
    ) -> Result<Self> {
        let mut stride = 0;
        for piece in pieces {
            stride = layout.packed_range(piece.clone())?.len().max(stride);
        }
        Ok(Self {
            bucket,
            layout,
            stride,
        })
    }

    /// Puts piece `i` in slot `i`. A run ends at a gap in the values, or where feedback changes.
    pub(crate) fn runs(&self, pieces: &[Range<usize>]) -> Result<Vec<Run>> {
        let mut runs = Vec::<OpenRun>::new();
        for (index, piece) in pieces.iter().enumerate() {
            let mut at = index.saturating_mul(self.stride);
            for &(ref zone, feedback) in &self.bucket.zones {
                let values = piece.start.max(zone.start)..piece.end.min(zone.end);
                if values.is_empty() {
                    continue;
                }
                let continued =
                    runs.pop_if(|run| (run.values.end, run.feedback) == (values.start, feedback));
                let mut run = continued.unwrap_or_else(|| OpenRun {
                    values: values.clone(),
                    feedback,
                    builder: self.bucket.empty.clone(),
                    bytes: 0,
                });
                let slice = self.layout.slice(values.clone())?;
                run.builder.pad(at - run.bytes)?.append(&slice)?;
                at += slice.packed_len();
                (run.values.end, run.bytes) = (values.end, at);
                runs.push(run);
            }
        }
        let total = pieces.len().saturating_mul(self.stride);
        let close = |mut run: OpenRun| {
            Ok(Run {
                layout: run.builder.pad(total - run.bytes)?.build(),
                values: run.values,
                feedback: run.feedback,
            })
        };
        runs.into_iter().map(close).collect()
    }
}
