//! The moves that the algorithms are made of, for one chunk on one rank.

use std::ops::Range;

use quantize::Codec;

use super::exchange::{Among, Pattern, Transfer};
use super::topology::Teams;
use crate::Result;
use crate::bucket::Bucket;
use crate::coding::{self, Action, Buffer, Coding, Copied, Region, Seed, Slots, Terms, Values};

/// Arithmetic, and then the transfers that the next phase waits for. The last phase has none.
pub(super) struct Phase {
    pub(super) codings: Vec<Coding>,
    pub(super) transfers: Vec<Transfer>,
}

/// A chunk's piece of each stripe, and the rank that owns each piece. In a reduction the pieces are
/// in ascending order.
pub(super) struct Pieces<'a> {
    pub(super) values: Vec<Range<usize>>,
    pub(super) owners: &'a [usize],
}

impl Pieces<'_> {
    pub(super) fn slot_of(&self, rank: usize) -> Option<usize> {
        self.owners.iter().position(|&owner| owner == rank)
    }
}

/// A buffer that is cut into slots, and the slots' bounds in bytes. Slot `i` ends where slot `i + 1`
/// starts.
#[derive(Clone, Copy)]
pub(super) struct Shelf<'a>(pub(super) Buffer, pub(super) &'a [usize]);

impl Shelf<'_> {
    fn region(self, slots: Range<usize>) -> Region {
        let Self(buffer, bounds) = self;
        buffer.at(bounds[slots.start], bounds[slots.end] - bounds[slots.start])
    }

    fn are_equal(self) -> bool {
        let bounds = self.1;
        bounds.windows(2).all(|ends| ends[1] - ends[0] == bounds[1])
    }
}

pub(super) struct Chunk<'a> {
    teams: &'a Teams,
    rank: usize,
    team: usize,
    index: usize,
    phases: Vec<Phase>,
    /// The arithmetic since the last transfer.
    codings: Vec<Coding>,
}

impl<'a> Chunk<'a> {
    pub(super) fn new(teams: &'a Teams, rank: usize, index: usize) -> Self {
        Self {
            teams,
            rank,
            team: teams.of(rank),
            index,
            phases: Vec::new(),
            codings: Vec::new(),
        }
    }

    pub(super) fn scratch(&self, name: &'static str) -> Buffer {
        let chunk = self.index;
        Buffer::Scratch { name, chunk }
    }

    /// The buffer whose slots [`send_to_owners`](Self::send_to_owners) sends.
    pub(super) fn sent(&self) -> Buffer {
        self.scratch("sent")
    }

    pub(super) fn code(&mut self, codings: impl IntoIterator<Item = Coding>) {
        self.codings.extend(codings);
    }

    pub(super) fn finish(mut self) -> Vec<Phase> {
        self.end_phase(Vec::new());
        self.phases
    }

    /// Sums each piece over this team without loss, at its relay, in the order of ranks.
    /// Returns where this rank then finds the sums of the pieces that it relays.
    pub(super) fn sum_inside_team(
        &mut self,
        bucket: &Bucket,
        pieces: &Pieces<'_>,
        input: &Values,
    ) -> Result<Values> {
        let members = &self.teams.members[self.team];
        let mut transfer = Transfer::new(Among::ThisHost);
        if members.len() == 1 {
            // A rank that is alone on its host has nothing to sum. It still takes an empty
            // transfer, because all ranks must have the same number of phases.
            if self.teams.have_two_levels() {
                self.end_phase(vec![transfer]);
            }
            return Ok(input.clone());
        }
        let sum = Values::new(
            self.scratch("sum"),
            bucket.wide,
            self.relayed(pieces, self.rank).0,
        );
        let (copies, terms) = (self.scratch("copies"), self.scratch("terms"));
        let (term_bytes, mut copied) = (sum.len() * input.size, 0);
        // The input is copied into scratch before it is sent. MPI cannot recall a message after a
        // failure, and an engine can then keep its scratch alive, but not the caller's buffer.
        for (seat, &member) in members.iter().enumerate() {
            let (values, term) = (
                self.relayed(pieces, member).0,
                terms.at(seat * term_bytes, term_bytes),
            );
            if member == self.rank {
                self.copy(input, values, terms, term.bytes.start);
            } else {
                let copy = self.copy(input, values, copies, copied);
                copied = copy.bytes.end;
                transfer.send(member, copy);
                transfer.receive(member, term);
            }
        }
        self.end_phase(vec![transfer]);
        if sum.len() > 0 {
            self.add_up(
                bucket,
                terms.at(0, members.len() * term_bytes),
                members.len(),
                &sum,
            )?;
        }
        Ok(sum)
    }

