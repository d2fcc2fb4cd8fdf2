//! Which codec each tensor gets, and the other choices that a user makes for a collective.

use quantize::Codec;

/// What a reduction gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The mean over ranks.
    #[default]
    Mean,
    /// The sum over ranks.
    Sum,
}

/// Whether a collective makes use of which ranks share a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Levels {
    /// Where there are several hosts, each sums its ranks' values without loss and sends one packed
    /// copy. Between exactly two hosts or ranks, values are encoded once and not twice.
    #[default]
    Auto,
    /// Every rank packs its own values, and the mean is packed again, wherever the ranks are.
    Flat,
}

/// What an optimizer does to the noise in a gradient, which decides how many bits that needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam, AdamW and SGD, which keep their loss with `rot4`.
    #[default]
    Adam,
    /// Muon with a momentum of 0.8 or more. It lifts the weak directions of its momentum, and a
    /// codec's noise with them. Error feedback cancels most of that noise, so `rot5` is enough.
    Muon,
    /// Any other, which gets `rot8`.
    Other,
}

/// How one tensor travels, as [`Policy::travel`] decides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Travel {
    /// The codec of a sender's values.
    pub codec: Codec,
    /// The codec of the mean on its way back, and of an all-gather.
    pub gather_codec: Codec,
    /// Whether what a reduction loses is added to the next one.
    pub error_feedback: bool,
}

const EXACT_BELOW: usize = 4096;

/// A smaller shard of a tensor would leave most of a block empty.
const SMALLEST_CODED_SHARD: usize = 256;

/// The codecs of tensors that name none of their own.
///
/// The default gives each tensor the codec that suits its [`Optimizer`], which is `rot4` unless
/// the tensor names one.
///
/// ```
/// use grad_reduce::{Codec, Policy};
/// // The noise of the first stage is averaged over ranks; that of the second is not.
/// let policy = Policy::new(Codec::Rot2).gather_codec(Codec::Rot4);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Policy {
    scatter: Option<Codec>,
    gather: Option<Codec>,
    exact_below: Option<usize>,
    feedback: Option<bool>,
    pub(crate) row_scales: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            scatter: None,
            gather: None,
            exact_below: None,
            feedback: None,
            row_scales: true,
        }
    }
}

impl Policy {
    /// Uses `codec` at both stages, whatever a tensor's optimizer is.
    pub fn new(codec: Codec) -> Self {
        Self {
            scatter: Some(codec),
            ..Self::default()
        }
    }

    /// Uses another codec of the same family for the mean, at the second stage.
    pub fn gather_codec(self, gather: Codec) -> Self {
        Self {
            gather: Some(gather),
            ..self
        }
    }

    /// Sends all tensors of fewer values than this exactly. By default that size is 4,096, but
    /// [`bundle`](Self::bundle) may join many smaller matrices into one.
    pub fn exact_below(self, exact_below: usize) -> Self {
        Self {
            exact_below: Some(exact_below),
            ..self
        }
    }

    /// Turns error feedback on or off for all tensors. By default CNTK's codecs have it, and the
    /// tensors of [`Optimizer::Muon`].
    pub fn error_feedback(self, error_feedback: bool) -> Self {
        Self {
            feedback: Some(error_feedback),
            ..self
        }
    }

    /// Whether the rows and the columns of a matrix are scaled before a rotated codec packs it, as they
    /// are by default. A strong row or column then drowns no other, and a row of zeros stays zero.
    ///
    /// A row is all axes but the first. At 4 bits, rows of 150 values or more cost under 2% more bytes,
    /// and the columns cost as much as one more row; see [`quantize::ColumnScales`].
    pub fn row_scales(self, row_scales: bool) -> Self {
        Self { row_scales, ..self }
    }

    /// Decides how a tensor travels.
    ///
    /// ```
    /// use grad_reduce::{Codec, Optimizer, Policy, Tensor};
    /// let travel = |tensor| Policy::default().travel(&tensor);
    /// assert_eq!(travel(Tensor::new(&[768])).codec, Codec::Exact);
    /// assert_eq!(travel(Tensor::new(&[768, 768])).codec, Codec::Rot4);
    /// assert!(travel(Tensor::new(&[768, 768]).optimizer(Optimizer::Muon)).error_feedback);
    /// ```
    pub fn travel(&self, tensor: &Tensor) -> Travel {
        if tensor.codec.is_none() && self.is_small(tensor) {
            return Travel {
                codec: Codec::Exact,
                gather_codec: tensor.gather.unwrap_or(Codec::Exact),
                error_feedback: false,
            };
        }
        self.travel_if_large(tensor)
    }

