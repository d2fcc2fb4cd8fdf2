//! A bucket's layouts at both stages, before they are cut among ranks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use quantize::{Codec, ColumnScales, Columns, Element, ElementType, Layout, LayoutBuilder};

use crate::coding::joined;
use crate::seed::{hash, hash_text};
use crate::{Error, Policy, Result, Tensor};

/// Values in a block of the rotated codecs, and in a column of a reshaped tensor.
const BLOCK: usize = 1024;

/// The column lengths that CNTK's codecs keep as they are. A shorter column spends too many of its
/// bytes on its two bounds. Stripes are cut between columns, so longer ones make them uneven.
const COLUMN_LENS: Range<usize> = 64..16_385;

#[derive(Debug)]
pub(crate) struct Bucket {
    pub(crate) element: ElementType,
    /// The type of sums and residuals.
    pub(crate) wide: ElementType,
    /// How a sender packs its gradient.
    pub(crate) scatter: Layout,
    /// How an owner packs the mean.
    pub(crate) gather: Layout,
    /// The matrices whose columns are scaled, at both stages.
    pub(crate) columns: Arc<ColumnScales>,
    /// Whether the mean has fewer bits than the gradients, in the policy or in any tensor.
    pub(crate) narrows: bool,
    pub(crate) tensors: Vec<Range<usize>>,
    /// Stretches of values that cover the bucket, and whether each has error feedback.
    pub(crate) zones: Vec<(Range<usize>, bool)>,
    /// The stretches of values that are exact at both stages.
    pub(crate) exact: Vec<Range<usize>>,
    /// Hashes of the values' type, of the shapes and keys, and of the codecs.
    pub(crate) hashes: [u64; 3],
    /// A layout builder for this type of values, with no tensors yet.
    pub(crate) empty: LayoutBuilder,
    /// For each tensor, the packed bytes of both stages that come before it. The last entry is the
    /// total.
    bytes_before: Vec<u128>,
}

