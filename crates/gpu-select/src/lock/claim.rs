//! Who holds a card, whole or in shares.

use super::record::CardRecord;
use crate::Holder;
use crate::process::FileId;

/// How many shares a card can have, counting the selections inside its jobs.
pub(crate) const SHARE_SLOTS: u16 = 1024;

/// Somebody's hold on a card. One without a readable record counts as holding the whole card.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Claim {
    pub(super) slot: Option<u16>,
    pub(crate) record: Option<CardRecord>,
    pub(crate) file: Option<FileId>,
    /// The card's memory that a sharer's processes use, where that is known.
    pub(crate) used_bytes: Option<u64>,
}

impl Claim {
    pub(crate) fn holder(&self) -> Holder {
        let record = self.record.as_ref();
        record.map_or(Holder::UNKNOWN, |record| Holder::from(&record.owner))
    }

    /// The size of the share, or `None` for the whole card.
    pub(crate) fn reserved_bytes(&self) -> Option<u64> {
        self.record.as_ref()?.bytes
    }

    /// The token of the job inside which the claim was made, or `None` for a claim on the host.
    pub(crate) fn within(&self) -> Option<&str> {
        self.record.as_ref()?.within.as_deref()
    }

    pub(crate) fn is_of_job(&self, token: &str) -> bool {
        let record = self.record.as_ref();
        record.is_some_and(|record| record.job.as_deref() == Some(token))
    }

    /// Whether `other` is this claim again, read with or without its record.
    pub(crate) fn accounts_for(&self, other: &Self) -> bool {
        self.slot == other.slot && (other.record.is_none() || other.record == self.record)
    }
}

/// A card that has been chosen.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Card<'a> {
    pub(crate) uuid: &'a str,
    /// The claims that it had then.
    pub(crate) known: &'a [Claim],
    /// Whether the caller holds a share of it already. Nobody can then hold it whole, and the caller
    /// looks for new sharers itself, once it has taken all its shares.
    pub(crate) is_ours: bool,
}
