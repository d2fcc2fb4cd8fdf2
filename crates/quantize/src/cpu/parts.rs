//! Work on some lanes at a time, where a group of whole vectors would not fit the registers.
//!
//! The code still handles whole vectors. But only one part of each is loaded and stored, so the
//! compiler drops all work on the others. That work must not move values between parts.

use bytemuck::Pod;

use super::group::{Group, each};
use super::lanes::{LANES, Lanes};

/// Repeats a statement for each [`Part`] of an instruction set's vectors.
macro_rules! each_part {
    ($l:ident, $part:ident => $body:expr) => {
        each!(index => if let Some($part) = $crate::cpu::parts::Part::new($l, index) {
            $body
        }; 0 1)
    };
}
pub(super) use each_part;

/// One of the [`Lanes::PARTS`] equal ranges of a vector's lanes.
#[derive(Clone, Copy)]
pub(super) struct Part<L> {
    l: L,
    start: usize,
}

impl<L: Lanes> Part<L> {
    const LEN: usize = LANES / L::PARTS;

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn new(l: L, index: usize) -> Option<Self> {
        let start = index * Self::LEN;
        (start < LANES).then_some(Self { l, start })
    }

    /// This part of the vector at `at`. The other lanes are zero.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn load<T: Pod>(self, values: &[T], at: usize) -> L::Vector {
        let mut lanes = [T::zeroed(); LANES];
        lanes[self.start..][..Self::LEN].copy_from_slice(&values[at + self.start..][..Self::LEN]);
        self.l.load(&lanes, 0)
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn store<T: Pod>(self, values: &mut [T], at: usize, vector: L::Vector) {
        let lanes: [T; LANES] = bytemuck::cast(vector);
        values[at + self.start..][..Self::LEN].copy_from_slice(&lanes[self.start..][..Self::LEN]);
    }

    /// The vector with zeros in all other lanes.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn of(self, vector: L::Vector) -> L::Vector {
        self.load(&bytemuck::cast::<_, [u32; LANES]>(vector), 0)
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn load_group(self, block: &[f32], start: usize, stride: usize) -> Group<L> {
        let mut group = [self.l.splat(0_u32); 8];
        each!(v => group[v] = self.load(block, start + v * stride));
        group
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn store_group(
        self,
        block: &mut [f32],
        start: usize,
        stride: usize,
        group: &Group<L>,
    ) {
        each!(v => self.store(block, start + v * stride, group[v]));
    }
}
