//! A block by itself. Its exponents are coded, and its signs and mantissas are stored.

use std::cmp::Reverse;

use super::Scratch;
use super::masks::{Masks, SPAN, apart, places};
use super::streams::{Reader, Streams, Writer};
use super::words::{Exponent, Word};
use crate::Result;

const MOST_USUAL: usize = 15;

/// Marks all values as left, and gives the number of their masks.
#[cfg_attr(optimized, inline(always))]
fn all(len: usize, left: &mut [u64]) -> usize {
    let words = len.div_ceil(SPAN);
    left[..words].fill(u64::MAX);
    left[words - 1] >>= words * SPAN - len;
    words
}

#[cfg_attr(optimized, inline(always))]
pub(super) fn encode<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    values: &[W],
    scratch: &mut Scratch,
    out: &mut Streams<Writer<'_>>,
) {
    let counts = exponent.sample(values);
    let mut usual: Vec<u8> = (0..=255).filter(|&e| counts[usize::from(e)] > 0).collect();
    usual.sort_by_key(|&each| Reverse(counts[usize::from(each)]));
    usual.truncate(MOST_USUAL);
    let exponents = &mut scratch.exponents;
    exponents.resize(values.len().div_ceil(SPAN), [0; SPAN]);
    for (byte, &value) in exponents.as_flattened_mut().iter_mut().zip(values) {
        *byte = exponent.of(value);
    }

    let words = all(values.len(), &mut scratch.members[0]);
    let (left, chosen) = (
        &mut scratch.members[0][..words],
        &mut scratch.chosen[..words],
    );
    let mut left_len = values.len();
    out.fields.put(usual.len() as u64, 4);
    for each in usual {
        let mut count = 0;
        for ((chosen, left), bytes) in chosen.iter_mut().zip(&*left).zip(&*exponents) {
            *chosen = left & !masks.differing(bytemuck::cast_ref(bytes), &[[each]; SPAN]);
            count += chosen.count_ones() as usize;
        }
        out.fields.put(each.into(), exponent.width);
        apart!(
            masks,
            out.put_subset(masks, (left, left_len), (chosen, count))
        );
        (left.iter_mut().zip(&*chosen)).for_each(|(left, chosen)| *left ^= chosen);
        left_len -= count;
    }
    for (&left, bytes) in left.iter().zip(&*exponents) {
        for place in places(left) {
            out.fields.put(bytes[place].into(), exponent.width);
        }
    }

    let (low, width) = ((1 << exponent.shift) - 1, W::BITS - exponent.width);
    let rest = |value: W| value.get() & low | value.get() >> exponent.width & !low;
    let bytes = out
        .fields
        .whole_bytes(if width == 8 { values.len() } else { 0 });
    for (byte, &value) in bytes.iter_mut().zip(values) {
        *byte = rest(value) as u8;
    }
    if width != 8 && width != 0 {
        for &value in values {
            out.fields.put(rest(value).into(), width);
        }
    }
}

#[cfg_attr(optimized, inline(always))]
pub(super) fn decode<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    values: &mut [W],
    scratch: &mut Scratch,
    input: &mut Streams<Reader<'_>>,
) -> Result<()> {
    let words = all(values.len(), &mut scratch.members[0]);
    let (left, chosen) = (
        &mut scratch.members[0][..words],
        &mut scratch.chosen[..words],
    );
    let (exponents, mut left_len) = (&mut scratch.exponents, values.len());
    exponents.resize(words, [0; SPAN]);
    for _ in 0..input.fields.take(4) {
        let each = input.fields.take(exponent.width) as u8;
        chosen.fill(0);
        left_len -= apart!(masks, input.take_subset(masks, (left, left_len), chosen))?;
        for ((&chosen, left), bytes) in chosen.iter().zip(&mut *left).zip(&mut *exponents) {
            masks.fill(bytes, chosen, each);
            *left ^= chosen;
        }
    }
    for (&left, bytes) in left.iter().zip(&mut *exponents) {
        for place in places(left) {
            bytes[place] = input.fields.take(exponent.width) as u8;
        }
    }

    let (low, width) = ((1 << exponent.shift) - 1, W::BITS - exponent.width);
    let whole = |byte: u8, rest: u32| {
        W::new(rest & low | u32::from(byte) << exponent.shift | (rest & !low) << exponent.width)
    };
    let bytes = input
        .fields
        .whole_bytes(if width == 8 { values.len() } else { 0 })?;
    let pairs = values.iter_mut().zip(exponents.as_flattened());
    if width == 8 {
        for ((value, &byte), &rest) in pairs.zip(bytes) {
            *value = whole(byte, rest.into());
        }
    } else {
        for (value, &byte) in pairs {
            *value = whole(byte, input.fields.take(width) as u32);
        }
    }
    Ok(())
}
