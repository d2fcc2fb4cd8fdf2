//! The ranks' agreement on column scales, which comes before the chunks of a reduction.
//!
//! Each rank measures the columns of its own values, and the measures are merged by the moves of an
//! all-reduce. All ranks thus divide by the same factors, which need no place in a packed piece, and
//! do not depend on how a bucket is cut.

use std::sync::Arc;

use quantize::ColumnScales;

use super::chunk::{Chunk, Phase, Shelf};
use super::exchange::{Among, Pattern, Transfer};
use super::topology::Teams;
use crate::coding::{Action, Coding, Region, Values};

/// Up to so many ranks on one level send each other their whole measures, which saves an exchange.
const MOST_DIRECT_RANKS: usize = 4;

/// Returns the phases, and where they leave the table of factors.
pub(super) fn agree(
    teams: &Teams,
    rank: usize,
    scales: &Arc<ColumnScales>,
    input: &Values,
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
    // Each seat merges a share of its team's measures. Unless the teams then swap their shares, each
    // merges one slice of every share.
    let slices = if is_direct { 1 } else { count };
    let slice = scales.levels_len().div_ceil(seats * slices);
    let (share, stride) = (slices * slice, seats * slices * slice);
    let agreed = chunk.scratch("levels");
    let own = seat.map(|seat| match is_direct {
        true => agreed.at(team * stride + seat * share, share),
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
    let table = (chunk.scratch("factors")).at(0, scales.factors_len() * size_of::<f32>());
    let factors = Action::Factors(scales.clone(), stride);
    chunk.code([Coding::new(factors, all, table.clone())]);
    (chunk.finish(), table)
}

/// Sends an equal part of `from` to each receiver. A rank that is one of those merges its part from
/// all senders into `merged`.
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
