//! A block as its changes from a base. The smaller an old value is, the likelier its change.

use super::masks::{Masks, SPAN, apart};
use super::streams::{Reader, Streams, Writer};
use super::words::{Exponent, Word, span};
use super::{Scratch, WORDS};
use crate::Result;
use crate::lossless::{CLASSES, class, damaged};

/// Fills `scratch.members` with the values of each class, and `scratch.chosen` with those that
/// differ in `new`. Returns the size of each class.
#[cfg_attr(optimized, inline(always))]
fn classify<W: Word>(
    masks: impl Masks,
    (exponent, top): (Exponent, u8),
    (old, new): (&[W], Option<&[W]>),
    scratch: &mut Scratch,
) -> [usize; CLASSES] {
    let (words, mut spare) = (old.len().div_ceil(SPAN), [[W::zeroed(); SPAN]; 2]);
    let [spare_old, spare_new] = &mut spare;
    let (chosen, members) = (&mut scratch.chosen[..words], &mut *scratch.members);
    for (index, chosen) in chosen.iter_mut().enumerate().take(WORDS) {
        let (old, present) = span(old, index, spare_old);
        *chosen = match new {
            Some(new) => masks.differing(old, span(new, index, spare_new).0),
            None => 0,
        };
        let [a, b, c] = masks.classes(old, exponent, top);
        let (lows, highs) = (
            [!a & !b, a & !b, !a & b, a & b],
            [!c & present, c & present],
        );
        for (class, members) in members.iter_mut().enumerate() {
            members[index] = lows[class % 4] & highs[class / 4];
        }
    }
    let mut sizes = [0; CLASSES];
    for (size, members) in sizes.iter_mut().zip(&*members) {
        for mask in &members[..words] {
            *size += mask.count_ones() as usize;
        }
    }
    sizes
}

/// The exponent at which the classes start: just above those of most values.
fn top(exponent: Exponent, old: &[impl Word]) -> u8 {
    let counts = exponent.sample(old);
    let mut above = counts.iter().sum::<u16>() / 8;
    let is_reached = |count: &u16| above.checked_sub(*count).map(|left| above = left).is_none();
    counts.iter().rposition(is_reached).unwrap_or_default() as u8
}

/// The code for steps with these numbers of bits: 0 if all are single units, or else one more than
/// the order of the shortest Exp-Golomb code.
fn order(counts: &[u32; 32]) -> u32 {
    let used = &counts[..counts.iter().rposition(|&count| count > 0).unwrap_or(0) + 1];
    let sixteenths = |order: usize| -> usize {
        // A code is two bits longer if adding 2^order to the number carries.
        let len = |bits: usize| match bits.checked_sub(order + 1) {
            None => 16 * (order + 1),
            Some(more) => 16 * (order + 1 + 2 * more) + (32 >> more),
        };
        (used.iter().enumerate()).fold(0, |sum, (bits, &count)| sum + count as usize * len(bits))
    };
    (0..used.len() - 1)
        .min_by_key(|&order| sixteenths(order))
        .map_or(0, |order| order as u32 + 1)
}

pub(super) fn encode<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    (old, new): (&[W], &[W]),
    scratch: &mut Scratch,
    out: &mut Streams<Writer<'_>>,
) {
    let (top, words) = (top(exponent, old), old.len().div_ceil(SPAN));
    let sizes = apart!(
        masks,
        classify(masks, (exponent, top), (old, Some(new)), scratch)
    );
    let changed = &scratch.chosen[..words];
    let steps = apart!(masks, list(changed, &mut scratch.places));
    let counts = apart!(masks, measure((exponent, top), (old, new), steps));

    out.fields.put(top.into(), 8);
    let orders = counts.each_ref().map(order);
    for class in 0..CLASSES {
        let count = counts[class].iter().sum::<u32>() as usize;
        let members = (&scratch.members[class][..words], sizes[class]);
        apart!(masks, out.put_subset(masks, members, (changed, count)));
        out.fields
            .put(orders[class].into(), if count > 0 { 5 } else { 0 });
    }
    apart!(masks, put_steps(steps, orders, out));
}

