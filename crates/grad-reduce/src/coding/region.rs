//! Names for the memory that steps read and write.

use std::ops::Range;

use quantize::ElementType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Buffer {
    Input,
    Output,
    /// What the first encode lost in earlier steps.
    SenderResidual,
    /// What the encode of the mean lost in earlier steps.
    OwnerResidual,
    /// A part of the scratch memory, which serves one chunk.
    Scratch {
        name: &'static str,
        chunk: usize,
    },
}

/// A range of bytes in a named buffer. Once a schedule is finished, a range in a scratch buffer
/// counts from the start of the whole scratch memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) buffer: Buffer,
    pub(crate) bytes: Range<usize>,
}

impl Buffer {
    pub(crate) fn at(self, start: usize, len: usize) -> Region {
        Region {
            buffer: self,
            bytes: start..start + len,
        }
    }

    /// One of its stretches of `stride` bytes.
    pub(crate) fn slot(self, index: usize, stride: usize) -> Region {
        self.at(index * stride, stride)
    }
}

/// A buffer that holds some ranges of a bucket's values, back to back.
#[derive(Clone, Debug)]
pub(crate) struct Values {
    pub(crate) buffer: Buffer,
    pub(crate) element: ElementType,
    /// The bytes of one value.
    pub(crate) size: usize,
    /// In ascending order.
    pub(crate) held: Vec<Range<usize>>,
}

impl Values {
    pub(crate) fn new(
        buffer: Buffer,
        element: ElementType,
        held: impl IntoIterator<Item = Range<usize>>,
    ) -> Self {
        Self {
            buffer,
            element,
            size: element.size(),
            held: joined(held),
        }
    }

    /// The same buffer as plain bytes, which no codec is given.
    pub(crate) fn of_bytes(self) -> Self {
        Self { size: 1, ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.held.iter().map(Range::len).sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.size
    }

    /// Where consecutive values lie, all of which this buffer must hold.
    pub(crate) fn region(&self, values: &Range<usize>) -> Region {
        let before = |held: &Range<usize>| held.end.min(values.start).saturating_sub(held.start);
        let start: usize = self.held.iter().map(before).sum();
        self.buffer.at(start * self.size, values.len() * self.size)
    }
}

/// Sorts ranges, and joins those that touch or overlap.
pub(crate) fn joined(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|each| !each.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}
