//! What can go wrong.

use std::time::Duration;

use quantize::Codec;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The rank is not in the group, or the group is empty or too large.
    #[error(
        "there is no rank {rank} in a group of {ranks}; a group has 1 to {} ranks",
        crate::MOST_RANKS
    )]
    #[non_exhaustive]
    Rank {
        /// The rank that was given.
        rank: usize,
        /// The size of the group.
        ranks: usize,
    },

    /// A tensor's two codecs cut it at different places.
    #[error(
        "tensor {tensor} cannot be scattered as {scatter} and gathered as {gather}: \
         both codecs must be of one family (rot, cntk or exact)"
    )]
    #[non_exhaustive]
    Families {
        /// The tensor's index.
        tensor: usize,
        /// The codec of the first stage.
        scatter: Codec,
        /// The codec of the second.
        gather: Codec,
    },

    /// A buffer has another length than the call needs.
    #[error("{what} has length {actual}, but the call needs {expected}")]
    #[non_exhaustive]
    Length {
        /// Which argument.
        what: &'static str,
        /// The length that the call needs.
        expected: usize,
        /// The length that was given.
        actual: usize,
    },

    /// The ranks have more bytes to gather than one of them allows. Every rank gets this error.
    #[error("the ranks have {total} bytes to gather, but the limit is {limit}")]
    #[non_exhaustive]
    Limit {
        /// The sum over ranks.
        total: u128,
        /// The lowest limit of any rank.
        limit: u64,
    },

    /// The ranks were not set up alike. Every rank gets this error.
    #[error("ranks 0 and {rank} disagree on {what}; set every rank up alike")]
    #[non_exhaustive]
    Disagreement {
        /// The first rank that differs from rank 0.
        rank: usize,
        /// What differs.
        what: String,
    },

    /// Another rank failed, or left the group.
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    Peer {
        /// That rank.
        rank: usize,
        /// What it reported.
        cause: String,
    },

    /// A collective did not end in time.
    #[error(
        "a collective did not end within {timeout:?}: a rank has died, is stuck, \
         or needs a longer timeout"
    )]
    #[non_exhaustive]
    Timeout {
        /// The limit.
        timeout: Duration,
    },

    /// An earlier call failed, and left the ranks out of step.
    #[error("the group cannot be used after an earlier error: {cause}")]
    #[non_exhaustive]
    Broken {
        /// That error.
        cause: String,
    },

    /// MPI, NCCL or the system refused something.
    #[error("failed to {operation}: {cause}")]
    #[non_exhaustive]
    Engine {
        /// What was being done.
        operation: &'static str,
        /// Why it failed.
        cause: String,
    },

    /// Saved state is damaged, or is not this reducer's.
    #[error("cannot restore the saved state: {reason}")]
    #[non_exhaustive]
    State {
        /// What is wrong with it.
        reason: &'static str,
    },

    /// A codec refused its arguments, or failed.
    #[error(transparent)]
    Codec(#[from] quantize::Error),

    /// The GPU or one of NVIDIA's libraries failed.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Device(#[from] gpu_device::Error),
}

impl Error {
    pub(crate) fn engine(operation: &'static str, cause: impl ToString) -> Self {
        let cause = cause.to_string();
        Self::Engine { operation, cause }
    }
}

pub(crate) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks && ranks <= crate::MOST_RANKS {
        Ok(())
    } else {
        Err(Error::Rank { rank, ranks })
    }
}

pub(crate) fn check_len(what: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual {
        Ok(())
    } else {
        Err(Error::Length {
            what,
            expected,
            actual,
        })
    }
}
