//! Copies ranges of bytes in as few calls as possible.

use super::{Action, Buffer, Coding};

/// The largest distance between rows that CUDA's copies take.
const MOST_PITCH: usize = i32::MAX as usize;

/// Rows of equal length, which lie at equal distances where they are read and where they are written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) len: usize,
    /// The bytes from one row's start to the next one's: where they are read, and where written.
    pub(crate) pitches: [usize; 2],
}

/// `len` bytes to copy, with their start where they are read and their start where they are written.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) starts: [usize; 2],
    pub(crate) len: usize,
}

/// Joins spans that touch in both buffers, and then makes one copy of each series of like spans.
/// A chunk's pieces of equal shards thus take one call, however many ranks there are.
pub(crate) fn copies(buffers: [Buffer; 2], spans: impl IntoIterator<Item = Span>) -> Vec<Coding> {
    let mut spans: Vec<_> = spans.into_iter().filter(|span| span.len > 0).collect();
    spans.dedup_by(|next, kept| {
        let touches = next.starts == kept.starts.map(|start| start + kept.len);
        if touches {
            kept.len += next.len;
        }
        touches
    });
    let (mut codings, mut rest) = (Vec::new(), &spans[..]);
    while let Some(&Span { starts, len }) = rest.first() {
        let series = rest.get(1).and_then(|second| pitches(rest[0], *second));
        let continues = |pair: &&[Span]| series.is_some() && pitches(pair[0], pair[1]) == series;
        let count = 1 + rest.windows(2).take_while(continues).count();
        let pitches = series.unwrap_or([len; 2]);
        let [from, to] =
            [0, 1].map(|side| buffers[side].at(starts[side], (count - 1) * pitches[side] + len));
        let rows = Rows {
            count,
            len,
            pitches,
        };
        codings.push(Coding::new(Action::Copy(rows), from, to));
        rest = &rest[count..];
    }
    codings
}

/// The distances between two spans, if they can be rows of one copy.
fn pitches(first: Span, second: Span) -> Option<[usize; 2]> {
    let pitch = |side: usize| {
        let pitch = second.starts[side].checked_sub(first.starts[side])?;
        (first.len == second.len && (first.len..=MOST_PITCH).contains(&pitch)).then_some(pitch)
    };
    Some([pitch(0)?, pitch(1)?])
}
