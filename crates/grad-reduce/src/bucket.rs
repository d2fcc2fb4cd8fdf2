//! A bucket's layouts at both stages, before they are cut among ranks.

use std::ops::Range;

use quantize::{Codec, Element, ElementType, Layout, LayoutBuilder};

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
                let layout = tensor_layout::<T>(codec, tensor, key, policy.row_scales)?;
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
            shapes_hash = hash([shapes_hash, key, hash(axes)]);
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

fn tensor_layout<T: Element>(
    codec: Codec,
    tensor: &Tensor,
    key: u64,
    row_scales: bool,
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
    match row_len.filter(|&row_len| row_scales && tensor.shape.len() > 1 && row_len > 0) {
        Some(row_len) => builder.tensor_by_rows(codec, &[len / row_len, row_len]),
        None => builder.tensor(codec, &[len]),
    }?;
    Ok(builder.build().slice(skipped..skipped + len)?)
}