pub(super) fn apply<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    values: &mut [W],
    scratch: &mut Scratch,
    input: &mut Streams<Reader<'_>>,
) -> Result<()> {
    let (top, words) = (input.fields.take(8) as u8, values.len().div_ceil(SPAN));
    let sizes = apart!(
        masks,
        classify(masks, (exponent, top), (values, None), scratch)
    );
    let (changed, mut orders) = (&mut scratch.chosen[..words], [0; CLASSES]);
    for class in 0..CLASSES {
        let members = (&scratch.members[class][..words], sizes[class]);
        let count = apart!(masks, input.take_subset(masks, members, changed))?;
        orders[class] = input.fields.take(if count > 0 { 5 } else { 0 }) as u32;
    }
    let places = apart!(masks, list(changed, &mut scratch.places));
    apart!(
        masks,
        take_steps((exponent, top), places, orders, values, input)
    )
}

/// The index of each value that the masks have.
#[cfg_attr(optimized, inline(always))]
fn list<'a>(changed: &[u64], out: &'a mut Vec<u64>) -> &'a mut [u64] {
    let room = 4 + changed
        .iter()
        .map(|mask| mask.count_ones() as usize)
        .sum::<usize>();
    out.resize(room.max(out.len()), 0);
    let mut len = 0;
    for (index, mut mask) in changed.iter().copied().enumerate() {
        // Four are written whether the mask has them or not, so a sparse one costs no wrong guess.
        let (mut at, end) = (len, len + mask.count_ones() as usize);
        loop {
            for place in &mut out[at..at + 4] {
                *place = (index * SPAN) as u64 + u64::from(mask.trailing_zeros());
                mask &= mask.wrapping_sub(1);
            }
            at += 4;
            if mask == 0 {
                break;
            }
        }
        len = end;
    }
    &mut out[..len]
}

/// Replaces each index with its value's step: the size less one, above the sign and three bits of
/// class. Returns how many of each class's sizes have each number of bits.
#[cfg_attr(optimized, inline(always))]
fn measure<W: Word>(
    (exponent, top): (Exponent, u8),
    (old, new): (&[W], &[W]),
    steps: &mut [u64],
) -> [[u32; 32]; CLASSES] {
    let (mut counts, unused) = ([[0; 32]; CLASSES], 32 - W::BITS);
    for each in steps {
        let (old, new) = (old[*each as usize], new[*each as usize]);
        let step = (new.get().wrapping_sub(old.get()) << unused) as i32 >> unused;
        let (class, more) = (class(top, exponent.of(old)), step.unsigned_abs() - 1);
        counts[usize::from(class) % CLASSES][(32 - more.leading_zeros()) as usize % 32] += 1;
        *each = u64::from(more) << 4 | u64::from(step < 0) << 3 | u64::from(class);
    }
    counts
}

#[cfg_attr(optimized, inline(always))]
fn put_steps(steps: &[u64], orders: [u32; CLASSES], out: &mut Streams<Writer<'_>>) {
    // A class without a code takes the same path with no unary part, which saves a branch.
    let codes = orders.map(|order| (u32::from(order > 0), order.saturating_sub(1)));
    let mut own = std::mem::take(out);
    for &step in steps {
        let (has_code, order) = codes[step as usize % CLASSES];
        let shifted = (step >> 4) + (1 << order);
        let width = 63 - shifted.leading_zeros();
        own.unary.put(
            u64::from(has_code) << (width - order),
            width - order + has_code,
        );
        own.fields
            .put((shifted - (1 << width)) << 1 | step >> 3 & 1, width + 1);
    }
    *out = own;
}

#[cfg_attr(optimized, inline(always))]
fn take_steps<W: Word>(
    (exponent, top): (Exponent, u8),
    places: &[u64],
    orders: [u32; CLASSES],
    values: &mut [W],
    input: &mut Streams<Reader<'_>>,
) -> Result<()> {
    let codes = orders.map(|order| (u32::from(order > 0), order.saturating_sub(1)));
    let mut own = std::mem::take(input);
    for &place in places {
        let value = &mut values[place as usize];
        let (has_code, order) = codes[usize::from(class(top, exponent.of(*value))) % CLASSES];
        let zeros = own.unary.short_unary() & has_code.wrapping_neg();
        own.unary.skip(zeros + has_code);
        let width = order + zeros;
        if width >= 32 {
            return Err(damaged("a number is too large"));
        }
        let field = own.fields.take(width + 1);
        let step = ((1 << width) + (field >> 1) - (1 << order) + 1) as u32;
        let down = (field as u32 & 1).wrapping_neg();
        *value = W::new(value.get().wrapping_add((step ^ down).wrapping_sub(down)));
    }
    *input = own;
    Ok(())
}
