//! The algorithms: who owns which values, and which phases a chunk goes through.
//!
//! A bucket is cut into one stripe for each owner, and each stripe into one piece for each chunk.
//! The flat algorithms are the two-level ones with teams of one rank.

use std::ops::Range;

use super::chunk::{Chunk, Phase, Pieces};
use super::topology::Teams;
use super::{Collective, Recipe, Topology};
use crate::bucket::Bucket;
use crate::coding::{self, Buffer, Seed, Slots, Terms, Values};
use crate::{Levels, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    /// Teams send each stripe to its owner, who packs the mean for all.
    AllReduce,
    /// Two teams swap their packed values, and every rank sums both.
    Swap,
    ReduceScatter,
    AllGather,
}

/// One rank's view of a collective.
pub(super) struct Division<'a> {
    pub(super) algorithm: Algorithm,
    pub(super) bucket: &'a Bucket,
    pub(super) teams: Teams,
    pub(super) rank: usize,
    /// The rank that owns each stripe. A swap lists only the first team's ranks, and the ranks in
    /// the same seats of the second team take the same stripes.
    owners: Vec<usize>,
    pub(super) chunks: usize,
    /// How the pieces are laid out in the bucket. If true, each stripe is consecutive values. If
    /// false, each chunk is.
    keeps_stripes: bool,
    pub(super) input: Values,
    pub(super) output: Values,
    /// The values that this rank's two residuals hold: the sender's, and then the owner's.
    pub(super) residuals: [Values; 2],
}

impl<'a> Division<'a> {
    pub(super) fn new(recipe: &'a Recipe, topology: &Topology, rank: usize) -> Self {
        let (bucket, teams) = (&*recipe.bucket, Teams::new(topology, recipe.levels));
        // A swap sends everything with the first stage's codec. If the second stage's codec is
        // narrower, the usual all-reduce sends fewer bytes.
        let swaps = recipe.levels == Levels::Auto && teams.count() == 2 && !bucket.narrows;
        let (algorithm, owners) = match recipe.collective {
            Collective::AllReduce if swaps => (
                Algorithm::Swap,
                teams.members[0][..teams.common_seats()].to_vec(),
            ),
            Collective::AllReduce => {
                let in_seat = |seat| teams.members.iter().map(move |team| team[seat]);
                (
                    Algorithm::AllReduce,
                    (0..teams.common_seats()).flat_map(in_seat).collect(),
                )
            }
            Collective::ReduceScatter => {
                (Algorithm::ReduceScatter, (0..topology.ranks()).collect())
            }
            Collective::AllGather => (Algorithm::AllGather, (0..topology.ranks()).collect()),
        };

        let feedback = recipe.has_error_feedback();
        let stripes = |is_held: &dyn Fn(usize) -> bool| -> Vec<Range<usize>> {
            let held = (0..owners.len()).filter(|&stripe| is_held(owners[stripe]));
            held.map(|stripe| bucket.piece(stripe, owners.len()))
                .collect()
        };
        let (whole, own) = (
            Vec::from_iter(Some(0..bucket.len())),
            stripes(&|owner| owner == rank),
        );
        let relayed = stripes(&|owner| feedback && teams.relay(teams.of(rank), owner) == rank);
        let recoded =
            stripes(&|owner| feedback && algorithm == Algorithm::AllReduce && owner == rank);
        let (input, output) = match algorithm {
            Algorithm::AllReduce | Algorithm::Swap => (whole.clone(), whole),
            Algorithm::ReduceScatter => (whole, own),
            Algorithm::AllGather => (own, whole),
        };
        Self {
            algorithm,
            bucket,
            rank,
            chunks: recipe.pace.chunks(bucket, owners.len()),
            // A reduce-scatter and an all-gather show their stripes to the caller, and saved
            // residuals are laid out by stripe, so stripes must stay consecutive for those.
            // Otherwise it does not matter who owns a value, and a consecutive chunk needs only one
            // kernel launch.
            keeps_stripes: feedback || recipe.collective != Collective::AllReduce,
            input: Values::new(Buffer::Input, bucket.element, input),
            output: Values::new(Buffer::Output, bucket.element, output),
            residuals: [
                Values::new(Buffer::SenderResidual, bucket.wide, relayed),
                Values::new(Buffer::OwnerResidual, bucket.wide, recoded),
            ],
            teams,
            owners,
        }
    }

