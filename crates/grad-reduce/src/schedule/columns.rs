//! How the ranks of a reduction learn each other's column scales.
//!
//! Usually the ranks agree on the scales before the first chunk. Each rank measures the columns of
//! its own values, and the measures are merged by the moves of an all-reduce. All ranks then divide
//! by the same factors. So the factors need not travel with the packed pieces, and do not depend on
//! how a bucket is cut.
//!
//! A measure is a *level* of 4 bits for each column, and a *table* holds the factors that the levels
//! stand for. Agreeing adds about one packed row to each matrix, or up to four in a reduce-scatter.

use std::ops::Range;
use std::sync::Arc;

use quantize::ColumnScales;

use super::Step;
use super::chunk::{Chunk, Phase, Shelf};
use super::exchange::{Among, Pattern, Transfer};
use super::topology::Teams;
use crate::coding::{Action, Buffer, Coding, Region, Values};

/// In a flat schedule with at most this many ranks, each rank sends its whole measure to all others.
/// That saves an exchange.
const MOST_DIRECT_RANKS: usize = 4;

/// The hosts of a grid all-gather their measures if those total at most the packed bucket's size
/// over this number. That takes one call. Merging the measures in slices sends fewer bytes, but also
/// takes a message for each host.
const MOST_GATHERED_SHARE: usize = 8;

/// The column scales of a group of two ranks, which send each chunk in a single exchange. Agreeing
/// would add another exchange, so each rank keeps its own scales, and appends its levels to the first
/// slot that it sends.
#[derive(Clone, Copy)]
pub(super) struct Own<'a>(pub(super) &'a Arc<ColumnScales>);

impl Own<'_> {
    pub(super) fn levels_len(self) -> usize {
        self.0.levels_len()
    }

    /// Where in scratch these senders' tables of factors lie.
    pub(super) fn tables(self, senders: Range<usize>) -> Region {
        let (name, chunk, len) = ("factors", 0, self.0.factors_len() * size_of::<f32>());
        Buffer::Scratch { name, chunk }.at(senders.start * len, senders.len() * len)
    }

    /// Writes this rank's levels into a slot that it will send, and makes its table.
    pub(super) fn measure(self, input: &Values, sender: usize, slot: &Region) -> [Coding; 2] {
        let measure = Action::Measure(input.element, self.0.clone());
        let values = input.buffer.at(0, input.bytes());
        let levels = Coding::new(measure, values, self.levels_in(slot));
        [levels, self.expand(sender, slot)]
    }

    /// Makes a sender's table from the levels in its slot.
    pub(super) fn expand(self, sender: usize, slot: &Region) -> Coding {
        let factors = Action::Factors(self.0.clone(), self.levels_len());
        let table = self.tables(sender..sender + 1);
        Coding::new(factors, self.levels_in(slot), table)
    }

    fn levels_in(self, slot: &Region) -> Region {
        let len = self.levels_len();
        slot.buffer.at(slot.bytes.end - len, len)
    }
}

/// Tells the codings where to find their column factors.
pub(super) fn give_tables(steps: &mut [Step], to_encode: &Region, to_decode: &Region) {
    for step in steps {
        let Step::Code(coding) = step else { continue };
        coding.columns = match coding.action {
            Action::Encode(..) | Action::Recode(..) => Some(to_encode.clone()),
            Action::Decode(..) => Some(to_decode.clone()),
            _ => None,
        };
    }
}