    /// Encodes the pieces that this rank relays, and sends each to its owner.
    /// Returns where an owner then finds its piece from every team.
    pub(super) fn send_to_owners(
        &mut self,
        slots: Slots<'_>,
        pieces: &Pieces<'_>,
        from: &Values,
        residual: &Values,
    ) -> Result<Region> {
        let ((values, owners), stride) = (self.relayed(pieces, self.rank), slots.stride);
        let sent = self.sent().at(0, values.len() * stride);
        let received = self.scratch("received").at(0, self.teams.count() * stride);
        let seed = Seed::Sender(self.team);
        self.code(coding::encode(
            &slots.runs(&values, from)?,
            seed,
            from,
            Some(residual),
            &sent,
        ));

        let mut transfer = self.between_teams();
        if self.teams.is_grid {
            transfer.whole = Some((Pattern::AllToAll, sent.clone(), received.clone()));
        }
        for (slot, owner) in owners.into_iter().enumerate() {
            transfer.send(owner, sent.buffer.slot(slot, stride));
        }
        if pieces.slot_of(self.rank).is_some() {
            for team in 0..self.teams.count() {
                let relay = self.teams.relay(team, self.rank);
                transfer.receive(relay, received.buffer.slot(team, stride));
            }
        }
        self.end_phase(vec![transfer]);
        Ok(received)
    }

    /// Sends slot `i` from rank `root` to rank `owners[i]`. The slot passes through that owner's relay
    /// in the root's team, so the relay ends up with the slot too.
    pub(super) fn hand_out(&mut self, root: usize, slots: Shelf<'_>, owners: &[usize]) {
        let (rank, teams) = (self.rank, self.teams);
        let relays = relays(teams, teams.of(root), owners);
        if teams.have_two_levels() {
            let mut inside = Transfer::new(Among::ThisHost);
            for (relay, held) in neighbours(&relays) {
                inside.pass(rank, root, relay, slots.region(held));
            }
            self.end_phase(vec![inside]);
        }
        let mut between = self.between_teams();
        for (slot, (&relay, &owner)) in relays.iter().zip(owners).enumerate() {
            between.pass(rank, relay, owner, slots.region(slot..slot + 1));
        }
        self.end_phase(vec![between]);
    }

    /// Sends slot `i` from rank `holders[i]` to every rank: once to each other team, and then round
    /// inside each team. The team `served` is skipped in the first part, since its relays have their
    /// slots already. Returns the region of all the slots.
    pub(super) fn spread(
        &mut self,
        slots: Shelf<'_>,
        holders: &[usize],
        served: Option<usize>,
    ) -> Region {
        let (rank, teams) = (self.rank, self.teams);
        let relays = relays(teams, self.team, holders);
        let neighbours = neighbours(&relays);
        let is_regular = teams.is_grid && served.is_none() && slots.are_equal();

        let mut between = self.between_teams();
        for (slot, &holder) in holders.iter().enumerate() {
            let own = slots.region(slot..slot + 1);
            if holder == rank {
                for team in (0..teams.count()).filter(|&team| Some(team) != served) {
                    between.pass(rank, holder, teams.relay(team, holder), own.clone());
                }
                let seat = neighbours.iter().find(|(_, held)| held.contains(&slot));
                between.whole = seat
                    .filter(|(_, held)| is_regular && held.len() == teams.count())
                    .map(|(_, held)| (Pattern::AllGather, own, slots.region(held.clone())));
            } else if served != Some(self.team) {
                between.pass(rank, holder, relays[slot], own);
            }
        }
        self.end_phase(vec![between]);

        if teams.have_two_levels() {
            // On a grid, the members hold stretches of slots in turn. One turn of all the members is one
            // transfer, which can run as an all-gather.
            let turn = match teams.is_grid {
                true => teams.members[self.team].len(),
                false => neighbours.len(),
            };
            let inside = |turn| self.hand_round(slots, turn, is_regular);
            self.end_phase(neighbours.chunks(turn).map(inside).collect());
        }
        slots.region(0..holders.len())
    }

