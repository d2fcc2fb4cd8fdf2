//! The three moves that the algorithms are made of, for one chunk on one rank.

use std::ops::Range;

use quantize::Codec;

use super::exchange::{Among, Pattern, Transfer};
use super::topology::Teams;
use crate::Result;
use crate::bucket::Bucket;
use crate::coding::{self, Action, Buffer, Coding, Region, Seed, Slots, Terms, Values, joined};

/// Arithmetic, and then the transfer that the next phase waits for. The last phase has none.
pub(super) struct Phase {
    pub(super) codings: Vec<Coding>,
    pub(super) transfer: Option<Transfer>,
}

/// A chunk's piece of each stripe, in ascending order, and the rank that owns each.
pub(super) struct Pieces<'a> {
    pub(super) values: Vec<Range<usize>>,
    pub(super) owners: &'a [usize],
}

impl Pieces<'_> {
    pub(super) fn slot_of(&self, rank: usize) -> Option<usize> {
        self.owners.iter().position(|&owner| owner == rank)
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

    pub(super) fn code(&mut self, codings: impl IntoIterator<Item = Coding>) {
        self.codings.extend(codings);
    }

    pub(super) fn finish(mut self) -> Vec<Phase> {
        self.end_phase(None);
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
                self.transfer(transfer);
            }
            return Ok(input.clone());
        }
        let sum = Values::new(
            self.scratch("sum"),
            bucket.wide,
            self.relayed(pieces, self.rank).0,
        );
        let (copies, terms) = (self.scratch("copies"), self.scratch("terms"));
        let (term_bytes, mut copied) = (sum.len() * input.element.size(), 0);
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
        self.transfer(transfer);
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
        let sent = self.scratch("sent").at(0, values.len() * stride);
        let received = self.scratch("received").at(0, self.teams.count() * stride);
        let seed = Seed::Sender(self.team);
        self.code(coding::encode(
            &slots.runs(&values)?,
            seed,
            from,
            Some(residual),
            &sent,
        ));

        let mut transfer = self.between_teams(Pattern::AllToAll, &sent, &received);
        for (slot, owner) in owners.into_iter().enumerate() {
            transfer.send(owner, sent.buffer.at(slot * stride, stride));
        }
        if pieces.slot_of(self.rank).is_some() {
            for team in 0..self.teams.count() {
                let relay = self.teams.relay(team, self.rank);
                transfer.receive(relay, received.buffer.at(team * stride, stride));
            }
        }
        self.transfer(transfer);
        Ok(received)
    }

    /// Takes slot `i` of `buffer` from rank `holders[i]` to every rank: once to each other team, and
    /// then round inside each team. Returns the region of all the slots.
    pub(super) fn spread(&mut self, buffer: Buffer, holders: &[usize], stride: usize) -> Region {
        let slots = |first: usize, count: usize| buffer.at(first * stride, count * stride);
        let (all, teams) = (slots(0, holders.len()), self.teams);
        let relays: Vec<_> = holders
            .iter()
            .map(|&holder| teams.relay(self.team, holder))
            .collect();

        let mut between = self.between_teams(Pattern::AllGather, &slots(self.rank, 1), &all);
        for (slot, (&holder, &relay)) in holders.iter().zip(&relays).enumerate() {
            if holder == self.rank {
                for team in (0..teams.count()).filter(|&team| team != self.team) {
                    between.send(teams.relay(team, holder), slots(slot, 1));
                }
            } else if relay == self.rank {
                between.receive(holder, slots(slot, 1));
            }
        }
        self.transfer(between);
        if !teams.have_two_levels() {
            return all;
        }

        let (mut inside, mut first) = (Transfer::new(Among::ThisHost), 0);
        for neighbours in relays.chunk_by(|a, b| a == b) {
            let (relay, held) = (neighbours[0], slots(first, neighbours.len()));
            first += neighbours.len();
            if relay != self.rank {
                inside.receive(relay, held);
                continue;
            }
            for &member in teams.members[self.team]
                .iter()
                .filter(|&&member| member != relay)
            {
                inside.send(member, held.clone());
            }
        }
        self.transfer(inside);
        all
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
        for values in joined(values) {
            let from = from.region(&values);
            let to = to.at(start + len, from.bytes.len());
            len += from.bytes.len();
            self.codings.push(Coding::new(Action::Copy, from, to));
        }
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
        let seed = Seed::Gather;
        if bucket.element != bucket.wide {
            let widened = self.scratch("wide terms").at(0, count * sum.bytes());
            let widen = Action::Encode(bucket.element, exact(count * sum.len())?, seed);
            self.codings
                .push(Coding::new(widen, terms, widened.clone()));
            terms = widened;
        }
        let scaled = false;
        let add = Action::Decode(
            bucket.wide,
            exact(sum.len())?,
            Terms {
                count,
                seed,
                scaled,
            },
        );
        self.codings
            .push(Coding::new(add, terms, sum.buffer.at(0, sum.bytes())));
        Ok(())
    }

    /// Starts a transfer between teams. If every team is one rank, the transfer is also marked as
    /// the collective `pattern` from `from` to `to`, which an engine may run in one call.
    fn between_teams(&self, pattern: Pattern, from: &Region, to: &Region) -> Transfer {
        if self.teams.have_two_levels() {
            return Transfer::new(Among::Hosts);
        }
        Transfer {
            whole: Some((pattern, from.clone(), to.clone())),
            ..Transfer::new(Among::AllRanks)
        }
    }

    fn transfer(&mut self, mut transfer: Transfer) {
        // Each rank starts with its neighbour, so that they don't all send to the same one first.
        transfer
            .sends
            .sort_by_key(|message| (message.peer <= self.rank, message.peer));
        self.end_phase(Some(transfer));
    }

    fn end_phase(&mut self, transfer: Option<Transfer>) {
        let codings = std::mem::take(&mut self.codings);
        self.phases.push(Phase { codings, transfer });
    }
}
