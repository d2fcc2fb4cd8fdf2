//! What a reducer remembers between calls, and its saved form.
//!
//! That is five little-endian 64-bit words (the magic, a checksum of all that follows it, the
//! residuals' identity, the seed and the step), and then the residuals.

use std::ops::Range;

use quantize::Wide;

use super::block::Block;
use crate::schedule::{self, Collective, Processor, RawBytes, Recipe, Topology};
use crate::seed::hash;
use crate::{Error, Levels, Op, Result, Round};

/// The first bytes of a saved state, which also tell whether the run used `Levels::Flat` or `Auto`.
const FLAT: [u8; 8] = *b"GRADRED1";
const AUTO: [u8; 8] = *b"GRADRED2";
const HEADER: usize = 40;

pub(super) struct State {
    pub(super) round: Round,
    pub(super) levels: Levels,
    /// The all-reduce's two residuals, and then the reduce-scatter's own, if it has one.
    residuals: [Block; 3],
    /// Whether a reduce-scatter encodes the same values here as an all-reduce, and shares its residual.
    shares_sender: bool,
    /// A hash of all that gives the residuals their meaning, such as the tensors, the codecs and
    /// the rank, so that `restore` can refuse another reducer's. It is zero without error feedback.
    identity: u64,
}

/// What decides which residuals a rank has.
#[derive(Clone, Copy)]
pub(super) struct Position<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) topology: &'a Topology,
    pub(super) rank: usize,
    pub(super) processor: &'a Processor,
}

impl State {
    pub(super) fn zeroed(at: Position<'_>, levels: Levels, round: Round) -> Result<Self> {
        let [[sender, owner], [mut scatter_sender, _]] =
            [Collective::AllReduce, Collective::ReduceScatter].map(|collective| {
                let recipe = at.recipe.clone().levels(levels).collective(collective);
                schedule::residuals(&recipe, at.topology, at.rank)
            });
        let shares_sender = sender == scatter_sender;
        if shares_sender {
            scatter_sender.clear();
        }
        let (ranges, bucket) = ([sender, owner, scatter_sender], &at.recipe.bucket);

        let mut words = Vec::from(bucket.hashes);
        words.extend([at.rank, at.topology.ranks()].map(|number| number as u64));
        if levels == Levels::Auto {
            let ends = ranges
                .iter()
                .flatten()
                .flat_map(|range| [range.start, range.end]);
            words.extend(ends.map(|end| end as u64));
        }
        words.extend((at.recipe.op == Op::Sum).then_some(1));

        let block = |ranges: &[Range<usize>]| {
            let len: usize = ranges.iter().map(Range::len).sum();
            Block::zeroed(at.processor, len * bucket.wide.size())
        };
        Ok(Self {
            round,
            levels,
            residuals: [block(&ranges[0])?, block(&ranges[1])?, block(&ranges[2])?],
            shares_sender,
            identity: u64::from(bucket.has_error_feedback()) * hash(words),
        })
    }

    /// The sender's and the owner's residual of a collective.
    pub(super) fn residuals(&mut self, collective: Collective) -> [RawBytes; 2] {
        let [sender, owner, scatter_sender] = self.residuals.each_mut().map(Block::raw);
        match collective {
            Collective::AllReduce => [sender, owner],
            Collective::ReduceScatter if self.shares_sender => [sender, RawBytes::default()],
            Collective::ReduceScatter => [scatter_sender, RawBytes::default()],
            Collective::AllGather => Default::default(),
        }
    }

    pub(super) fn rescale<F: Wide>(&mut self, factor: f64) -> Result<()> {
        self.residuals.iter_mut().try_for_each(|block| {
            let mut values: Vec<F> = bytemuck::pod_collect_to_vec(&block.read(block.len())?);
            quantize::rescale_residual(&mut values, factor);
            block.write(bytemuck::cast_slice(&values))
        })
    }

    pub(super) fn save(&self) -> Result<Vec<u8>> {
        let magic = match self.levels {
            Levels::Flat => FLAT,
            Levels::Auto => AUTO,
        };
        let words = [0, self.identity, self.round.seed, self.round.step].map(u64::to_le_bytes);
        let mut saved = [&magic, words.as_flattened()].concat();
        for block in &self.residuals {
            saved.extend(block.read(block.len())?);
        }
        let sum = checksum(&saved[16..]);
        saved[8..16].copy_from_slice(&sum.to_le_bytes());
        Ok(saved)
    }

    pub(super) fn restore(at: Position<'_>, saved: &[u8]) -> Result<Self> {
        let refuse = |reason| Err(Error::State { reason });
        let &[magic @ (FLAT | AUTO), sum, identity, seed, step, ..] = saved.as_chunks().0 else {
            return refuse("it is not a reducer's state, or is from a later version");
        };
        let [sum, identity, seed, step] = [sum, identity, seed, step].map(u64::from_le_bytes);
        if sum != checksum(&saved[16..]) {
            return refuse("it is damaged or cut short");
        }
        let levels = if magic == FLAT {
            Levels::Flat
        } else {
            at.recipe.levels
        };
        let (mut state, mut rest) = (
            Self::zeroed(at, levels, Round::new(seed, step))?,
            &saved[HEADER..],
        );
        if identity != state.identity || rest.len() != state.residuals.iter().map(Block::len).sum()
        {
            return refuse(
                "it was saved by another rank, or for other tensors, codecs, ranks or hosts",
            );
        }
        for block in &mut state.residuals {
            let (own, others) = rest.split_at(block.len());
            block.write(own)?;
            rest = others;
        }
        Ok(state)
    }
}

fn checksum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    hash(words.chain(rest.iter().map(|&byte| byte.into())))
}