    /// Sends slots to the whole team. `held` lists consecutive stretches of slots, each with the
    /// member that holds it.
    pub(super) fn hand_round(
        &self,
        slots: Shelf<'_>,
        held: &[(usize, Range<usize>)],
        is_all_gather: bool,
    ) -> Transfer {
        let mut inside = Transfer::new(Among::ThisHost);
        let all = slots.region(held[0].1.start..held[held.len() - 1].1.end);
        for (relay, own) in held {
            let own = slots.region(own.clone());
            for &member in &self.teams.members[self.team] {
                inside.pass(self.rank, *relay, member, own.clone());
            }
            if is_all_gather && *relay == self.rank {
                inside.whole = Some((Pattern::AllGather, own, all.clone()));
            }
        }
        inside
    }

    /// The values and the owners of the pieces that a member of this team relays.
    fn relayed(&self, pieces: &Pieces<'_>, member: usize) -> (Vec<Range<usize>>, Vec<usize>) {
        let all = pieces
            .values
            .iter()
            .cloned()
            .zip(pieces.owners.iter().copied());
        all.filter(|&(_, owner)| self.teams.relay(self.team, owner) == member)
            .unzip()
    }

    /// Copies ranges of values into `to`, back to back from byte `start`. Returns the region they
    /// fill.
    fn copy(
        &mut self,
        from: &Values,
        values: Vec<Range<usize>>,
        to: Buffer,
        start: usize,
    ) -> Region {
        let mut len = 0;
        let range = |values| {
            let bytes = from.region(&values).bytes;
            let starts = [bytes.start, start + len];
            len += bytes.len();
            Copied {
                starts,
                len: bytes.len(),
            }
        };
        let ranges = values.into_iter().map(range);
        self.code(coding::copies([from.buffer, to], ranges));
        to.at(start, len)
    }

    /// Sums `count` arrays of uncompressed values. The exact codec's packed form is just the values
    /// in the wide type, so its decode of several inputs does the sum.
    fn add_up(
        &mut self,
        bucket: &Bucket,
        mut terms: Region,
        count: usize,
        sum: &Values,
    ) -> Result<()> {
        let exact = |len| {
            bucket
                .empty
                .clone()
                .tensor(Codec::Exact, &[len])
                .map(|all| all.build())
        };
        if bucket.element != bucket.wide {
            let widened = self.scratch("wide terms").at(0, count * sum.bytes());
            let widen = Action::Encode(bucket.element, exact(count * sum.len())?, Seed::Gather);
            self.codings
                .push(Coding::new(widen, terms, widened.clone()));
            terms = widened;
        }
        let unscaled = Terms {
            count,
            ..Terms::GATHERED
        };
        let add = Action::Decode(bucket.wide, exact(sum.len())?, unscaled);
        self.codings
            .push(Coding::new(add, terms, sum.buffer.at(0, sum.bytes())));
        Ok(())
    }

    pub(super) fn between_teams(&self) -> Transfer {
        Transfer::new(match self.teams.have_two_levels() {
            true => Among::Hosts,
            false => Among::AllRanks,
        })
    }

    pub(super) fn end_phase(&mut self, mut transfers: Vec<Transfer>) {
        // Each rank starts with its neighbour, so that they don't all send to the same one first.
        for transfer in &mut transfers {
            (transfer.sends).sort_by_key(|message| (message.peer <= self.rank, message.peer));
        }
        let codings = std::mem::take(&mut self.codings);
        self.phases.push(Phase { codings, transfers });
    }
}

/// The member of `team` that relays the slot of each holder.
fn relays(teams: &Teams, team: usize, holders: &[usize]) -> Vec<usize> {
    let relay = |&holder| teams.relay(team, holder);
    holders.iter().map(relay).collect()
}

/// Each stretch of consecutive slots that have the same relay, with that relay.
fn neighbours(relays: &[usize]) -> Vec<(usize, Range<usize>)> {
    let mut end = 0;
    let stretch = |same: &[usize]| {
        end += same.len();
        (same[0], end - same.len()..end)
    };
    relays.chunk_by(|a, b| a == b).map(stretch).collect()
}
