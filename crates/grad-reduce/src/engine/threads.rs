//! Ranks as threads of one process.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::group::Engine;
use super::{Group, nothing_in_flight};
use crate::schedule::{Exchange, RawBytes};
use crate::{Error, Result};

enum Letter {
    /// The kind of call that the sender is in, and a copy of a message.
    Message(u8, Arc<[u8]>),
    Notice(Notice),
}

/// Tells that a rank will send no more.
#[derive(Clone)]
struct Notice {
    rank: usize,
    /// The exchanges that it finished.
    finished: u64,
    cause: Arc<str>,
}

struct Threads {
    rank: usize,
    peers: Arc<[Sender<(usize, Letter)>]>,
    inbox: Receiver<(usize, Letter)>,
    /// Messages that have left the inbox, with their senders, in the order of their arrival.
    arrived: VecDeque<(usize, u8, Arc<[u8]>)>,
    /// For each exchange, its kind of call, and where each peer's messages go.
    in_flight: VecDeque<(u8, Vec<(usize, RawBytes)>)>,
    finished: u64,
    /// The notice of the rank that stopped earliest.
    notice: Option<Notice>,
}

impl Group {
    /// The members of a group of threads, in the order of ranks. Give each to a thread of its own.
    ///
    /// When a member is dropped, as by a panic, those that wait for it get an error at once.
    pub fn threads(ranks: usize) -> Vec<Self> {
        let (peers, inboxes): (Vec<_>, Vec<_>) = (0..ranks).map(|_| channel()).unzip();
        let peers: Arc<[_]> = peers.into();
        let member = |(rank, inbox)| {
            let engine = Threads {
                rank,
                peers: peers.clone(),
                inbox,
                arrived: VecDeque::new(),
                in_flight: VecDeque::new(),
                finished: 0,
                notice: None,
            };
            Self::new(Box::new(engine), rank, ranks)
        };
        inboxes.into_iter().enumerate().map(member).collect()
    }
}

impl Threads {
    fn post(&self, peer: usize, letter: Letter) {
        // The send fails only if the peer has been dropped. Its drop sent a notice, which gives
        // this rank the error.
        let _ = self.peers[peer].send((self.rank, letter));
    }

    fn next_from(
        &mut self,
        peer: usize,
        began: Instant,
        timeout: Duration,
    ) -> Result<(u8, Arc<[u8]>)> {
        loop {
            let found = self.arrived.iter().position(|&(from, ..)| from == peer);
            if let Some((_, call, bytes)) = found.and_then(|at| self.arrived.remove(at)) {
                return Ok((call, bytes));
            }
            // The peer may itself be waiting for the rank that stopped, so any rank's notice counts.
            if let Some(notice) = self.notice_due() {
                let (rank, cause) = (notice.rank, notice.cause.to_string());
                return Err(Error::Peer { rank, cause });
            }
            let letter = self
                .inbox
                .recv_timeout(timeout.saturating_sub(began.elapsed()));
            match letter.map_err(|_| Error::Timeout { timeout })? {
                (from, Letter::Message(call, bytes)) => self.arrived.push_back((from, call, bytes)),
                (_, Letter::Notice(notice)) => {
                    let both = self.notice.take().into_iter().chain([notice]);
                    self.notice = both.min_by_key(|notice| notice.finished);
                }
            }
        }
    }

    /// The notice of a rank that will not finish the exchange that this one is at.
    fn notice_due(&self) -> Option<&Notice> {
        self.notice
            .as_ref()
            .filter(|notice| notice.finished <= self.finished)
    }
}

impl Engine for Threads {
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        // Messages of the same bytes to several ranks share one copy.
        let (mut copied, mut copy) = (0..0, Arc::default());
        for message in exchange.sends() {
            if message.bytes() != copied {
                copied = message.bytes();
                // SAFETY: the caller vouches for the scratch.
                copy = unsafe { scratch.part(message.bytes())?.read::<u8>()? }.into();
            }
            self.post(
                message.peer,
                Letter::Message(exchange.call(), Arc::clone(&copy)),
            );
        }
        let places = exchange
            .receives()
            .map(|message| Ok((message.peer, scratch.part(message.bytes())?)));
        self.in_flight
            .push_back((exchange.call(), places.collect::<Result<_>>()?));
        Ok(())
    }

    fn finish(&mut self, timeout: Duration) -> Result<()> {
        let (call, places) = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        let began = Instant::now();
        for (rank, place) in places {
            let (its_call, bytes) = self.next_from(rank, began, timeout)?;
            if (its_call, bytes.len()) != (call, place.len()) {
                let cause = "it made another call than this rank".to_owned();
                return Err(Error::Peer { rank, cause });
            }
            // SAFETY: the caller of `start` lent these bytes until now.
            unsafe { place.write::<u8>()? }.copy_from_slice(&bytes);
        }
        self.finished += 1;
        Ok(())
    }

    /// The scratch is touched only during `start` and `finish`, so no exchange can use it later.
    fn is_busy(&self) -> bool {
        false
    }

    fn fail(&mut self, cause: &str) {
        // If this rank stops because another one did, it passes that rank's notice on. All ranks
        // then report the same cause.
        let notice = self.notice_due().cloned().unwrap_or_else(|| Notice {
            rank: self.rank,
            finished: self.finished,
            cause: cause.into(),
        });
        for peer in 0..self.peers.len() {
            self.post(peer, Letter::Notice(notice.clone()));
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.fail("it left the group");
    }
}
