//! How ranks check that they are about to run the same collective, and learn each other's hosts.

use super::{Host, Topology};
use crate::error::check_len;
use crate::{Error, Fingerprint, Result};

/// The first facts tell the kind of call, and the rest are the caller's own.
pub(super) const CALL_FACTS: usize = 3;
const MOST_FACTS: usize = CALL_FACTS + 8;
const HOST_AT: usize = Fingerprint::LEN;
const FACTS_AT: usize = HOST_AT + 8;
const REFUSAL_AT: usize = FACTS_AT + 8 * MOST_FACTS;

/// What one rank tells all others before they trust each other's sizes.
///
/// A collective of mismatched sizes hangs or aborts. Votes all have one size, so they can be
/// all-gathered whatever the ranks disagree on. [`Recipe::vote`](super::Recipe::vote) makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Vote {
    bytes: [u8; Self::LEN],
    /// What each of the facts stands for.
    facts: Vec<String>,
}

impl Vote {
    /// Its size in bytes.
    pub const LEN: usize = REFUSAL_AT + 192;

    pub(super) fn new(fingerprint: Fingerprint, host: Host, facts: &[(&str, u64)]) -> Result<Self> {
        if facts.len() > MOST_FACTS {
            return Err(Error::engine("make a vote", "it has too many facts"));
        }
        let mut bytes = [0; Self::LEN];
        bytes[..HOST_AT].copy_from_slice(&fingerprint.to_bytes());
        bytes[HOST_AT..FACTS_AT].copy_from_slice(&host.0.to_le_bytes());
        for (word, (_, value)) in bytes[FACTS_AT..].as_chunks_mut().0.iter_mut().zip(facts) {
            *word = value.to_le_bytes();
        }
        let facts = facts.iter().map(|&(what, _)| what.to_owned()).collect();
        Ok(Self { bytes, facts })
    }

    /// The vote of a rank that cannot take part. The others get the start of its error's message.
    pub(crate) fn refusal(error: &Error) -> Self {
        let mut bytes = [0; Self::LEN];
        for (to, from) in bytes[REFUSAL_AT..]
            .iter_mut()
            .zip(error.to_string().bytes())
        {
            *to = from;
        }
        let facts = Vec::new();
        Self { bytes, facts }
    }

    /// The bytes to all-gather.
    pub fn bytes(&self) -> &[u8; Self::LEN] {
        &self.bytes
    }

    /// Compares the votes of all ranks, given back to back, and tells which ranks share a host.
    ///
    /// # Errors
    /// [`Error::Disagreement`] or [`Error::Peer`], the same on every rank.
    pub fn count(&self, gathered: &[u8]) -> Result<Topology> {
        let whole = gathered.len().max(1).next_multiple_of(Self::LEN);
        check_len("the list of votes", whole, gathered.len())?;
        let votes = gathered.as_chunks::<{ Self::LEN }>().0;
        for (rank, vote) in votes.iter().enumerate() {
            if vote[REFUSAL_AT] != 0 {
                let cause = String::from_utf8_lossy(&vote[REFUSAL_AT..]);
                let cause = cause.trim_end_matches('\0').to_owned();
                return Err(Error::Peer { rank, cause });
            }
        }
        let check_fact = |(index, what): (usize, &String)| {
            let word = FACTS_AT + 8 * index..FACTS_AT + 8 * (index + 1);
            let differs = |vote: &[u8; Self::LEN]| vote[word.clone()] != votes[0][word.clone()];
            let what = what.clone();
            votes
                .iter()
                .position(differs)
                .map_or(Ok(()), |rank| Err(Error::Disagreement { rank, what }))
        };
        // The kind of call is compared first, then the fingerprint, then the caller's facts. A
        // difference in one can cause differences in the later ones, so this order reports the
        // cause.
        let mut facts = self.facts.iter().enumerate();
        facts.by_ref().take(CALL_FACTS).try_for_each(check_fact)?;
        let fingerprints: Vec<_> = votes.iter().map(|vote| &vote[..HOST_AT]).collect();
        Fingerprint::check(&fingerprints.concat())?;
        facts.try_for_each(check_fact)?;
        let hosts = votes.iter().map(|vote| &vote[HOST_AT..FACTS_AT]);
        Ok(Topology::new(hosts))
    }
}
