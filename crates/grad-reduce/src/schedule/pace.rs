//! How finely an engine wants a collective cut into chunks.

/// With two levels, messages inside a host overlap those between hosts in all chunks but the first
/// and the last. More chunks than this add little overlap.
const CHUNKS_THAT_OVERLAP: usize = 4;

/// How finely an engine wants a collective cut into chunks. It changes no result.
///
/// The strictest limit decides, but no message is cut much below [its least
/// length](Self::least_message_len). In a collective of plain bytes, two bytes count as one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Pace {
    pub(crate) depth: usize,
    message_bytes: usize,
    message_len: usize,
    chunk_len: usize,
    overlap_len: usize,
    least_message_len: usize,
}

impl Pace {
    /// Keeps up to `depth` exchanges in flight, from 1 to 64, and sets no limit to a chunk's size.
    pub fn new(depth: usize) -> Self {
        Self {
            depth: depth.clamp(1, 64),
            message_bytes: usize::MAX,
            message_len: usize::MAX,
            chunk_len: usize::MAX,
            overlap_len: usize::MAX,
            least_message_len: 4096,
        }
    }

    /// Keeps a packed message to about this many bytes.
    pub fn message_bytes(self, message_bytes: usize) -> Self {
        Self {
            message_bytes,
            ..self
        }
    }

    /// Keeps a packed message to about this many values.
    pub fn message_len(self, message_len: usize) -> Self {
        Self {
            message_len,
            ..self
        }
    }

    /// Keeps a chunk to about this many values, which bounds the scratch memory.
    pub fn chunk_len(self, chunk_len: usize) -> Self {
        Self { chunk_len, ..self }
    }

    /// On two levels, cuts a bucket into up to four chunks of about this many values or more. The
    /// messages inside a host overlap with those between hosts only across chunks.
    pub fn overlap_len(self, overlap_len: usize) -> Self {
        Self {
            overlap_len,
            ..self
        }
    }

    /// Makes chunks larger where a message would have fewer values than about this, as it would
    /// among many ranks. The default is 4,096.
    pub fn least_message_len(self, least_message_len: usize) -> Self {
        Self {
            least_message_len,
            ..self
        }
    }

    /// Every number that decides the chunks, for the ranks to compare in their vote.
    pub(super) fn numbers(self) -> [u64; 7] {
        let Self {
            depth,
            message_bytes,
            message_len,
            chunk_len,
            overlap_len,
            least_message_len,
        } = self;
        [
            depth,
            message_bytes,
            message_len,
            chunk_len,
            overlap_len,
            least_message_len,
            CHUNKS_THAT_OVERLAP,
        ]
        .map(|number| number as u64)
    }

    pub(super) fn chunks(self, load: Load, has_two_levels: bool) -> usize {
        let parts = |whole: usize, part: usize| whole.div_ceil(part.max(1));
        let overlapping = match has_two_levels {
            true => parts(load.len, self.overlap_len).min(CHUNKS_THAT_OVERLAP),
            false => 1,
        };
        let wanted = parts(load.stripe_bytes, self.message_bytes)
            .max(parts(load.stripe_len, self.message_len))
            .max(parts(load.len, self.chunk_len))
            .max(overlapping);
        wanted
            .min(parts(load.stripe_len, self.least_message_len))
            .max(1)
    }
}

/// The size of a collective.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// The values of the whole bucket.
    pub(super) len: usize,
    /// The values of a stripe.
    pub(super) stripe_len: usize,
    /// The bytes that a stripe packs to.
    pub(super) stripe_bytes: usize,
}
