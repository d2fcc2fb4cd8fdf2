//! Ranks as threads of one process.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::host::Engine;
use super::{Collective, DEFAULT_TIMEOUT, Group, nothing_in_flight};
use crate::{Error, Result};

/// A rank's whole send buffer, or why it will send no more.
type Message = Result<(Collective, Arc<[u8]>), Arc<str>>;

struct Destination(NonNull<[u8]>);

// SAFETY: it stands for an exclusive borrow of bytes.
unsafe impl Send for Destination {}

struct Threads {
    rank: usize,
    peers: Arc<[Sender<(usize, Message)>]>,
    inbox: Receiver<(usize, Message)>,
    /// Messages that have left the inbox, in the order of their arrival.
    arrived: VecDeque<(usize, Message)>,
    in_flight: VecDeque<(Collective, usize, Destination)>,
}

impl Group {
    /// The members of a group of threads, in the order of ranks. Give each to a thread of its own.
    ///
    /// When a member is dropped, as by a panic, those that wait for it get an error at once.
    pub fn threads(ranks: usize) -> Vec<Self> {
        let (peers, inboxes): (Vec<_>, Vec<_>) = (0..ranks).map(|_| channel()).unzip();
        let peers: Arc<[_]> = peers.into();
        let member = |(rank, inbox)| Self {
            engine: Box::new(Threads {
                rank,
                peers: peers.clone(),
                inbox,
                arrived: VecDeque::new(),
                in_flight: VecDeque::new(),
            }),
            rank,
            ranks,
            timeout: DEFAULT_TIMEOUT,
        };
        inboxes.into_iter().enumerate().map(member).collect()
    }
}

impl Threads {
    fn post(&self, message: &Message) {
        for peer in &*self.peers {
            // A peer that has gone has said so in a message of its own.
            let _ = peer.send((self.rank, message.clone()));
        }
    }

    fn next_from(&mut self, rank: usize, patience: impl Fn() -> Duration) -> Option<Message> {
        if let Some(at) = self.arrived.iter().position(|&(from, _)| from == rank) {
            return self.arrived.remove(at).map(|(_, message)| message);
        }
        loop {
            match self.inbox.recv_timeout(patience()).ok()? {
                (from, message) if from == rank => return Some(message),
                other => self.arrived.push_back(other),
            }
        }
    }
}

impl Engine for Threads {
    unsafe fn start(&mut self, collective: Collective, from: &[u8], to: &mut [u8]) -> Result<()> {
        self.post(&Ok((collective, from.into())));
        let to = Destination(to.into());
        self.in_flight.push_back((collective, from.len(), to));
        Ok(())
    }

    fn finish(&mut self, timeout: Duration) -> Result<()> {
        let (collective, len, mut to) = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        // SAFETY: the caller of `start` lent these bytes until now.
        let to = unsafe { to.0.as_mut() };
        let (stride, began) = (to.len() / self.peers.len(), Instant::now());
        let offset = match collective {
            Collective::AllToAll => self.rank * stride,
            Collective::AllGather => 0,
        };
        for (rank, to) in to.chunks_mut(stride).enumerate() {
            let message = self.next_from(rank, || timeout.saturating_sub(began.elapsed()));
            let cause = match message.ok_or(Error::Timeout { timeout })? {
                Ok((theirs, from)) if (theirs, from.len()) == (collective, len) => {
                    to.copy_from_slice(&from[offset..][..stride]);
                    continue;
                }
                Ok(_) => "it made another call than this rank".to_owned(),
                Err(cause) => cause.to_string(),
            };
            return Err(Error::Peer { rank, cause });
        }
        Ok(())
    }

    fn fail(&mut self, cause: &str) {
        self.post(&Err(cause.into()));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.fail("it left the group");
    }
}
