//! How ranks check that they are about to run the same collective, and learn each other's hosts.

use super::{Host, Recipe, Topology};
use crate::error::check_len;
use crate::seed::{hash, hash_text};
use crate::{Error, Result, Round};

/// Raise this in any change that makes the same recipe put other bytes on the wire, so that mixed
/// builds refuse each other. Builds of different releases do so in any case.
const WIRE_VERSION: u64 = 3;

const MOST_GIVEN_FACTS: usize = 16;
const MOST_FACTS: usize = 12 + MOST_GIVEN_FACTS;
const HOST_AT: usize = 8 * MOST_FACTS;
const REFUSAL_AT: usize = HOST_AT + 8;

/// A number that must be equal on all ranks.
#[derive(Clone, Debug)]
struct Fact {
    name: String,
    value: u64,
    /// Whether an error prints the value, which means nothing to a reader if it is a hash.
    is_shown: bool,
}

impl Fact {
    fn hidden(name: &str, value: u64) -> Self {
        Self {
            name: name.to_owned(),
            value,
            is_shown: false,
        }
    }

    fn shown(name: &str, value: u64) -> Self {
        Self {
            is_shown: true,
            ..Self::hidden(name, value)
        }
    }
}

/// What one rank tells all others before they trust each other's sizes.
///
/// A collective of mismatched sizes hangs or aborts. Votes all have one size, so they can be
/// all-gathered whatever the ranks disagree on.
#[derive(Clone, Debug)]
#[must_use]
pub struct Vote {
    bytes: [u8; Self::LEN],
    facts: Vec<Fact>,
}

impl Recipe {
    /// What a rank on `host` tells the others before it runs this recipe in this round. It covers
    /// all that shapes the messages, so set the [pace](Self::pace) first.
    ///
    /// `facts` are other numbers that must be equal on all ranks, each with its name for the error.
    ///
    /// # Errors
    /// If there are more than 16 facts.
    pub fn vote(&self, round: Round, host: Host, facts: &[(&str, u64)]) -> Result<Vote> {
        if facts.len() > MOST_GIVEN_FACTS {
            return Err(Error::engine("make a vote", "it has too many facts"));
        }
        let version = hash([WIRE_VERSION, hash_text(env!("CARGO_PKG_VERSION"))]);
        let collective = hash([self.call().into(), self.root().unwrap_or(0) as u64]);
        let [element, shapes, codecs] = self.bucket.hashes;
        let ends = self.byte_ends.iter().flat_map(|ends| ends.iter());
        let shapes = hash([shapes, hash(ends.map(|&end| end as u64))]);
        let packed = [&self.bucket.scatter, &self.bucket.gather].map(|each| each.packed_len());
        // The error names the first fact that differs, so causes are listed before their effects.
        let causes = [
            Fact::hidden("the version of gradwire", version),
            Fact::hidden("which collective this is, or its root", collective),
            Fact::hidden("the op", self.op as u64),
            Fact::hidden("the levels", self.levels as u64),
            Fact::shown("the number of values", self.len() as u64),
            Fact::hidden("the type of the values", element),
            Fact::hidden("the tensors' shapes, order or keys", shapes),
            Fact::hidden("the codecs, error feedback or scales", codecs),
            Fact::shown("the seed", round.seed()),
            Fact::shown("the step", round.step()),
        ];
        let given = facts.iter().map(|&(name, value)| Fact::hidden(name, value));
        let effects = [
            Fact::hidden("the packed size", hash(packed.map(|len| len as u64))),
            Fact::hidden("the size of the chunks", hash(self.pace.numbers())),
        ];
        let facts: Vec<_> = causes.into_iter().chain(given).chain(effects).collect();

        let mut bytes = [0; Vote::LEN];
        for (word, fact) in bytes.as_chunks_mut().0.iter_mut().zip(&facts) {
            *word = fact.value.to_le_bytes();
        }
        bytes[HOST_AT..REFUSAL_AT].copy_from_slice(&host.0.to_le_bytes());
        Ok(Vote { bytes, facts })
    }
}

impl Vote {
    /// Its size in bytes.
    pub const LEN: usize = REFUSAL_AT + 192;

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
        for (index, fact) in self.facts.iter().enumerate() {
            let value = |rank: usize| u64::from_le_bytes(votes[rank].as_chunks().0[index]);
            if let Some(rank) = (1..votes.len()).find(|&rank| value(rank) != value(0)) {
                let what = match fact.is_shown {
                    true => format!("{} ({} and {})", fact.name, value(0), value(rank)),
                    false => fact.name.clone(),
                };
                return Err(Error::Disagreement { rank, what });
            }
        }
        let hosts = votes.iter().map(|vote| &vote[HOST_AT..REFUSAL_AT]);
        Ok(Topology::new(hosts))
    }
}
