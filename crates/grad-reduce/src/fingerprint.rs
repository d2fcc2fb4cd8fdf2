//! What ranks compare before they trust each other's sizes.

use crate::error::check_len;
use crate::{Error, Result};

/// For each word of a fingerprint, its name in errors, and whether its value is worth printing,
/// which a hash is not.
const FIELDS: [(&str, bool); 8] = [
    ("the version of the wire format", true),
    ("the number of values", true),
    ("the type of the values", false),
    ("the tensors' shapes, order or keys", false),
    ("the codecs, error feedback or row scales", false),
    ("the number of ranks or chunks", false),
    ("the seed", true),
    ("the step", true),
];

/// A summary of all that ranks must agree on, whose size is the same for every plan.
///
/// A collective of mismatched sizes hangs or aborts, so all-gather these before a new plan's first
/// use, and [`check`](Self::check) them. See [`Plan::fingerprint`](crate::Plan::fingerprint).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub(crate) [u64; FIELDS.len()]);

impl Fingerprint {
    /// Its size in bytes.
    pub const LEN: usize = 8 * FIELDS.len();

    /// The bytes to all-gather.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        std::array::from_fn(|i| self.0[i / 8].to_le_bytes()[i % 8])
    }

    /// Compares the fingerprints of all ranks, given back to back in the order of ranks.
    ///
    /// # Errors
    /// [`Error::Disagreement`], the same on every rank, or [`Error::Length`] for a partial one.
    pub fn check(gathered: &[u8]) -> Result<()> {
        let whole = gathered.len().max(1).next_multiple_of(Self::LEN);
        check_len("the list of fingerprints", whole, gathered.len())?;
        let words = gathered.as_chunks().0;
        for (i, word) in words.iter().enumerate() {
            let (rank, field) = (i / FIELDS.len(), i % FIELDS.len());
            let [first, other] = [words[field], *word].map(u64::from_le_bytes);
            if first != other {
                let what = match FIELDS[field] {
                    (name, true) => format!("{name} ({first} and {other})"),
                    (name, false) => name.to_owned(),
                };
                return Err(Error::Disagreement { rank, what });
            }
        }
        Ok(())
    }
}
