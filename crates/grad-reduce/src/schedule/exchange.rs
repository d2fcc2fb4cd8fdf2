//! The steps that move bytes between ranks.

use std::ops::Range;

use crate::coding::{Buffer, Region, joined};

/// Bytes of the scratch memory that go to one rank, or come from one.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) peer: usize,
    pub(crate) region: Region,
}

impl Message {
    /// The other rank, which may also be this one.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Where the message lies in the scratch memory. It is never empty.
    pub fn bytes(&self) -> Range<usize> {
        self.region.bytes.clone()
    }
}

/// A usual collective, which an engine may run in place of a transfer's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// Member `i` gets part `i` of what each member sends.
    AllToAll,
    /// Each member gets what every member sends. A member's own part is already at its place in the
    /// buffer that it receives into.
    AllGather,
}

/// The ranks that talk to each other in a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Among {
    /// Any ranks, in a schedule with one level.
    AllRanks,
    /// The ranks of this rank's host.
    ThisHost,
    /// Ranks of different hosts. On a [grid](super::Topology::grid), those in this rank's seat.
    Hosts,
}

/// This rank's messages for one chunk at one level.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub(super) among: Among,
    pub(super) sends: Vec<Message>,
    pub(super) receives: Vec<Message>,
    pub(super) whole: Option<(Pattern, Region, Region)>,
}

impl Transfer {
    pub(super) fn new(among: Among) -> Self {
        Self {
            among,
            sends: Vec::new(),
            receives: Vec::new(),
            whole: None,
        }
    }

    pub(super) fn send(&mut self, peer: usize, region: Region) {
        self.sends.extend(message(peer, region));
    }

    pub(super) fn receive(&mut self, peer: usize, region: Region) {
        self.receives.extend(message(peer, region));
    }

    /// Moves a region from rank `from` to the same place on rank `to`. This adds a send if `rank` is
    /// `from`, a receive if it is `to`, and nothing if it is both or neither.
    pub(super) fn pass(&mut self, rank: usize, from: usize, to: usize, region: Region) {
        match (from == rank, to == rank) {
            (true, false) => self.send(to, region),
            (false, true) => self.receive(from, region),
            _ => {}
        }
    }

    /// The ranks that talk to each other.
    pub fn among(&self) -> Among {
        self.among
    }

    /// The messages to send. Those between two ranks are received in the order of sending.
    pub fn sends(&self) -> &[Message] {
        &self.sends
    }

    /// The messages to receive.
    pub fn receives(&self) -> &[Message] {
        &self.receives
    }

    /// Set if the messages amount to an all-to-all or an all-gather of [these ranks](Self::among),
    /// in ascending order. All of them may then make that one call in place of the messages.
    ///
    /// Returns the collective, the bytes of scratch that it sends, and the bytes that it fills.
    pub fn as_collective(&self) -> Option<(Pattern, Range<usize>, Range<usize>)> {
        let (pattern, from, to) = self.whole.as_ref()?;
        Some((*pattern, from.bytes.clone(), to.bytes.clone()))
    }

    pub(super) fn regions_mut(&mut self) -> impl Iterator<Item = &mut Region> {
        let messages = self.sends.iter_mut().chain(&mut self.receives);
        let whole = self.whole.iter_mut().flat_map(|(_, from, to)| [from, to]);
        messages.map(|message| &mut message.region).chain(whole)
    }
}

fn message(peer: usize, region: Region) -> Option<Message> {
    (!region.bytes.is_empty()).then_some(Message { peer, region })
}

/// Transfers that start together. All ranks have the same number of exchanges, some perhaps without
/// messages, and each message is sent and received in exchanges of the same number.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub(super) transfers: Vec<Transfer>,
    pub(super) call: u8,
}

impl Exchange {
    /// The exchange that gathers votes, or other short messages. Each rank sends the first `len` bytes
    /// of scratch to every rank, and receives all ranks' messages after those bytes. Every pair of
    /// ranks talks, so this also makes an engine open all its connections.
    pub(crate) fn poll(ranks: usize, len: usize) -> Self {
        let (name, chunk) = ("votes", 0);
        let (votes, mut transfer) = (
            Buffer::Scratch { name, chunk },
            Transfer::new(Among::AllRanks),
        );
        for peer in 0..ranks {
            transfer.send(peer, votes.at(0, len));
            transfer.receive(peer, votes.at((1 + peer) * len, len));
        }
        Self {
            transfers: vec![transfer],
            call: 0,
        }
    }

    /// A number for the kind of collective, by which an engine can tell that ranks make different calls.
    pub fn call(&self) -> u8 {
        self.call
    }

    /// Its transfers, which may run at the same time. Those between hosts come first.
    pub fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }

    /// The bytes of scratch that are sent, each once, for an engine that copies them off a GPU.
    pub fn sent_bytes(&self) -> Vec<Range<usize>> {
        joined(self.sends().map(Message::bytes))
    }

    /// The bytes of scratch that are received.
    pub fn received_bytes(&self) -> Vec<Range<usize>> {
        joined(self.receives().map(Message::bytes))
    }

    pub(crate) fn sends(&self) -> impl Iterator<Item = &Message> {
        self.transfers.iter().flat_map(Transfer::sends)
    }

    pub(crate) fn receives(&self) -> impl Iterator<Item = &Message> {
        self.transfers.iter().flat_map(Transfer::receives)
    }
}