impl Bucket {
    pub(crate) fn new<T: Element>(policy: &Policy, tensors: &[Tensor]) -> Result<Self> {
        let mut stages = [Layout::builder::<T>(), Layout::builder::<T>()];
        let (mut ranges, mut zones) = (Vec::new(), Vec::<(Range<usize>, Option<bool>)>::new());
        let (mut len, mut bytes, mut bytes_before) = (0, 0, vec![0]);
        let (mut shapes_hash, mut codecs_hash) = (0, 0);
        let (mut narrows, mut exact) = (policy.narrows(), Vec::new());
        let (scales, columns) = column_scales(policy, tensors);
        for (index, tensor) in tensors.iter().enumerate() {
            let codecs @ [scatter, gather] = policy.codecs(tensor);
            let [first, second] = codecs.map(|codec| (codec.is_rotated(), codec.is_cntk()));
            if first != second {
                return Err(Error::Families {
                    tensor: index,
                    scatter,
                    gather,
                });
            }
            narrows |= gather.bits() < scatter.bits();
            let key = tensor.key.unwrap_or(index as u64);
            for (stage, codec) in stages.iter_mut().zip(codecs) {
                let layout = tensor_layout::<T>(
                    codec,
                    tensor,
                    key,
                    scaled_rows(policy, tensor),
                    columns[index],
                )?;
                stage.append(&layout)?;
                bytes += layout.packed_len() as u128;
            }
            let values = len..len + tensor.len();
            len = values.end;
            bytes_before.push(bytes);
            ranges.push(values.clone());
            exact.extend((gather == Codec::Exact).then(|| values.clone()));

            // An exact tensor loses nothing, so it joins the zone of either kind beside it.
            let feedback = policy.wants_feedback(tensor, scatter);
            match zones.last_mut() {
                Some((zone, kept)) if kept.zip(feedback).is_none_or(|(a, b)| a == b) => {
                    (zone.end, *kept) = (len, kept.or(feedback));
                }
                _ => zones.push((values, feedback)),
            }

            let axes = tensor.shape.iter().map(|&axis| axis as u64);
            shapes_hash = hash([shapes_hash, key, hash(axes.chain(tensor.matrix))]);
            let names = codecs.map(|codec| hash_text(codec.name()));
            let options = u64::from(feedback == Some(true)) | u64::from(policy.row_scales) << 1;
            codecs_hash = hash([codecs_hash, names[0], names[1], options]);
        }
        let settle = |(zone, feedback)| (zone, feedback == Some(true));
        Ok(Self {
            element: T::TYPE,
            wide: <T::Wide as Element>::TYPE,
            scatter: stages[0].build(),
            gather: stages[1].build(),
            columns: Arc::new(scales),
            narrows,
            tensors: ranges,
            zones: zones.into_iter().map(settle).collect(),
            exact: joined(exact),
            hashes: [hash_text(T::TYPE.name()), shapes_hash, codecs_hash],
            empty: Layout::builder::<T>(),
            bytes_before,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.scatter.len()
    }

    pub(crate) fn has_error_feedback(&self) -> bool {
        self.zones.iter().any(|&(_, feedback)| feedback)
    }

    /// Cuts the bucket into `count` pieces, and returns the values of piece `index`. Pieces are
    /// whole blocks and columns, and pack to about equal sizes.
    pub(crate) fn piece(&self, index: usize, count: usize) -> Range<usize> {
        self.cut(index, count)..self.cut(index + 1, count)
    }

    fn cut(&self, index: usize, count: usize) -> usize {
        let target = self.bytes_before[self.tensors.len()] * index as u128 / count as u128;
        let tensor = self.bytes_before.partition_point(|&at| at <= target) - 1;
        let Some(values) = self.tensors.get(tensor) else {
            return self.scatter.len();
        };
        let (start, end) = (self.bytes_before[tensor], self.bytes_before[tensor + 1]);
        let inside = (target - start) * values.len() as u128 / (end - start);
        self.scatter.boundary(values.start + inside as usize)
    }
}

/// A tensor's number of rows and their length, if they are scaled.
fn scaled_rows(policy: &Policy, tensor: &Tensor) -> Option<[usize; 2]> {
    let is_scaled = policy.row_scales && tensor.shape.len() > 1 && tensor.len() > 0;
    is_scaled.then(|| [tensor.shape[0], tensor.len() / tensor.shape[0]])
}

/// Gives column scales to the matrices that have row scales. Also returns each tensor's place among them.
fn column_scales(policy: &Policy, tensors: &[Tensor]) -> (ColumnScales, Vec<Option<Columns>>) {
    // Each matrix is known by the index of its first shard, which has the starts of them all.
    let (mut firsts, mut starts) = (HashMap::new(), vec![Vec::new(); tensors.len()]);
    let (mut first_of, mut start) = (Vec::new(), 0_usize);
    for (index, tensor) in tensors.iter().enumerate() {
        let shape = scaled_rows(policy, tensor).filter(|_| policy.codecs(tensor)[0].is_rotated());
        let shared = tensor.matrix.zip(shape);
        let first = shared.map_or(index, |key| *firsts.entry(key).or_insert(index));
        starts[first].extend(shape.map(|_| start));
        first_of.push(first);
        start = start.saturating_add(tensor.len());
    }
    let mut scales = ColumnScales::default();
    let add = |(tensor, starts): (_, Vec<_>)| scales.add(scaled_rows(policy, tensor)?, &starts);
    let columns = Vec::from_iter(tensors.iter().zip(starts).map(add));
    (
        scales,
        first_of.iter().map(|&first| columns[first]).collect(),
    )
}

fn tensor_layout<T: Element>(
    codec: Codec,
    tensor: &Tensor,
    key: u64,
    scaled_rows: Option<[usize; 2]>,
    columns: Option<Columns>,
) -> Result<Layout> {
    // The layout of the plain shape is made first, so that an error about its size names that shape.
    let len = Layout::new::<T>(codec, &tensor.shape)?.len();
    let mut builder = Layout::builder::<T>();
    let row_len = tensor.shape.first().and_then(|&n| len.checked_div(n));
    if codec.is_cntk() {
        let rows = row_len.filter(|n| COLUMN_LENS.contains(n)).unwrap_or(BLOCK);
        builder.tensor(codec, &[len / rows, rows])?;
        builder.tensor(codec, &[len % rows])?;
        return Ok(builder.build());
    }
    // A block's random signs depend on its number in the layout, and a slice keeps those numbers.
    // A dummy tensor in front, which is then sliced off, makes the numbers depend on the key alone.
    let skipped = (hash([key]) >> 18) as usize * BLOCK;
    builder.tensor(Codec::Rot1, &[skipped])?;
    match scaled_rows {
        Some(shape) => builder.tensor_by_rows_and_columns(codec, &shape, columns),
        None => builder.tensor(codec, &[len]),
    }?;
    Ok(builder.build().slice(skipped..skipped + len)?)
}
