//! Cuts work into tasks, in a way that does not depend on the number of threads.

use std::ops::Range;

/// Values in a task: long enough to stream from memory, and short enough to balance threads.
pub(super) const TASK: usize = 1 << 17;

#[derive(Clone, Copy)]
pub(super) struct Tasks {
    pub(super) parallel: bool,
}

impl Tasks {
    /// Runs `task` on `range` in pieces of `size`, and merges the results in a fixed tree.
    pub(super) fn fold<R: Send>(
        self,
        range: Range<usize>,
        size: usize,
        task: &(dyn Fn(Range<usize>) -> R + Sync),
        merge: fn(R, R) -> R,
    ) -> R {
        if range.len() <= size {
            return task(range);
        }
        let middle = range.start + range.len().div_ceil(size) / 2 * size;
        let left = || self.fold(range.start..middle, size, task, merge);
        let right = || self.fold(middle..range.end, size, task, merge);
        let (left, right) = if self.parallel {
            rayon::join(left, right)
        } else {
            (left(), right())
        };
        merge(left, right)
    }

    pub(super) fn each(self, len: usize, size: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        if len > 0 {
            self.fold(0..len, size, task, |(), ()| ());
        }
    }
}

/// `range` in pieces of `size`.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(size)
        .map(move |start| start..end.min(start + size))
}

/// As many values as `range` has, straight after it.
pub(super) fn after(range: &Range<usize>) -> Range<usize> {
    range.end..range.end + range.len()
}
