//! Packs pieces of a bucket into slots, in as few calls of a codec as possible.

use std::ops::Range;

use quantize::{Layout, LayoutBuilder};

use super::Values;
use crate::Result;
use crate::bucket::Bucket;

/// One call of a codec, whose layout is padded to span all the slots.
#[derive(Debug)]
pub(crate) struct Run {
    /// The first of its values. The others follow that one in their buffer.
    pub(crate) first: usize,
    pub(crate) layout: Layout,
    pub(crate) feedback: bool,
}

impl Run {
    /// The range that finds its values in a buffer which holds them back to back.
    pub(crate) fn values(&self) -> Range<usize> {
        self.first..self.first + self.layout.len()
    }
}

struct OpenRun {
    first: usize,
    /// Where its values end: in the bucket, and in the buffer that holds them.
    ends: (usize, usize),
    feedback: bool,
    builder: LayoutBuilder,
    bytes: usize,
}

/// Joins stretches of a bucket's values into runs.
pub(crate) struct Runs<'a> {
    bucket: &'a Bucket,
    layout: &'a Layout,
    /// The buffer that holds the values.
    held: &'a Values,
    open: Vec<OpenRun>,
}

impl<'a> Runs<'a> {
    pub(crate) fn new(bucket: &'a Bucket, layout: &'a Layout, held: &'a Values) -> Self {
        Self {
            bucket,
            layout,
            held,
            open: Vec::new(),
        }
    }

    /// Packs `values` from byte `at` on, which must not lie before the last stretch's end. Returns
    /// the byte at which they end.
    ///
    /// A run goes on while its values follow each other in their buffer. A residual may hold other
    /// values between those, so with feedback they must follow each other in the bucket too.
    pub(crate) fn add(&mut self, values: Range<usize>, at: usize, feedback: bool) -> Result<usize> {
        let place = self.held.region(&values).bytes;
        let continued = self.open.pop_if(|run| {
            (run.ends.1, run.feedback) == (place.start, feedback)
                && (!feedback || run.ends.0 == values.start)
        });
        let mut run = continued.unwrap_or_else(|| OpenRun {
            first: values.start,
            ends: (0, 0),
            feedback,
            builder: self.bucket.empty.clone(),
            bytes: 0,
        });
        run.ends = (values.end, place.end);
        let slice = self.layout.slice(values)?;
        run.builder.pad(at - run.bytes)?.append(&slice)?;
        run.bytes = at + slice.packed_len();
        Ok(self.open.push_mut(run).bytes)
    }

    /// The runs, each padded to `total` bytes.
    pub(crate) fn finish(self, total: usize) -> Result<Vec<Run>> {
        let close = |mut run: OpenRun| {
            Ok(Run {
                layout: run.builder.pad(total - run.bytes)?.build(),
                first: run.first,
                feedback: run.feedback,
            })
        };
        self.open.into_iter().map(close).collect()
    }
}

/// One of a bucket's two layouts, and a slot size that fits each of some pieces.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a> {
    bucket: &'a Bucket,
    layout: &'a Layout,
    /// Bytes in a slot, with its padding.
    pub(crate) stride: usize,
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

    /// Where each of `count` slots starts, and where the last one ends.
    pub(crate) fn bounds(&self, count: usize) -> Vec<usize> {
        (0..=count).map(|slot| slot * self.stride).collect()
    }

    /// Puts piece `i` in slot `i`. `held` is the buffer that holds the pieces' values.
    pub(crate) fn runs(&self, pieces: &[Range<usize>], held: &Values) -> Result<Vec<Run>> {
        let (mut runs, zones) = (
            Runs::new(self.bucket, self.layout, held),
            &self.bucket.zones,
        );
        for (index, piece) in pieces.iter().enumerate() {
            let mut at = index.saturating_mul(self.stride);
            let first = zones.partition_point(|(zone, _)| zone.end <= piece.start);
            let touched = zones[first..].iter();
            for (zone, feedback) in touched.take_while(|(zone, _)| zone.start < piece.end) {
                let values = piece.start.max(zone.start)..piece.end.min(zone.end);
                if !values.is_empty() {
                    at = runs.add(values, at, *feedback)?;
                }
            }
        }
        runs.finish(pieces.len().saturating_mul(self.stride))
    }
}
