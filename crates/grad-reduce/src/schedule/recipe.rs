//! All that a schedule is made from, apart from where the ranks are.

use std::sync::Arc;

use quantize::{Element, Layout};

use super::vote::CALL_FACTS;
use super::{Host, Vote};
use crate::bucket::Bucket;
use crate::seed::hash;
use crate::{Levels, Op, Policy, Result, Round, Tensor};

/// What the ranks do together. A rank's stripe is that of [`Plan::stripe`](crate::Plan::stripe).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Each rank gives a bucket, and all get the same reduced bucket.
    #[default]
    AllReduce,
    /// Each rank gives a bucket, and gets its own stripe of the reduced bucket.
    ReduceScatter,
    /// Each rank gives its stripe, and all get the same bucket. The stripes are packed with the
    /// policy's gather codec, and without error feedback.
    AllGather,
}

/// How finely an engine wants a collective cut into chunks. It changes no result.
///
/// The strictest limit decides, but a message always carries about 4,096 values or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Pace {
    pub(crate) depth: usize,
    message_bytes: usize,
    message_len: usize,
    chunk_len: usize,
}

impl Pace {
    /// Keeps up to `depth` exchanges in flight, from 1 to 64, and sets no limit to a chunk's size.
    pub fn new(depth: usize) -> Self {
        Self {
            depth: depth.clamp(1, 64),
            message_bytes: usize::MAX,
            message_len: usize::MAX,
            chunk_len: usize::MAX,
        }
    }

    /// Keeps a packed message to about this many bytes.
    pub fn message_bytes(self, message_bytes: usize) -> Self {
        Self {
            message_bytes,
            ..self
        }
    }

    /// Keeps a packed message to about this many values.
    pub fn message_len(self, message_len: usize) -> Self {
        Self {
            message_len,
            ..self
        }
    }

    /// Keeps a chunk to about this many values, which bounds the scratch memory.
    pub fn chunk_len(self, chunk_len: usize) -> Self {
        Self { chunk_len, ..self }
    }

    /// The number of chunks for a bucket that is cut into this many stripes.
    pub(super) fn chunks(&self, bucket: &Bucket, stripes: usize) -> usize {
        let stripe_len = bucket.len() / stripes;
        let stripe_bytes = bucket.scatter.packed_len().max(bucket.gather.packed_len()) / stripes;
        let wanted = (stripe_bytes.div_ceil(self.message_bytes.max(1)))
            .max(stripe_len.div_ceil(self.message_len.max(1)))
            .max(bucket.len().div_ceil(self.chunk_len.max(1)));
        wanted.min(stripe_len.div_ceil(4096)).max(1)
    }
}

/// One collective on one bucket. Every rank must have the same, and cloning is cheap.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recipe {
    pub(crate) bucket: Arc<Bucket>,
    pub(super) collective: Collective,
    pub(crate) op: Op,
    pub(crate) levels: Levels,
    pub(super) pace: Pace,
}

impl Recipe {
    /// An all-reduce to the mean, in one chunk, of tensors that lie back to back.
    ///
    /// # Errors
    /// If a size overflows, or a tensor's codecs don't suit `T` or each other.
    pub fn new<T: Element>(policy: &Policy, tensors: &[Tensor]) -> Result<Self> {
        Ok(Self {
            bucket: Bucket::new::<T>(policy, tensors)?.into(),
            collective: Collective::default(),
            op: Op::default(),
            levels: Levels::default(),
            pace: Pace::new(1),
        })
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

    /// How the bucket's values are packed when they first leave a rank.
    pub fn layout(&self) -> &Layout {
        match self.collective {
            Collective::AllReduce | Collective::ReduceScatter => &self.bucket.scatter,
            Collective::AllGather => &self.bucket.gather,
        }
    }

    /// Whether any rank keeps residuals for this collective.
    pub fn has_error_feedback(&self) -> bool {
        self.collective != Collective::AllGather && self.bucket.has_error_feedback()
    }

    /// What a rank on `host` tells the others before it runs this recipe in this round.
    ///
    /// `facts` are other numbers that must be equal on all ranks, each with its name for the error.
    ///
    /// # Errors
    /// If there are more than eight facts.
    pub fn vote(&self, round: Round, host: Host, facts: &[(&str, u64)]) -> Result<Vote> {
        let pace = self.pace;
        let limits = [
            pace.depth,
            pace.message_bytes,
            pace.message_len,
            pace.chunk_len,
        ];
        let cuts = hash(limits.map(|limit| limit as u64));
        let own: [_; CALL_FACTS] = [
            ("which collective this is", self.collective as u64),
            ("the op", self.op as u64),
            (
                "the levels, which a saved state also sets",
                self.levels as u64,
            ),
        ];
        Vote::new(
            self.bucket.fingerprint(cuts, round),
            host,
            &[&own, facts].concat(),
        )
    }
}
