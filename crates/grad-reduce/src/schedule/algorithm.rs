//! The algorithms: who owns which values, and which phases a chunk goes through.
//!
//! A bucket is cut into one stripe for each owner, and each stripe into one piece for each chunk.
//! The flat algorithms are the two-level ones with teams of one rank.

use std::ops::Range;

use super::chunk::{Chunk, Phase, Pieces, Shelf};
use super::columns::Own;
use super::parcels::Parcels;
use super::topology::Teams;
use super::{Collective, Recipe, Topology};
use crate::bucket::Bucket;
use crate::coding::{self, Buffer, Seed, Slots, Terms, Values};
use crate::error::check_rank;
use crate::{Error, Levels, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    /// Teams send each stripe to its owner, who packs the mean for all.
    AllReduce,
    /// Two teams swap their packed values, and every rank sums both.
    Swap,
    ReduceScatter,
    AllGather,
    /// The root hands each stripe to its owner, and the owners gather them.
    Broadcast {
        root: usize,
    },
}

/// Cuts a bucket into a number of pieces, and gives the piece with an index: `cut(index, count)`.
pub(crate) type Cut<'a> = &'a dyn Fn(usize, usize) -> Range<usize>;

/// One rank's view of a collective.
pub(super) struct Division<'a> {
    pub(super) algorithm: Algorithm,
    recipe: &'a Recipe,
    bucket: &'a Bucket,
    pub(super) teams: Teams,
    pub(super) rank: usize,
    /// The rank that owns each stripe.
    ///
    /// A swap lists only the first team's ranks. The second team's rank in the same seat takes the
    /// same stripe. In an all-gather rank `i` always owns stripe `i`, and this list gives the order of
    /// the ranks' slots in a buffer.
    owners: Vec<usize>,
    pub(super) chunks: usize,
    pub(super) input: Values,
    pub(super) output: Values,
    /// The values that this rank's two residuals hold: the sender's, and then the owner's.
    pub(super) residuals: [Values; 2],
    pub(super) stripe: Range<usize>,
}

impl<'a> Division<'a> {
    pub(super) fn new(recipe: &'a Recipe, topology: &Topology, rank: usize) -> Result<Self> {
        let stripe = recipe.stripe(rank, topology.ranks())?;
        if recipe.reduces() && recipe.byte_ends.is_some() {
            return Err(Error::engine("reduce plain bytes", "they are no numbers"));
        }
        let (bucket, teams) = (&*recipe.bucket, Teams::new(topology, recipe.levels));
        // A swap sends everything with the first stage's codec. If the second stage's codec is
        // narrower, the usual all-reduce sends fewer bytes.
        let swaps = recipe.levels == Levels::Auto && teams.count() == 2 && !bucket.narrows;
        let (algorithm, owners) = match recipe.collective {
            Collective::AllReduce if swaps => (
                Algorithm::Swap,
                teams.members[0][..teams.common_seats()].to_vec(),
            ),
            Collective::AllReduce => (Algorithm::AllReduce, teams.by_seat(teams.common_seats())),
            Collective::ReduceScatter => {
                (Algorithm::ReduceScatter, (0..topology.ranks()).collect())
            }
            // In this order, the slots that one rank relays follow each other, and are one message.
            Collective::AllGather => (Algorithm::AllGather, teams.by_seat(usize::MAX)),
            Collective::Broadcast { root } => {
                check_rank(root, topology.ranks())?;
                let owners = teams.by_seat(teams.common_seats());
                (Algorithm::Broadcast { root }, owners)
            }
        };

        let whole = 0..recipe.len();
        let (input, output) = match algorithm {
            Algorithm::AllReduce | Algorithm::Swap => (whole.clone(), whole),
            Algorithm::ReduceScatter => (whole, stripe.clone()),
            Algorithm::AllGather => (stripe.clone(), whole),
            Algorithm::Broadcast { .. } => (whole.clone(), whole),
        };
        let given = |buffer, held| {
            let values = Values::new(buffer, bucket.element, [held]);
            match recipe.byte_ends {
                Some(_) => values.of_bytes(),
                None => values,
            }
        };
        let residual = |buffer| Values::new(buffer, bucket.wide, []);
        let mut division = Self {
            algorithm,
            recipe,
            bucket,
            rank,
            chunks: (recipe.pace).chunks(recipe.load(owners.len()), teams.have_two_levels()),
            input: given(Buffer::Input, input),
            output: given(Buffer::Output, output),
            residuals: [Buffer::SenderResidual, Buffer::OwnerResidual].map(residual),
            stripe,
            teams,
            owners,
        };
        let held = division.residual_ranges(&|index, count| bucket.piece(index, count));
        for (residual, held) in division.residuals.iter_mut().zip(held) {
            residual.held = held;
        }
        Ok(division)
    }

