//! All that a schedule is made from, apart from where the ranks are.

use std::ops::Range;
use std::sync::Arc;

use quantize::{ColumnScales, Element, Layout};

use super::Pace;
use super::pace::Load;
use crate::bucket::Bucket;
use crate::error::{check_len, check_rank};
use crate::{Error, Levels, Op, Policy, Result, Tensor};

/// Plain bytes are cut at multiples of this, which are the fastest to copy and to send.
const BYTES_IN_A_UNIT: usize = 256;

/// What the ranks do together. A rank's stripe is that of [`Recipe::stripe`].
///
/// An all-gather and a broadcast pack values with the policy's gather codec, and without error
/// feedback. There, an `exact` tensor travels in its own type and keeps every bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Each rank gives a bucket, and all get the same reduced bucket.
    #[default]
    AllReduce,
    /// Each rank gives a bucket, and gets its own stripe of the reduced bucket.
    ReduceScatter,
    /// Each rank gives its stripe, and all get the same bucket.
    AllGather,
    /// One rank gives a bucket, and all get the same bucket, that rank too.
    Broadcast {
        /// The rank that gives it.
        root: usize,
    },
}

/// One collective on one bucket. Every rank must have the same, and cloning is cheap.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recipe {
    /// The tensors, of which a recipe for plain bytes has none.
    pub(crate) bucket: Arc<Bucket>,
    /// Only for plain bytes: where each of the byte strings ends.
    pub(super) byte_ends: Option<Arc<[usize]>>,
    pub(super) collective: Collective,
    pub(crate) op: Op,
    pub(crate) levels: Levels,
    pub(crate) pace: Pace,
}

impl Recipe {
    /// An all-reduce to the mean, in one chunk, of tensors that lie back to back.
    ///
    /// # Errors
    /// If a size overflows, or a tensor's codecs don't suit `T` or each other.
    pub fn new<T: Element>(policy: &Policy, tensors: &[Tensor]) -> Result<Self> {
        Ok(Self {
            bucket: Bucket::new::<T>(policy, tensors)?.into(),
            byte_ends: None,
            collective: Collective::default(),
            op: Op::default(),
            levels: Levels::default(),
            pace: Pace::new(1),
        })
    }

    /// An all-gather of plain bytes, to which rank `i` gives `lengths[i]`. Such a recipe can also be
    /// made a broadcast, in which the root gives as many bytes as all the lengths add up to.
    ///
    /// No padding is sent. Where the lengths depend on the data, the ranks first tell each other
    /// theirs, and then make a recipe and a schedule for that one call.
    ///
    /// # Errors
    /// If the sum of the lengths overflows.
    pub fn bytes(lengths: &[usize]) -> Result<Self> {
        let ends = lengths.iter().scan(0_usize, |end, &len| {
            *end = end.saturating_add(len);
            Some(*end)
        });
        let recipe = Self {
            byte_ends: Some(ends.collect()),
            collective: Collective::AllGather,
            ..Self::new::<f32>(&Policy::default(), &[])?
        };
        if recipe.len() > isize::MAX as usize {
            return Err(Error::engine("gather bytes", "their number overflows"));
        }
        Ok(recipe)
    }

    /// Chooses the collective.
    pub fn collective(self, collective: Collective) -> Self {
        Self { collective, ..self }
    }

