//! What a reducer remembers between calls.

use std::ops::Range;

use quantize::{Codec, ElementType, Wide};

use super::Setup;
use super::block::Block;
use super::saved::{Residual, Saved};
use super::wire::Wire;
use crate::schedule::{
    self, Buffers, Collective, Cut, Processor, RawBytes, Recipe, Schedule, Topology,
};
use crate::{Levels, Op, Policy, Result, Round, Tensor};

/// What decides which residuals a rank has.
#[derive(Clone, Copy)]
pub(super) struct Position<'a> {
    pub(super) setup: &'a Setup,
    pub(super) recipe: &'a Recipe,
    pub(super) topology: &'a Topology,
    pub(super) rank: usize,
}

impl Position<'_> {
    /// The values of the all-reduce's two residuals, and of the reduce-scatter's. The last has none
    /// if it would have those of the first, which then serves both collectives.
    pub(super) fn residual_ranges(
        self,
        levels: Levels,
        cut: Cut<'_>,
    ) -> Result<[Vec<Range<usize>>; 3]> {
        let of = |collective| {
            let recipe = self.recipe.clone().levels(levels).collective(collective);
            schedule::residuals(&recipe, self.topology, self.rank, cut)
        };
        let [sender, owner] = of(Collective::AllReduce)?;
        let [mut scatter_sender, _] = of(Collective::ReduceScatter)?;
        if sender == scatter_sender {
            scatter_sender.clear();
        }
        Ok([sender, owner, scatter_sender])
    }
}

pub(super) struct State {
    pub(super) round: Round,
    /// See [`Position::residual_ranges`].
    ranges: [Vec<Range<usize>>; 3],
    residuals: [Block; 3],
}

impl State {
    pub(super) fn zeroed(at: Position<'_>, processor: &Processor, round: Round) -> Result<Self> {
        let bucket = &at.recipe.bucket;
        let cut = |index, count| bucket.piece(index, count);
        let ranges = at.residual_ranges(at.recipe.levels, &cut)?;
        let block = |ranges: &[Range<usize>]| {
            let len: usize = ranges.iter().map(Range::len).sum();
            Block::zeroed(processor, len * bucket.wide.size())
        };
        Ok(Self {
            round,
            residuals: [block(&ranges[0])?, block(&ranges[1])?, block(&ranges[2])?],
            ranges,
        })
    }

    /// The memory of the sender's and the owner's residual of one of this reducer's schedules.
    pub(super) fn residuals(&mut self, schedule: &Schedule) -> [RawBytes; 2] {
        let [sender, owner, scatter_sender] = self.residuals.each_mut().map(Block::raw);
        let [sent, owned] = schedule.residuals();
        let sender = match sent {
            [] => RawBytes::default(),
            _ if sent == self.ranges[0] => sender,
            _ => scatter_sender,
        };
        [
            sender,
            if owned.is_empty() {
                RawBytes::default()
            } else {
                owner
            },
        ]
    }

    pub(super) fn rescale<F: Wide>(&mut self, factor: f64) -> Result<()> {
        self.residuals.iter_mut().try_for_each(|block| {
            let mut values: Vec<F> = bytemuck::pod_collect_to_vec(&block.read(block.len())?);
            quantize::rescale_residual(&mut values, factor);
            block.write(bytemuck::cast_slice(&values))
        })
    }

    pub(super) fn save(&self) -> Result<Saved> {
        let residual = |index: usize| -> Result<_> {
            let block = &self.residuals[index];
            Ok(Residual {
                ranges: self.ranges[index].clone(),
                bytes: block.read(block.len())?,
            })
        };
        Ok(Saved {
            round: self.round,
            residuals: [residual(0)?, residual(1)?, residual(2)?],
        })
    }

    /// Fills zeroed residuals from saved ones. All ranks call this together.
    pub(super) fn load(&mut self, saved: &Saved, at: Position<'_>, wire: &mut Wire) -> Result<()> {
        let mut pairs = saved.residuals.iter().zip(&self.ranges);
        let has_moved = pairs.any(|(saved, ranges)| saved.ranges != *ranges);
        if wire.poll(&[has_moved.into()])?.contains(&1) {
            return self.share_out(&owed(saved, at, wire)?, at);
        }
        let mut pairs = self.residuals.iter_mut().zip(&saved.residuals);
        pairs.try_for_each(|(block, saved)| block.write(&saved.bytes))
    }

    /// Gives each sender an equal share of what is owed, so that the next steps deliver it.
    fn share_out(&mut self, owed: &[f64], at: Position<'_>) -> Result<()> {
        let senders = at.topology.teams(at.recipe.levels) as f64;
        for index in [0, 2] {
            let held = self.ranges[index]
                .iter()
                .flat_map(|each| &owed[each.clone()]);
            let shares = held.map(|owed| owed / senders);
            let bytes: Vec<_> = match at.recipe.bucket.wide {
                ElementType::F64 => shares.flat_map(f64::to_le_bytes).collect(),
                _ => shares
                    .flat_map(|each| (each as f32).to_le_bytes())
                    .collect(),
            };
            self.residuals[index].write(&bytes)?;
        }
        Ok(())
    }
}

/// What all ranks' saved residuals still owe to the sum of each value, wherever they were kept.
fn owed(saved: &Saved, at: Position<'_>, wire: &mut Wire) -> Result<Vec<f64>> {
    // The owner's residual is what the result lost, which for a mean is the sum over the ranks' number.
    let owner_weight = match at.recipe.op {
        Op::Mean => at.topology.ranks() as f64,
        Op::Sum => 1.0,
    };
    let mut own = vec![0.0; at.recipe.len()];
    for (residual, weight) in saved.residuals.iter().zip([1.0, owner_weight, 1.0]) {
        let values = match at.recipe.bucket.wide {
            ElementType::F64 => bytemuck::pod_collect_to_vec(&residual.bytes),
            _ => (residual.bytes.as_chunks().0.iter())
                .map(|&word| f64::from(f32::from_le_bytes(word)))
                .collect(),
        };
        for (index, value) in residual.ranges.iter().cloned().flatten().zip(values) {
            own[index] += weight * value;
        }
    }
    let sum = Recipe::new::<f64>(&Policy::new(Codec::Exact), &[Tensor::new(&[own.len()])])?;
    let sum = Schedule::new(&sum.op(Op::Sum).pace(at.recipe.pace), at.topology, at.rank)?;
    let mut block = Block::zeroed(&wire.processor, size_of_val(&own[..]))?;
    block.write(bytemuck::cast_slice(&own))?;
    let buffers = Buffers {
        input: block.raw(),
        output: block.raw(),
        ..Buffers::default()
    };
    // SAFETY: the block is ours, and on a GPU it is read and freed on the stream that codes.
    unsafe { wire.run(&sum, saved.round, buffers) }?;
    let owed = bytemuck::pod_collect_to_vec(&block.read(block.len())?);
    wire.link.check().map(|()| owed)
}
