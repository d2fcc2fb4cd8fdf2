//! Reads the two formats of version 0.1, which are never written.
//!
//! They hold the residuals' values without their ranges. Those followed from how that version cut a
//! bucket, so its rule is kept here, apart from today's.

use std::ops::Range;

use quantize::{Codec, ElementType, Layout, LayoutBuilder};

use super::{Reader, Residual, identity};
use crate::reducer::state::Position;
use crate::{Levels, Result, Tensor};

/// The magic of a run with `Levels::Flat`.
pub(super) const FLAT: [u8; 8] = *b"GRADRED1";
/// The magic of a run with `Levels::Auto`.
pub(super) const BY_HOST: [u8; 8] = *b"GRADRED2";

/// The residuals, unless the `given` identity shows that they are another reducer's.
pub(super) fn residuals(
    at: Position<'_>,
    magic: [u8; 8],
    given: u64,
    values: &mut Reader<'_>,
) -> Result<Option<[Residual; 3]>> {
    let levels = match magic {
        FLAT => Levels::Flat,
        _ => Levels::Auto,
    };
    // Only the identity tells whether the run had row scales, which move the cuts.
    for row_scales in [false, true] {
        let cuts = Cuts::new(at, row_scales)?;
        let ranges = at.residual_ranges(levels, &|index, count| {
            cuts.before(index, count)..cuts.before(index + 1, count)
        })?;
        let covered = if magic == FLAT { &[] } else { &ranges[..] };
        if given == identity(at, row_scales, covered) {
            let [first, second, third] = ranges.map(|ranges| values.values(at, ranges));
            return Ok(first.zip(second).zip(third).map(|((a, b), c)| [a, b, c]));
        }
    }
    Ok(None)
}

/// Stripes were cut between blocks and columns, into equal shares of both stages' packed bytes.
struct Cuts {
    /// The blocks and columns.
    layout: Layout,
    /// The values and the packed bytes that come before each tensor, and then those of the bucket.
    starts: Vec<(usize, u128)>,
}

impl Cuts {
    fn new(at: Position<'_>, row_scales: bool) -> Result<Self> {
        let empty = match at.recipe.bucket.wide {
            ElementType::F64 => Layout::builder::<f64>(),
            _ => Layout::builder::<f32>(),
        };
        let (mut whole, mut end) = (empty.clone(), (0, 0));
        let mut starts = vec![end];
        for tensor in &at.setup.tensors {
            let [first, second] = at.setup.policy.codecs(tensor);
            let of = |codec| layout_of(empty.clone(), codec, tensor, row_scales);
            let (first, second) = (of(first)?, of(second)?);
            whole.append(&first)?;
            end.0 += first.len();
            end.1 += first.packed_len() as u128 + second.packed_len() as u128;
            starts.push(end);
        }
        let layout = whole.build();
        Ok(Self { layout, starts })
    }

    /// The values that come before stripe `index` of `count`.
    fn before(&self, index: usize, count: usize) -> usize {
        let target = self.starts[self.starts.len() - 1].1 * index as u128 / count as u128;
        let tensor = self.starts.partition_point(|&(_, bytes)| bytes <= target) - 1;
        let Some(&[start, end]) = self.starts[tensor..].first_chunk() else {
            return self.layout.len();
        };
        let values: Range<usize> = start.0..end.0;
        let inside = (target - start.1) * values.len() as u128 / (end.1 - start.1);
        self.layout.boundary(values.start + inside as usize)
    }
}

fn layout_of(
    mut builder: LayoutBuilder,
    codec: Codec,
    tensor: &Tensor,
    row_scales: bool,
) -> Result<Layout> {
    let len = tensor.len();
    let row_len = tensor.shape.first().and_then(|&rows| len.checked_div(rows));
    if codec.is_cntk() {
        let column = row_len
            .filter(|len| (64..=16_384).contains(len))
            .unwrap_or(1024);
        builder.tensor(codec, &[len / column, column])?;
        builder.tensor(codec, &[len % column])?;
    } else if let Some(row_len) = row_len.filter(|&len| row_scales && len >= 8) {
        builder.tensor_by_rows(codec, &[len / row_len, row_len])?;
    } else {
        builder.tensor(codec, &[len])?;
    }
    Ok(builder.build())
}