    /// Lists the phases of one chunk. Every rank gets the same number of phases, and none for a
    /// chunk without values.
    pub(super) fn phases(&self, index: usize) -> Result<Vec<Phase>> {
        let stripes = self.owners.len();
        let piece = |stripe| {
            let place = match self.keeps_stripes {
                true => stripe * self.chunks + index,
                false => index * stripes + stripe,
            };
            self.bucket.piece(place, stripes * self.chunks)
        };
        let pieces = Pieces {
            values: (0..stripes).map(piece).collect(),
            owners: &self.owners,
        };
        if pieces.values.iter().all(Range::is_empty) {
            return Ok(Vec::new());
        }
        let mut chunk = Chunk::new(&self.teams, self.rank, index);
        match self.algorithm {
            Algorithm::AllReduce => self.all_reduce(&mut chunk, &pieces),
            Algorithm::Swap => self.swap(&mut chunk, &pieces),
            Algorithm::ReduceScatter => self.reduce_scatter(&mut chunk, &pieces),
            Algorithm::AllGather => self.all_gather(&mut chunk, &pieces),
        }?;
        Ok(chunk.finish())
    }

    fn all_reduce(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>) -> Result<()> {
        let sent = Slots::new(self.bucket, &self.bucket.scatter, &pieces.values)?;
        let means = Slots::new(self.bucket, &self.bucket.gather, &pieces.values)?;
        let sum = chunk.sum_inside_team(self.bucket, pieces, &self.input)?;
        let received = chunk.send_to_owners(sent, pieces, &sum, &self.residuals[0])?;
        let gathered = chunk.scratch("gathered");
        if let Some(slot) = pieces.slot_of(self.rank) {
            let own = &pieces.values[slot..=slot];
            chunk.code(coding::recode(
                [&sent.runs(own)?, &means.runs(own)?],
                Terms::of_senders(self.teams.count()),
                &received,
                &self.residuals[1],
                &gathered.at(slot * means.stride, means.stride),
            ));
        }
        let all = chunk.spread(gathered, pieces.owners, means.stride);
        let runs = means.runs(&pieces.values)?;
        chunk.code(coding::decode(&runs, Terms::GATHERED, &all, &self.output));
        Ok(())
    }

    fn swap(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>) -> Result<()> {
        let slots = Slots::new(self.bucket, &self.bucket.scatter, &pieces.values)?;
        let sum = chunk.sum_inside_team(self.bucket, pieces, &self.input)?;
        // The buffer `both` holds the first team's pieces and then the second team's. Those two
        // halves are the inputs that the decode sums.
        let seats = pieces.owners.len();
        let senders = self.teams.members.iter().flat_map(|team| &team[..seats]);
        let (senders, both): (Vec<_>, _) = (senders.copied().collect(), chunk.scratch("both"));
        if let Some(slot) = senders.iter().position(|&sender| sender == self.rank) {
            chunk.code(coding::encode(
                &slots.runs(&pieces.values[slot % seats..][..1])?,
                Seed::Sender(self.teams.of(self.rank)),
                &sum,
                Some(&self.residuals[0]),
                &both.at(slot * slots.stride, slots.stride),
            ));
        }
        let (all, runs) = (
            chunk.spread(both, &senders, slots.stride),
            slots.runs(&pieces.values)?,
        );
        chunk.code(coding::decode(
            &runs,
            Terms::of_senders(2),
            &all,
            &self.output,
        ));
        Ok(())
    }

    fn reduce_scatter(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>) -> Result<()> {
        let slots = Slots::new(self.bucket, &self.bucket.scatter, &pieces.values)?;
        let sum = chunk.sum_inside_team(self.bucket, pieces, &self.input)?;
        let received = chunk.send_to_owners(slots, pieces, &sum, &self.residuals[0])?;
        let own = slots.runs(&pieces.values[self.rank..=self.rank])?;
        let terms = Terms::of_senders(self.teams.count());
        chunk.code(coding::decode(&own, terms, &received, &self.output));
        Ok(())
    }

    fn all_gather(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>) -> Result<()> {
        let slots = Slots::new(self.bucket, &self.bucket.gather, &pieces.values)?;
        let (gathered, own) = (
            chunk.scratch("gathered"),
            &pieces.values[self.rank..=self.rank],
        );
        let slot = gathered.at(self.rank * slots.stride, slots.stride);
        chunk.code(coding::encode(
            &slots.runs(own)?,
            Seed::Gather,
            &self.input,
            None,
            &slot,
        ));
        let all = chunk.spread(gathered, pieces.owners, slots.stride);
        let runs = slots.runs(&pieces.values)?;
        chunk.code(coding::decode(&runs, Terms::GATHERED, &all, &self.output));
        Ok(())
    }
}
