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
pub(crate) struct Copied {
    pub(crate) starts: [usize; 2],
    pub(crate) len: usize,
}

/// Joins ranges that touch in both buffers, and then makes one copy of each series of like ranges.
/// A chunk's pieces of equal shards thus take one call, however many ranks there are.
pub(crate) fn copies(
    buffers: [Buffer; 2],
    ranges: impl IntoIterator<Item = Copied>,
) -> Vec<Coding> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|range| range.len > 0).collect();
    ranges.dedup_by(|next, kept| {
        let touches = next.starts == kept.starts.map(|start| start + kept.len);
        if touches {
            kept.len += next.len;
        }
        touches
    });
    let (mut codings, mut rest) = (Vec::new(), &ranges[..]);
    while let Some(&Copied { starts, len }) = rest.first() {
        let series = rest.get(1).and_then(|second| pitches(rest[0], *second));
        let continues = |pair: &&[Copied]| series.is_some() && pitches(pair[0], pair[1]) == series;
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

/// The distances between two ranges, if they can be rows of one copy.
fn pitches(first: Copied, second: Copied) -> Option<[usize; 2]> {
    let pitch = |side: usize| {
        let pitch = second.starts[side].checked_sub(first.starts[side])?;
        (first.len == second.len && (first.len..=MOST_PITCH).contains(&pitch)).then_some(pitch)
    };
    Some([pitch(0)?, pitch(1)?])
}
