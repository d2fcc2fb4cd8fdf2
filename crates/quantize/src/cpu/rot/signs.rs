//! The random signs of a rotation's two rounds.

use crate::cpu::group::{Group, each};
use crate::cpu::lanes::{LANES, Lanes};
use crate::reference::rot::{MIX32, WORD_STEP};

/// A lane's index divided by 4, and its remainder.
pub(super) const QUAD: [u32; LANES] = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3];
pub(super) const IN_QUAD: [u32; LANES] = [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3];

/// What each word of a round's signs adds to the round's key.
const WORD_STEPS: [u32; 32] = {
    let (mut steps, mut word) = ([0_u32; 32], 1);
    while word < 32 {
        steps[word] = steps[word - 1].wrapping_add(WORD_STEP);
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
        let mut rounds = Self(Default::default());
        each!(part => {
            let (round, at) = (part / 2, part % 2 * LANES);
            let mut x = l.add_bits(l.splat(keys[round]), l.load(&WORD_STEPS, at));
            x = l.mul_bits(l.xor(x, l.shift_right(x, l.splat(16_u32))), l.splat(MIX32[0]));
            x = l.mul_bits(l.xor(x, l.shift_right(x, l.splat(13_u32))), l.splat(MIX32[1]));
            x = l.xor(x, l.shift_right(x, l.splat(16_u32)));
            l.store(rounds.0[round].as_flattened_mut(), at, x);
        }; 0 1 2 3);
        rounds
    }
}

/// Negates values of a group by its four words of a round's signs. Lane `i` of vector `v` takes
/// bit `4 * v + bit[i]` of word `word[i]`.
#[cfg_attr(optimized, inline(always))]
pub(super) fn flip_signs<L: Lanes>(
    l: L,
    group: &mut Group<L>,
    words: &[u32; 4],
    [word, bit]: [[u32; LANES]; 2],
) {
    let mut of_lane = [0; LANES];
    each!(lane => of_lane[lane] = words[word[lane] as usize]; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    let x = l.shift_right(l.load(&of_lane, 0), l.load(&bit, 0));
    each!(v => {
        let sign = l.and(l.shift_left(x, l.splat(31 - 4 * v as u32)), l.splat(-0.0_f32));
        group[v] = l.xor(group[v], sign);
    });
}