    /// Chooses between the mean and the sum.
    pub fn op(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// Chooses whether to make use of which ranks share a host.
    pub fn levels(self, levels: Levels) -> Self {
        Self { levels, ..self }
    }

    /// Chooses the size of the chunks.
    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    /// The number of values in the bucket, or of plain bytes.
    pub fn len(&self) -> usize {
        match &self.byte_ends {
            Some(ends) => ends.last().copied().unwrap_or(0),
            None => self.bucket.len(),
        }
    }

    /// Whether the bucket is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values that a rank gets from a reduce-scatter and gives to an all-gather, which may be
    /// none. Stripes follow the order of ranks.
    ///
    /// They are cut between blocks and columns, into about equal numbers of packed bytes. A bucket
    /// that repeats the same tensors for each rank is cut between the repeats, into equal shards.
    ///
    /// # Errors
    /// If there is no such rank, or a recipe for plain bytes has another number of lengths.
    pub fn stripe(&self, rank: usize, ranks: usize) -> Result<Range<usize>> {
        check_rank(rank, ranks)?;
        if let (Some(ends), None) = (&self.byte_ends, self.root()) {
            check_len("the list of lengths", ranks, ends.len())?;
        }
        Ok(self.piece_of_stripe((rank, ranks), (0, 1)))
    }

    /// How the bucket's values are packed when they first leave a rank. For plain bytes it is empty.
    pub fn layout(&self) -> &Layout {
        match self.reduces() {
            true => &self.bucket.scatter,
            false => &self.bucket.gather,
        }
    }

    /// The matrices whose columns a reduction scales. The [layout](Self::layout) refers to them.
    pub fn column_scales(&self) -> Option<&ColumnScales> {
        self.reduces().then(|| &*self.bucket.columns)
    }

    /// Whether any rank keeps residuals for this collective.
    pub fn has_error_feedback(&self) -> bool {
        self.reduces() && self.bucket.has_error_feedback()
    }

    /// Whether the collective sums values. An all-gather and a broadcast only move them.
    pub(super) fn reduces(&self) -> bool {
        matches!(
            self.collective,
            Collective::AllReduce | Collective::ReduceScatter
        )
    }

    pub(super) fn root(&self) -> Option<usize> {
        match self.collective {
            Collective::Broadcast { root } => Some(root),
            _ => None,
        }
    }

    /// A number above zero for the kind of call.
    pub(super) fn call(&self) -> u8 {
        let collective = match self.collective {
            Collective::AllReduce => 1,
            Collective::ReduceScatter => 2,
            Collective::AllGather => 3,
            Collective::Broadcast { .. } => 4,
        };
        collective + 8 * u8::from(self.byte_ends.is_some())
    }

    /// Cuts the whole bucket into `count` pieces, and returns piece `index`.
    pub(super) fn piece(&self, index: usize, count: usize) -> Range<usize> {
        match self.byte_ends {
            Some(_) => piece_of_bytes(0..self.len(), index, count),
            None => self.bucket.piece(index, count),
        }
    }

    /// Cuts a stripe into one piece for each chunk, and returns one of them.
    pub(super) fn piece_of_stripe(
        &self,
        (stripe, stripes): (usize, usize),
        (chunk, chunks): (usize, usize),
    ) -> Range<usize> {
        match (&self.byte_ends, self.root()) {
            (Some(ends), None) => {
                let start = stripe.checked_sub(1).map_or(0, |before| ends[before]);
                piece_of_bytes(start..ends[stripe], chunk, chunks)
            }
            _ => self.piece(stripe * chunks + chunk, stripes * chunks),
        }
    }

    pub(super) fn load(&self, stripes: usize) -> Load {
        if self.byte_ends.is_some() {
            let lens = (0..stripes).map(|each| self.piece_of_stripe((each, stripes), (0, 1)).len());
            let stripe_bytes = lens.max().unwrap_or(0);
            return Load {
                len: self.len() / 2,
                stripe_len: stripe_bytes / 2,
                stripe_bytes,
            };
        }
        let packed = [&self.bucket.scatter, &self.bucket.gather].map(Layout::packed_len);
        Load {
            len: self.len(),
            stripe_len: self.len() / stripes,
            stripe_bytes: packed[0].max(packed[1]) / stripes,
        }
    }
}

fn piece_of_bytes(bytes: Range<usize>, index: usize, count: usize) -> Range<usize> {
    let units = bytes.len().div_ceil(BYTES_IN_A_UNIT) as u128;
    let cut = |index: usize| {
        let before = (units * index as u128 / count as u128) as usize * BYTES_IN_A_UNIT;
        bytes.start + before.min(bytes.len())
    };
    cut(index)..cut(index + 1)
}
