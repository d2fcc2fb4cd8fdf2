//! The random signs of a rotation's two rounds.

use crate::cpu::group::{Group, each};
use crate::cpu::lanes::{LANES, Lanes};
use crate::reference::rot::{MIX32, WORD_STEP};

/// A lane's index divided by 4, and its remainder.
pub(super) const QUAD: [u32; LANES] = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3];
pub(super) const IN_QUAD: [u32; LANES] = [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3];

/// What each word of a round's signs adds to the round's key: in their order, and by columns.
const WORD_STEPS: [[u32; 32]; 2] = {
    let (mut steps, mut word) = ([[0_u32; 32]; 2], 0);
    while word < 32 {
        steps[0][word] = WORD_STEP.wrapping_mul(word as u32);
        steps[1][word % 4 * 8 + word / 4] = steps[0][word];
        word += 1;
    }
    steps
};

/// The 32 words of a round's signs.
pub(super) type Signs = [[u32; 4]; 8];

/// The signs of both rounds. The alignment makes the compiler align a kernel's whole stack frame,
/// without which each register that it spills would straddle two cache lines.
#[repr(align(64))]
pub(super) struct Rounds(pub(super) [Signs; 2]);

impl Rounds {
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn new(l: impl Lanes, keys: [u32; 2]) -> Self {
        Self::in_order(l, keys, [0, 0])
    }

    /// The second round's word for column `k` of a quad and a line is at `8 * k + line`.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn by_columns(l: impl Lanes, keys: [u32; 2]) -> Self {
        Self::in_order(l, keys, [0, 1])
    }

    #[cfg_attr(optimized, inline(always))]
    fn in_order(l: impl Lanes, keys: [u32; 2], orders: [usize; 2]) -> Self {
        let mut rounds = Self(Default::default());
        each!(part => {
            let (round, at) = (part / 2, part % 2 * LANES);
            let mut x = l.add_bits(l.splat(keys[round]), l.load(&WORD_STEPS[orders[round]], at));
            x = l.mul_bits(l.xor(x, l.shift_right(x, l.splat(16_u32))), l.splat(MIX32[0]));
            x = l.mul_bits(l.xor(x, l.shift_right(x, l.splat(13_u32))), l.splat(MIX32[1]));
            x = l.xor(x, l.shift_right(x, l.splat(16_u32)));
            l.store(rounds.0[round].as_flattened_mut(), at, x);
        }; 0 1 2 3);
        rounds
    }
}

/// Gives lane `i` word `word[i]`, from bit `bit[i]` on.
#[cfg_attr(optimized, inline(always))]
pub(super) fn bits_of_lanes<L: Lanes>(
    l: L,
    words: &[u32; 4],
    [word, bit]: [[u32; LANES]; 2],
) -> L::Vector {
    let mut of_lane = [0; LANES];
    each!(lane => of_lane[lane] = words[word[lane] as usize]; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    l.shift_right(l.load(&of_lane, 0), l.load(&bit, 0))
}

/// Negates values of a group by its four words of a round's signs. Lane `i` of vector `v` takes
/// bit `4 * v + bit[i]` of word `word[i]`.
#[cfg_attr(optimized, inline(always))]
pub(super) fn flip_signs<L: Lanes>(
    l: L,
    group: &mut Group<L>,
    words: &[u32; 4],
    order: [[u32; LANES]; 2],
) {
    let x = bits_of_lanes(l, words, order);
    each!(v => {
        let sign = l.and(l.shift_left(x, l.splat(31 - 4 * v as u32)), l.splat(-0.0_f32));
        group[v] = l.xor(group[v], sign);
    });
}