/// Lists the phases in which the ranks agree on column scales. Also returns the region in which those
/// phases leave the table of factors.
pub(super) fn agree(
    teams: &Teams,
    rank: usize,
    scales: &Arc<ColumnScales>,
    input: &Values,
    packed_len: usize,
) -> (Vec<Phase>, Region) {
    let (mut chunk, team, count) = (Chunk::new(teams, rank, 0), teams.of(rank), teams.count());
    let (members, seats) = (&teams.members[team], teams.common_seats());
    let seat = members[..seats].iter().position(|&member| member == rank);
    let is_direct = count
        <= if teams.have_two_levels() {
            2
        } else {
            MOST_DIRECT_RANKS
        };
    let gathers = !is_direct
        && teams.is_grid
        && teams.have_two_levels()
        && count * scales.levels_len() <= packed_len / MOST_GATHERED_SHARE;
    // The measure is cut into one share for each seat, and each seat merges its share over its team.
    // The teams then swap or gather whole shares if they can. Otherwise each share is cut into one
    // slice for each team, and each team merges its slice over all teams.
    let slices = if is_direct || gathers { 1 } else { count };
    let slice = scales.levels_len().div_ceil(seats * slices);
    let (share, stride) = (slices * slice, seats * slices * slice);
    let agreed = chunk.scratch("levels");
    let own = seat.map(|seat| match is_direct {
        true => agreed.at(team * stride + seat * share, share),
        false if gathers => chunk.scratch("teams' levels").at(team * share, share),
        false => chunk.scratch("team's levels").at(0, share),
    });

    let measured = match &own {
        Some(own) if members.len() == 1 => own.buffer.at(own.bytes.start, stride),
        _ => chunk.scratch("own levels").at(0, stride),
    };
    let measure = Action::Measure(input.element, scales.clone());
    let values = input.buffer.at(0, input.bytes());
    chunk.code([Coding::new(measure, values, measured.clone())]);
    if members.len() > 1 {
        let inside = Transfer::new(Among::ThisHost);
        let ends = [&members[..seats], &members[..]];
        scatter_and_merge(
            &mut chunk,
            inside,
            teams.is_grid,
            ends,
            &measured,
            own.clone(),
        );
    } else if teams.have_two_levels() {
        // All ranks must have the same number of phases.
        chunk.end_phase(vec![Transfer::new(Among::ThisHost)]);
    }

    let finish = |mut chunk: Chunk<'_>, all| {
        let table = (chunk.scratch("factors")).at(0, scales.factors_len() * size_of::<f32>());
        let factors = Action::Factors(scales.clone(), stride);
        chunk.code([Coding::new(factors, all, table.clone())]);
        (chunk.finish(), table)
    };
    if let (true, Some(seat), Some(own)) = (gathers, seat, &own) {
        gather_and_merge(&mut chunk, teams, seat, own, agreed);
        return finish(chunk, agreed.at(0, stride));
    }
    let holders = if is_direct {
        Vec::from_iter(
            teams
                .members
                .iter()
                .flat_map(|team| &team[..seats])
                .copied(),
        )
    } else {
        let between = chunk.between_teams();
        match seat.zip(own) {
            Some((seat, own)) => {
                let peers = Vec::from_iter(teams.members.iter().map(|team| team[seat]));
                let merged = Some(agreed.at((seat * count + team) * slice, slice));
                scatter_and_merge(
                    &mut chunk,
                    between,
                    teams.is_grid,
                    [&peers; 2],
                    &own,
                    merged,
                );
            }
            None => chunk.end_phase(vec![between]),
        }
        teams.by_seat(seats)
    };
    let bounds = Vec::from_iter((0..=holders.len()).map(|slot| slot * slice));
    let all = chunk.spread(Shelf(agreed, &bounds), &holders, None);
    finish(chunk, all)
}

/// Gathers this seat's share of the measure from all teams, merges those shares, and hands the result
/// round the team. `own` is this team's share, already at its place in the gathered buffer.
fn gather_and_merge(chunk: &mut Chunk<'_>, teams: &Teams, seat: usize, own: &Region, to: Buffer) {
    let (share, mut between) = (own.bytes.len(), chunk.between_teams());
    let members = &teams.members[own.bytes.start / share];
    let (rank, all) = (members[seat], own.buffer.at(0, teams.count() * share));
    for (team, others) in teams.members.iter().enumerate() {
        between.pass(rank, rank, others[seat], own.clone());
        between.pass(rank, others[seat], rank, own.buffer.at(team * share, share));
    }
    between.whole = Some((Pattern::AllGather, own.clone(), all.clone()));
    chunk.end_phase(vec![between]);
    chunk.code([Coding::new(Action::Merge, all, to.at(seat * share, share))]);

    let bounds = Vec::from_iter((0..=members.len()).map(|seat| seat * share));
    let held = members
        .iter()
        .zip(0..)
        .map(|(&rank, at)| (rank, at..at + 1));
    let inside = chunk.hand_round(Shelf(to, &bounds), &Vec::from_iter(held), true);
    chunk.end_phase(vec![inside]);
}

/// Sends an equal part of `from` to each receiver. If this rank is a receiver, it merges the parts
/// that it gets from all senders into `merged`.
fn scatter_and_merge(
    chunk: &mut Chunk<'_>,
    mut transfer: Transfer,
    is_grid: bool,
    [receivers, senders]: [&[usize]; 2],
    from: &Region,
    merged: Option<Region>,
) {
    let part = from.bytes.len() / receivers.len();
    let name = match transfer.among {
        Among::ThisHost => "members' levels",
        Among::AllRanks | Among::Hosts => "teams' levels",
    };
    let received = chunk.scratch(name).at(0, senders.len() * part);
    for (index, &receiver) in receivers.iter().enumerate() {
        transfer.send(receiver, from.buffer.at(index * part, part));
    }
    for (index, &sender) in senders.iter().enumerate().filter(|_| merged.is_some()) {
        transfer.receive(sender, received.buffer.at(index * part, part));
    }
    transfer.whole = is_grid.then(|| (Pattern::AllToAll, from.clone(), received.clone()));
    chunk.end_phase(vec![transfer]);
    chunk.code(merged.map(|merged| Coding::new(Action::Merge, received, merged)));
}