    pub(crate) fn travel_if_large(&self, tensor: &Tensor) -> Travel {
        let feedback = tensor.feedback.or(self.feedback);
        let (codec, gather, usually_feeds_back) = match (tensor.codec, self.scatter) {
            (Some(own), _) => (own, None, own.is_cntk()),
            (None, Some(named)) => (named, self.gather, named.is_cntk()),
            (None, None) => match tensor.optimizer {
                Optimizer::Adam => (Codec::default(), self.gather, false),
                Optimizer::Muon if feedback != Some(false) => (Codec::Rot5, None, true),
                Optimizer::Muon | Optimizer::Other => (Codec::Rot8, None, false),
            },
        };
        Travel {
            codec,
            gather_codec: tensor.gather.or(gather).unwrap_or(codec),
            error_feedback: codec != Codec::Exact && feedback.unwrap_or(usually_feeds_back),
        }
    }

    pub(crate) fn is_small(&self, tensor: &Tensor) -> bool {
        let least = self.exact_below.unwrap_or(EXACT_BELOW);
        match tensor.whole_len {
            Some(whole) => whole < least || tensor.len() < least.min(SMALLEST_CODED_SHARD),
            None => tensor.len() < least,
        }
    }

    /// Only row scales keep the matrices of a shared block from drowning each other.
    pub(crate) fn may_share_blocks(&self) -> bool {
        self.exact_below.is_none() && self.row_scales && self.scatter.is_none_or(Codec::is_rotated)
    }

    /// The tensor's codecs at the two stages.
    pub(crate) fn codecs(&self, tensor: &Tensor) -> [Codec; 2] {
        let travel = self.travel(tensor);
        [travel.codec, travel.gather_codec]
    }

    /// Whether the mean has fewer bits than the gradients.
    pub(crate) fn narrows(&self) -> bool {
        let scatter = self.scatter.unwrap_or_default();
        self.gather.unwrap_or(scatter).bits() < scatter.bits()
    }

    /// `None` if it makes no difference, as the codec loses nothing.
    pub(crate) fn wants_feedback(&self, tensor: &Tensor, codec: Codec) -> Option<bool> {
        (codec != Codec::Exact).then(|| self.travel(tensor).error_feedback)
    }
}

/// One tensor of a bucket, which is a buffer that holds tensors back to back.
///
/// ```
/// use grad_reduce::{Codec, Tensor};
/// let embedding = Tensor::new(&[50_257, 768]).codec(Codec::Rot8);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Tensor {
    pub(crate) shape: Vec<usize>,
    pub(crate) key: Option<u64>,
    pub(crate) codec: Option<Codec>,
    gather: Option<Codec>,
    feedback: Option<bool>,
    optimizer: Optimizer,
    whole_len: Option<usize>,
    pub(crate) matrix: Option<u64>,
    pub(crate) is_table: bool,
}

impl Tensor {
    /// A row-major tensor that follows the [`Policy`].
    ///
    /// CNTK's codecs take all axes but the first as a column. If that would hold under 64 or over
    /// 16,384 values, as for any vector, they take columns of 1,024 consecutive values instead.
    pub fn new(shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            key: None,
            codec: None,
            gather: None,
            feedback: None,
            optimizer: Optimizer::default(),
            whole_len: None,
            matrix: None,
            is_table: false,
        }
    }

    /// Tells which optimizer gets this gradient, so that a [`Policy`] that names no codec can
    /// choose one to suit.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer, ..self }
    }

    /// Tells that this is one shard of a tensor of so many values. That size then decides whether
    /// it is small enough to travel exactly, unless the shard has under 256 values.
    pub fn shard_of(self, whole_len: usize) -> Self {
        Self {
            whole_len: Some(whole_len),
            ..self
        }
    }

    /// Tells that the tensors of this shape and number in a bucket are shards of one matrix, cut
    /// between rows. They then share their column scales, which costs fewer bytes.
    pub fn matrix(self, number: u64) -> Self {
        Self {
            matrix: Some(number),
            ..self
        }
    }

    /// Tells that many rows of this matrix may be zero and must stay so, as an embedding's unused
    /// rows must. [`Policy::bundle`] then leaves it by itself.
    pub fn table(self) -> Self {
        Self {
            is_table: true,
            ..self
        }
    }

    /// Uses this codec at both stages, whatever the tensor's size.
    pub fn codec(self, codec: Codec) -> Self {
        Self {
            codec: Some(codec),
            ..self
        }
    }

    /// Uses another codec of the same family at the second stage.
    pub fn gather_codec(self, codec: Codec) -> Self {
        Self {
            gather: Some(codec),
            ..self
        }
    }

    /// Turns error feedback on or off for this tensor, whatever the [`Policy`] says.
    pub fn error_feedback(self, error_feedback: bool) -> Self {
        Self {
            feedback: Some(error_feedback),
            ..self
        }
    }

    /// Sets the number that its random signs are drawn for; by default, its index in the bucket.
    ///
    /// Given a key that is its own in the whole model, such as the parameter's index, a tensor's
    /// result does not depend on which bucket it is in, or where.
    pub fn key(self, key: u64) -> Self {
        Self {
            key: Some(key),
            ..self
        }
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Saturates, so that the layout refuses a size that overflows.
    pub(crate) fn len(&self) -> usize {
        let product = |len: usize, &axis| len.saturating_mul(axis);
        self.shape.iter().fold(1, product)
    }
}
