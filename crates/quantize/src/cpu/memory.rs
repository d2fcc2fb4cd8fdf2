//! Buffers that threads share, scratch space, and prefetching.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::lanes::LANES;

/// A mutable slice whose disjoint ranges are handed to several threads.
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the values are reached only through `range`, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(super) fn new(slice: &'a mut [T]) -> Self {
        Self {
            start: slice.as_mut_ptr(),
            len: slice.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// Nothing else may use these values while the result lives.
    #[expect(
        clippy::mut_from_ref,
        reason = "exclusive access is the caller's promise"
    )]
    pub(super) unsafe fn range(&self, range: Range<usize>) -> &mut [T] {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "lengths were checked"
        );
        // SAFETY: the range is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    pub(super) fn lines(&self, range: Range<usize>) -> Lines {
        Lines::new(self.start, self.len, range)
    }
}

/// Values that are worked on at a time, so that all scratch stays in the first-level cache.
pub(super) const CHUNK: usize = 2048;

/// A chunk on the stack, with room for a last vector that runs past its end.
#[repr(align(64))]
pub(super) struct Scratch<T>(pub(super) [T; CHUNK + LANES]);

impl<T: Pod> Scratch<T> {
    pub(super) fn new() -> Self {
        Self([T::zeroed(); CHUNK + LANES])
    }
}

/// Memory that will be needed next. Making one may start [`look_up_pages`] for what lies beyond it.
#[derive(Clone, Copy, Default)]
pub(super) struct Lines {
    next: usize,
    end: usize,
}

impl Lines {
    fn new<T>(start: *const T, len: usize, range: Range<usize>) -> Self {
        let address = |at: usize| start.wrapping_add(at.min(len)).expose_provenance();
        let (next, end) = (address(range.start), address(range.end));
        look_up_pages(next..end, address(len));
        Self { next, end }
    }

    pub(super) fn of<T>(slice: &[T], range: Range<usize>) -> Self {
        Self::new(slice.as_ptr(), slice.len(), range)
    }

    /// Starts to fetch `COUNT` more cache lines. Arithmetic on a chunk makes no memory traffic, so
    /// without this the two would take turns instead of overlapping.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn fetch<const COUNT: usize>(&mut self) {
        if self.next < self.end {
            for _ in 0..COUNT {
                prefetch(std::ptr::with_exposed_provenance(self.next));
                self.next += 64;
            }
        }
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn fetch_all(mut self) {
        while self.next < self.end {
            self.fetch::<1>();
        }
    }
}

/// The first prefetch in a page stalls an AMD core until the page's address is translated, which is
/// slow in a virtual machine. So whenever the needed bytes enter a new group of pages, this touches
/// all pages of the group after it, up to `limit`, and their translations overlap.
#[inline]
fn look_up_pages(needed: Range<usize>, limit: usize) {
    const PAGE: usize = 4096;
    const GROUP: usize = 8 * PAGE;
    if needed.start / GROUP != needed.end / GROUP {
        let first = (needed.end / GROUP + 1) * GROUP;
        for page in (first..limit.min(first + GROUP)).step_by(PAGE) {
            prefetch(std::ptr::with_exposed_provenance(page));
        }
    }
}

#[cfg_attr(optimized, inline(always))]
fn prefetch(address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// The values and the residual of the next chunk.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead(pub(super) [Lines; 2]);

impl Ahead {
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn fetch<const COUNT: usize>(&mut self) {
        self.0[0].fetch::<COUNT>();
        self.0[1].fetch::<COUNT>();
    }
}