    /// The values that this rank's two residuals hold, if `cut` cuts the bucket into stripes.
    pub(super) fn residual_ranges(&self, cut: Cut<'_>) -> [Vec<Range<usize>>; 2] {
        let (owners, team) = (&self.owners, self.teams.of(self.rank));
        let stripes = |is_held: &dyn Fn(usize) -> bool| {
            let all = (0..owners.len()).filter(|_| self.recipe.has_error_feedback());
            let held = all.filter(|&stripe| is_held(owners[stripe]));
            coding::joined(held.map(|stripe| cut(stripe, owners.len())))
        };
        [
            stripes(&|owner| self.teams.relay(team, owner) == self.rank),
            stripes(&|owner| self.algorithm == Algorithm::AllReduce && owner == self.rank),
        ]
    }

    /// Set if each rank keeps its own column scales, so that the ranks need not agree on them.
    pub(super) fn own_columns(&self) -> Option<Own<'a>> {
        let is_a_pair = self.teams.count() == 2 && !self.teams.have_two_levels();
        let has_one_stage = matches!(self.algorithm, Algorithm::Swap | Algorithm::ReduceScatter);
        let own = Own(&self.bucket.columns);
        (is_a_pair && has_one_stage && own.levels_len() > 0).then_some(own)
    }

    /// Lists the phases of one chunk. Every rank gets the same number of phases, and a chunk without
    /// values has none. `is_first` is true if no earlier chunk had values.
    pub(super) fn phases(&self, index: usize, is_first: bool) -> Result<Vec<Phase>> {
        let (recipe, stripes, chunks) = (self.recipe, self.owners.len(), self.chunks);
        let of_stripe = |stripe| recipe.piece_of_stripe((stripe, stripes), (index, chunks));
        // A reduce-scatter and an all-gather show their stripes to the caller, and residuals are
        // laid out by stripe, so stripes must stay consecutive for those. Otherwise it does not
        // matter who owns a value, and a consecutive chunk needs only one kernel launch.
        let piece = |slot: usize| match self.algorithm {
            Algorithm::AllGather => of_stripe(self.owners[slot]),
            Algorithm::ReduceScatter => of_stripe(slot),
            _ if recipe.has_error_feedback() => of_stripe(slot),
            _ => recipe.piece(index * stripes + slot, stripes * chunks),
        };
        let pieces = Pieces {
            values: (0..stripes).map(piece).collect(),
            owners: &self.owners,
        };
        if pieces.values.iter().all(Range::is_empty) {
            return Ok(Vec::new());
        }
        let mut chunk = Chunk::new(&self.teams, self.rank, index);
        let carried = self.own_columns().filter(|_| is_first);
        match self.algorithm {
            Algorithm::AllReduce => self.all_reduce(&mut chunk, &pieces),
            Algorithm::Swap => self.swap(&mut chunk, &pieces, carried),
            Algorithm::ReduceScatter => self.reduce_scatter(&mut chunk, &pieces, carried),
            Algorithm::AllGather => self.all_gather(&mut chunk, &pieces),
            Algorithm::Broadcast { root } => self.broadcast(&mut chunk, &pieces, root),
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
                [
                    &sent.runs(own, &self.input)?,
                    &means.runs(own, &self.input)?,
                ],
                Terms::of_senders(self.teams.count()),
                &received,
                &self.residuals[1],
                &gathered.slot(slot, means.stride),
            ));
        }
        let bounds = means.bounds(pieces.owners.len());
        let all = chunk.spread(Shelf(gathered, &bounds), pieces.owners, None);
        let runs = means.runs(&pieces.values, &self.output)?;
        chunk.code(coding::decode(&runs, Terms::GATHERED, &all, &self.output));
        Ok(())
    }

    /// The slots of the first encode. With `carried`, each has room for its sender's column levels.
    fn slots(&self, pieces: &Pieces<'_>, carried: Option<Own<'_>>) -> Result<Slots<'a>> {
        let mut slots = Slots::new(self.bucket, &self.bucket.scatter, &pieces.values)?;
        slots.stride += carried.map_or(0, Own::levels_len);
        Ok(slots)
    }

    /// The terms of the last decode's sum: one input from each team.
    fn terms(&self) -> Terms {
        Terms {
            table_for_each: self.own_columns().is_some(),
            ..Terms::of_senders(self.teams.count())
        }
    }

    fn swap(
        &self,
        chunk: &mut Chunk<'_>,
        pieces: &Pieces<'_>,
        carried: Option<Own<'_>>,
    ) -> Result<()> {
        let (slots, team) = (self.slots(pieces, carried)?, self.teams.of(self.rank));
        let sum = chunk.sum_inside_team(self.bucket, pieces, &self.input)?;
        // The buffer `both` holds the first team's pieces and then the second team's. Those two
        // halves are the inputs that the decode sums.
        let seats = pieces.owners.len();
        let senders = self.teams.members.iter().flat_map(|team| &team[..seats]);
        let (senders, both): (Vec<_>, _) = (senders.copied().collect(), chunk.scratch("both"));
        if let Some(slot) = senders.iter().position(|&sender| sender == self.rank) {
            let sent = both.slot(slot, slots.stride);
            chunk.code(
                carried
                    .into_iter()
                    .flat_map(|own| own.measure(&self.input, team, &sent)),
            );
            chunk.code(coding::encode(
                &slots.runs(&pieces.values[slot % seats..][..1], &sum)?,
                Seed::Sender(team),
                &sum,
                Some(&self.residuals[0]),
                &sent,
            ));
        }
        let all = chunk.spread(Shelf(both, &slots.bounds(senders.len())), &senders, None);
        chunk.code(carried.map(|own| own.expand(1 - team, &both.slot(1 - team, slots.stride))));
        let runs = slots.runs(&pieces.values, &self.output)?;
        chunk.code(coding::decode(&runs, self.terms(), &all, &self.output));
        Ok(())
    }

    fn reduce_scatter(
        &self,
        chunk: &mut Chunk<'_>,
        pieces: &Pieces<'_>,
        carried: Option<Own<'_>>,
    ) -> Result<()> {
        let (slots, team) = (self.slots(pieces, carried)?, self.teams.of(self.rank));
        let sum = chunk.sum_inside_team(self.bucket, pieces, &self.input)?;
        let of_other = |buffer: Buffer| buffer.slot(1 - team, slots.stride);
        if let Some(own) = carried {
            chunk.code(own.measure(&self.input, team, &of_other(chunk.sent())));
        }
        let received = chunk.send_to_owners(slots, pieces, &sum, &self.residuals[0])?;
        chunk.code(carried.map(|own| own.expand(1 - team, &of_other(received.buffer))));
        let runs = slots.runs(&pieces.values[self.rank..=self.rank], &self.output)?;
        chunk.code(coding::decode(&runs, self.terms(), &received, &self.output));
        Ok(())
    }

    fn all_gather(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>) -> Result<()> {
        let parcels = Parcels::new(self.recipe, &pieces.values)?;
        let gathered = chunk.scratch("gathered");
        if let Some(slot) = pieces.slot_of(self.rank) {
            chunk.code(parcels.pack(slot..slot + 1, &self.input, gathered)?);
        }
        chunk.spread(Shelf(gathered, &parcels.bounds), pieces.owners, None);
        chunk.code(parcels.unpack(gathered, &self.output)?);
        Ok(())
    }

    fn broadcast(&self, chunk: &mut Chunk<'_>, pieces: &Pieces<'_>, root: usize) -> Result<()> {
        let parcels = Parcels::new(self.recipe, &pieces.values)?;
        let gathered = chunk.scratch("gathered");
        if self.rank == root {
            chunk.code(parcels.pack(0..pieces.owners.len(), &self.input, gathered)?);
        }
        let slots = Shelf(gathered, &parcels.bounds);
        chunk.hand_out(root, slots, pieces.owners);
        chunk.spread(slots, pieces.owners, Some(self.teams.of(root)));
        chunk.code(parcels.unpack(gathered, &self.output)?);
        Ok(())
    }
}
