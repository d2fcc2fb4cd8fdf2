//! Who waits for cards.

use super::record::Ticket;
use crate::Holder;
use crate::process::FileId;

/// Somebody in the queue.
#[derive(Debug, Clone, PartialEq)]
pub struct Waiter {
    holder: Holder,
    pub(super) ticket: Ticket,
    stopped: bool,
    pub(super) file: Option<FileId>,
}

impl Waiter {
    pub(crate) fn new(ticket: Ticket, stopped: bool) -> Self {
        Self {
            holder: Holder::from(&ticket.owner),
            ticket,
            stopped,
            file: None,
        }
    }

    /// Who it is, and since when it waits.
    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    /// How many GPUs it wants.
    pub fn wanted(&self) -> usize {
        self.ticket.wanted
    }

    /// The bytes that it needs on each GPU if it will share them, or `None` if it wants them whole.
    pub fn memory(&self) -> Option<u64> {
        self.ticket.bytes
    }

    /// The token of the job for whose cards it waits, or `None` if it waits for the host's.
    pub(crate) fn within(&self) -> Option<&str> {
        self.ticket.within.as_deref()
    }

    /// Whether it has stopped responding, as after Ctrl-Z. It keeps its place, and others pass it.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The cards on which this waiter goes before later requests. There are none if all its usable
    /// cards together are too few. It is then waiting for a process outside the queue, which may
    /// never end, and must not hold others up meanwhile.
    pub(crate) fn usable_cards(&self) -> &[String] {
        let cards = &self.ticket.cards;
        if self.stopped || cards.len() < self.ticket.wanted {
            &[]
        } else {
            cards
        }
    }
}
