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

/// The codecs of tensors that name none of their own. The default is `rot4` at both stages.
///
/// ```
/// use grad_reduce::{Codec, Policy};
/// // The noise of the first stage is averaged over ranks; that of the second is not.
/// let policy = Policy::new(Codec::Rot2).gather_codec(Codec::Rot4);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Policy {
    scatter: Codec,
    gather: Codec,
    exact_below: usize,
    feedback: Option<bool>,
    pub(crate) row_scales: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self::new(Codec::default())
    }
}

impl Policy {
    /// Uses `codec` at both stages.
    pub fn new(codec: Codec) -> Self {
        Self {
            scatter: codec,
            gather: codec,
            exact_below: 4096,
            feedback: None,
            row_scales: false,
        }
    }

    /// Uses another codec of the same family for the mean, at the second stage.
    pub fn gather_codec(self, gather: Codec) -> Self {
        Self { gather, ..self }
    }

    /// Sends tensors of fewer values than this exactly. The default is 4,096.
    pub fn exact_below(self, exact_below: usize) -> Self {
        Self {
            exact_below,
            ..self
        }
    }

    /// Turns error feedback on or off for all tensors. By default only CNTK's codecs have it.
    pub fn error_feedback(self, error_feedback: bool) -> Self {
        Self {
            feedback: Some(error_feedback),
            ..self
        }
    }

    /// Scales each row of a matrix before a rotated codec packs it, so that a row's error is in
    /// proportion to that row, and a row of zeros stays zero. It is off by default.
    ///
    /// A row is all axes but the first, if that makes 8 values or more. Rows of 150 values or more
    /// cost under 2% more bytes at 4 bits; see [`quantize::LayoutBuilder::tensor_by_rows`].
    pub fn row_scales(self, row_scales: bool) -> Self {
        Self { row_scales, ..self }
    }

    /// The tensor's codecs at the two stages.
    pub(crate) fn codecs(&self, tensor: &Tensor) -> [Codec; 2] {
        let [scatter, gather] = match tensor.codec {
            Some(codec) => [codec; 2],
            None if tensor.len() < self.exact_below => [Codec::Exact; 2],
            None => [self.scatter, self.gather],
        };
        [scatter, tensor.gather.unwrap_or(gather)]
    }

    /// Whether the mean has fewer bits than the gradients.
    pub(crate) fn narrows(&self) -> bool {
        self.gather.bits() < self.scatter.bits()
    }

    /// `None` if it makes no difference, as the codec loses nothing.
    pub(crate) fn wants_feedback(&self, tensor: &Tensor, codec: Codec) -> Option<bool> {
        let chosen = tensor.feedback.or(self.feedback);
        (codec != Codec::Exact).then(|| chosen.unwrap_or(codec.is_cntk()))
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
    codec: Option<Codec>,
    gather: Option<Codec>,
    feedback: Option<bool>,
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

    /// Saturates, so that the layout refuses a size that overflows.
    pub(crate) fn len(&self) -> usize {
        let product = |len: usize, &axis| len.saturating_mul(axis);
        self.shape.iter().fold(1, product)
    }
}
