//! Rotates codes of up to 4 bits back, in integers.
//!
//! Until the scale is applied, decoding is arithmetic on whole numbers, which is exact in any order.
//! So each stage of butterflies runs in the narrowest lanes that hold its results: 4 stages in
//! bytes, 10 in halves of 16 bits, and 6 in whole lanes. Halves are wide enough because the first
//! round leaves a norm of at most 1,024 * 7.5, and four more stages raise no value past 4 times that.

use super::planes::{self, Cells};
use super::signs::Signs;
use crate::codec::{BLOCK, Width};
use crate::cpu::group::{Group, butterflies, each};
use crate::cpu::lanes::{Integers, LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::{Part, each_part};
use crate::reference::rot::LINE;

pub(super) const MAX_BITS: usize = 4;

/// As many vectors as one has lanes.
type Square<L> = [<L as Lanes>::Vector; LANES];

const EVERY_BYTE: u32 = 0x0101_0101;

macro_rules! each_of_16 {
    ($i:ident => $body:expr) => {
        each!($i => $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
}

/// All of both rounds and the `signs` between them, except for [`last_stages`].
#[cfg_attr(optimized, inline(always))]
pub(super) fn rotate<L: Integers>(
    l: L,
    width: Width,
    codes: &[u8],
    signs: &Signs,
    block: &mut [f32; BLOCK],
    ahead: &mut Ahead,
) {
    // The stages on index bits 4 to 7. Their results are kept `bias` too high, so that no byte is
    // negative and borrows from the next. The first result has that bias from the codes themselves,
    // which are not centred.
    let bias = 8 * ((1_u32 << width.bits()) - 1);
    let columns = spread(l, width, codes);
    let mut square = Kept([0; LANES * LANES]);
    ahead.fetch::<8>();
    each_part!(l, part => {
        let (bits, mut bytes) = (width.bits() as u32, [l.splat(0_u32); LANES]);
        let mask = l.splat(((1 << bits) - 1) * EVERY_BYTE);
        each!(strip => {
            let column = part.of(columns[strip]);
            bytes[strip] = l.and(column, mask);
            bytes[8 + strip] = l.and(l.shift_right(column, l.splat(bits)), mask);
        });
        bytes[0] = l.add_bits(bytes[0], l.splat(bias * EVERY_BYTE));
        butterflies!(l, add_bits, sub_bits, bytes; 1 2 4 8);
        bytes[0] = l.sub_bits(bytes[0], l.splat(bias * EVERY_BYTE));
        square.store(l, part, bytes);
    });

    // Each turn makes lines `first` and `first + 1` in the low halves, and those 4 on in the high.
    for (first, sign) in [(0, 1_i8), (2, -1)] {
        // The stages between the bytes of a lane, which are on index bits 8 and 9.
        let (own, other) = (l.splat([1, sign, -1, -sign]), l.splat([1, sign, 1, sign]));
        let mut lines = Kept([0; LANES * LANES]);
        ahead.fetch::<8>();
        each_part!(l, part => {
            let mut halves = [l.splat(0_u32); LANES];
            each_of_16!(v => {
                let (bytes, by) = (square.column(l, part, v), l.splat(16_u32));
                let swapped = l.xor(l.shift_left(bytes, by), l.shift_right(bytes, by));
                halves[v] = l.add_halves(l.weigh_bytes(bytes, own), l.weigh_bytes(swapped, other));
            });
            // The stages on bits 0 to 3 end the first round and begin the second. The first round
            // gathers the bias of 64 bytes in one half.
            butterflies!(l, add_halves, sub_halves, halves; 1 2 4 8);
            halves[0] = l.sub_halves(halves[0], l.splat(if first == 0 { 64 * bias } else { 0 }));
            flip_halves(l, &mut halves, &signs[first..]);
            butterflies!(l, add_halves, sub_halves, halves; 1 2 4 8);
            lines.store(l, part, halves);
        });

        // The stage on bit 9 widens the halves to whole lanes, and those on bits 4 to 6 follow.
        each!(line => {
            ahead.fetch::<6>();
            each_part!(l, part => for (to, sign) in [(first + line, 1_i16), (first + line + 4, -1)] {
                let (mut group, weights) = ([l.splat(0_u32); 8], l.splat([1, sign]));
                each!(v => group[v] = l.weigh_halves(lines.column(l, part, 8 * line + v), weights));
                butterflies!(l, add_bits, sub_bits, group; 1 2 4);
                part.store_group(block, to * LINE, LANES, &group);
            });
        }; 0 1);
    }
}

/// The stages on index bits 7 and 8 of one strip. Returns its results over 512, as floats.
#[cfg_attr(optimized, inline(always))]
pub(super) fn last_stages<L: Integers>(
    l: L,
    block: &[f32; BLOCK],
    strip: usize,
    part: Part<L>,
) -> Group<L> {
    // The last bit of this float is worth 1 / 512. The butterflies add its bits to all eight results.
    const BASE: f32 = 1.5 * 16384.0;
    let mut group = part.load_group(block, strip * LANES, LINE);
    each!(v => group[v] = l.add_bits(group[v], l.splat(BASE)); 0 4);
    butterflies!(l, add_bits, sub_bits, group; 1 2);
    each!(v => group[v] = l.sub(group[v], l.splat(BASE)));
    group
}

/// For each strip, its columns with two lines in each byte: an even one, and the next above it.
#[cfg_attr(optimized, inline(always))]
fn spread<L: Integers>(l: L, width: Width, codes: &[u8]) -> Group<L> {
    let mut columns = [l.splat(0_u32); 8];
    let bits = width.bits() as u32;
    if width == Width::Four {
        each!(strip => columns[strip] = bytemuck::pod_read_unaligned(&codes[64 * strip..][..64]));
    } else {
        let mut cells: Cells = [[0; LINE]; 2];
        planes::read(width, codes, &mut cells);
        each!(strip => {
            let high = l.shift_left(l.load(&cells[1], strip * LANES), l.splat(16_u32));
            let eights = l.xor(l.load(&cells[0], strip * LANES), high);
            let fours = l.select(0xffff, eights, l.shift_left(eights, l.splat(16 - 4 * bits)));
            columns[strip] = l.select(0x00ff_00ff, fours, l.shift_left(fours, l.splat(8 - 2 * bits)));
        });
    }
    columns
}

/// A square that is stored by rows and loaded by columns.
#[repr(align(64))]
struct Kept([u32; LANES * LANES]);

impl Kept {
    /// Transposes each quarter by itself, which moves no value between parts.
    #[cfg_attr(optimized, inline(always))]
    fn store<L: Integers>(&mut self, l: L, part: Part<L>, mut rows: Square<L>) {
        each!(v => {
            let [a, b, c, d] = [rows[v], rows[v + 1], rows[v + 2], rows[v + 3]];
            let (ac, bd) = ([l.zip_low(a, c), l.zip_high(a, c)], [l.zip_low(b, d), l.zip_high(b, d)]);
            (rows[v], rows[v + 1]) = (l.zip_low(ac[0], bd[0]), l.zip_high(ac[0], bd[0]));
            (rows[v + 2], rows[v + 3]) = (l.zip_low(ac[1], bd[1]), l.zip_high(ac[1], bd[1]));
        }; 0 4 8 12);
        each!(v => [rows[v], rows[v + 4]] = l.unzip::<4>(rows[v], rows[v + 4]); 0 1 2 3 8 9 10 11);
        each_of_16!(v => part.store(&mut self.0, v * LANES, rows[v]));
    }

    #[cfg_attr(optimized, inline(always))]
    fn column<L: Integers>(&self, l: L, part: Part<L>, index: usize) -> L::Vector {
        let at = index % 8 * LANES;
        let (upper, lower) = (l.load(&self.0, at), l.load(&self.0, at + 8 * LANES));
        part.of(l.unzip::<8>(upper, lower)[index / 8])
    }
}

/// Applies the second round's signs. Each vector is one column of every strip. Its first 8 lanes
/// are in the line of `signs[0]`, and the others in the next.
#[cfg_attr(optimized, inline(always))]
fn flip_halves<L: Integers>(l: L, halves: &mut Square<L>, signs: &[[u32; 4]]) {
    const TO_THE_TOP: [u32; LANES] = [28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4, 0];
    let shifts = l.load(&TO_THE_TOP, 0);
    each!(word => {
        let mut nibbles = [l.splat(0_u32); 2];
        each!(half => {
            let (one, next) = (l.splat(signs[4 * half][word]), l.splat(signs[4 * half + 1][word]));
            nibbles[half] = l.unzip::<8>(l.shift_left(one, shifts), l.shift_left(next, shifts))[0];
        }; 0 1);
        // Each half starts with the signs of four columns. Its last bit keeps it from being zero.
        let both = l.select(0xffff, l.shift_right(nibbles[0], l.splat(16_u32)), nibbles[1]);
        let both = l.select(0xf000_f000, both, l.splat(0x0001_0001_u32));
        each!(bit => {
            let column = 4 * bit + word;
            let signs = l.shift_left(both, l.splat(3 - bit as u32));
            halves[column] = l.negate_halves(halves[column], signs);
        }; 0 1 2 3);
    }; 0 1 2 3);
}
