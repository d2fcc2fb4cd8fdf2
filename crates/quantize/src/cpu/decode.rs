//! Walks a layout to decode it.

use super::memory::{Ahead, CHUNK, Lines, Scratch, Shared};
use super::source::{Sum, Tensors, Workspace, add};
use super::tasks::{TASK, Tasks, after, pieces};
use crate::Element;
use crate::codec::BLOCK;

pub(super) fn decode<T: Element>(tasks: Tasks, sum: &Sum<'_>, output: &Tensors<'_, Shared<'_, T>>) {
    let parts = sum.how.layout.parts();
    tasks.each(parts.len(), 1, &|tensors| {
        let (tensor, part) = (tensors.start, &parts[tensors.start]);
        tasks.each(part.len, TASK, &|task| {
            let (mut space, mut old) = (Workspace::new(), Scratch::new());
            let has_blocks = part.codec.family().has_blocks();
            for chunk in pieces(task, if has_blocks { BLOCK } else { CHUNK }) {
                let (buffer, range) = output.find(tensor, part, chunk.clone());
                let ahead = Ahead([buffer.lines(after(&range)), Lines::default()]);
                // SAFETY: tensors, their tasks and those tasks' chunks do not overlap.
                let values = unsafe { buffer.range(range) };
                let is_wide = size_of::<T>() == size_of::<T::Wide>();
                if is_wide && has_blocks && chunk.len() == BLOCK && !sum.how.accumulate {
                    let output = bytemuck::cast_slice_mut(values);
                    sum.fill(part, chunk, &mut space, Some(output), ahead);
                    continue;
                }
                sum.fill(part, chunk, &mut space, None, ahead);
                let new = &mut space.values.0[..values.len()];
                if sum.how.accumulate {
                    let old = &mut old.0[..values.len()];
                    sum.simd.run(
                        #[cfg_attr(optimized, inline(always))]
                        || T::widen_all(values, old),
                    );
                    add(sum.simd, new, old);
                }
                sum.simd.run(
                    #[cfg_attr(optimized, inline(always))]
                    || T::narrow_all(new, values),
                );
            }
        });
    });
}
