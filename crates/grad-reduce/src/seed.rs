//! The seeds of the rotated codecs, which every rank derives for itself.

use quantize::SEEDS_IN_A_STEP;

/// Which all-reduce of a run this is. All ranks must use the same one, and a new one each step,
/// since rotated errors average out only over different seeds.
///
/// The buckets of one step can share a round if their tensors have different
/// [keys](crate::Tensor::key).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Round {
    pub(crate) seed: u64,
    pub(crate) step: u64,
}

impl Round {
    /// Step number `step` of the run with this seed.
    pub fn new(seed: u64, step: u64) -> Self {
        Self { seed, step }
    }

    /// The seed of the run.
    pub fn seed(self) -> u64 {
        self.seed
    }

    /// The number of the step.
    pub fn step(self) -> u64 {
        self.step
    }

    /// The seed with which sender `rank` encodes. The senders' seeds are consecutive, because a
    /// decode of several inputs takes input `i` to have the first seed plus `i`.
    pub(crate) fn scatter_seed(self, rank: usize) -> u64 {
        self.gather_seed().wrapping_add(1 + rank as u64)
    }

    /// The seed with which owners encode the mean. One seed serves all owners, because they encode
    /// different blocks, and a block's signs also depend on its number.
    ///
    /// Seeds grow evenly with the step, so that a GPU can count steps by itself. The codecs mix them.
    pub(crate) fn gather_seed(self) -> u64 {
        hash([self.seed]).wrapping_add(self.step.wrapping_mul(SEEDS_IN_A_STEP))
    }
}

/// Chains SplitMix64. Saved runs and mixed builds rely on these values, which rules out std's hasher.
pub(crate) fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |state: u64, word| {
        let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ word;
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    })
}

pub(crate) fn hash_text(text: &str) -> u64 {
    hash(text.bytes().map(u64::from))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_runs_steps_ranks_or_stages_share_a_seed() {
        let rounds = (0..8).flat_map(|seed| (0..100).map(move |step| Round::new(seed, step)));
        let seeds = rounds.flat_map(|round| {
            let scatter = (0..64).map(move |rank| round.scatter_seed(rank));
            scatter.chain([round.gather_seed()])
        });
        assert_eq!(seeds.collect::<HashSet<_>>().len(), 8 * 100 * 65);
    }
}
