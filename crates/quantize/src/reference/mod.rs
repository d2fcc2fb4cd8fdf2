//! The definition of every codec, in plain scalar code. It is slow: use it to check results.
//!
//! Decoding gives the same bits here as on [`Cpu`](crate::Cpu) and on a GPU, but for the payload of
//! a NaN. Encoders may round in their own ways. Those of the rotated codecs are held to this one's
//! error. Those of CNTK's codecs give its bytes, except that the order of a column's sums moves its
//! bounds by rounding.

pub(crate) mod cntk;
pub(crate) mod columns;
mod lossless;
pub(crate) mod rot;
pub(crate) mod rows;

pub use lossless::apply_lossless;

use crate::codec::Family;
use crate::element::Float;
use crate::layout::Part;
use crate::operation::check_len;
use crate::{Decode, Element, Encode, HostResidual, Layout, Residual, Result, Wide};

/// Packs `values`, as [`Cpu::encode`](crate::Cpu::encode) does.
///
/// # Errors
/// If a buffer's length or type does not fit the layout.
pub fn encode<T: Element>(
    how: Encode<'_>,
    values: &[T],
    residual: HostResidual<'_, T::Wide>,
    packed: &mut [u8],
) -> Result<()> {
    how.check::<T>(residual.lens(), packed.len())?;
    check_len("the input", how.layout.len(), values.len())?;
    let table = how.extras.on_host()?;
    let mut residual = match residual {
        Residual::None => None,
        Residual::InPlace(both) => Some(both),
        Residual::Separate(old, new) => {
            new.copy_from_slice(old);
            Some(new)
        }
    };
    for unit in units(how.layout) {
        let mut input: Vec<_> = values[unit.values()]
            .iter()
            .map(|value| value.widen())
            .collect();
        let mut residual = residual.as_mut().map(|all| &mut all[unit.values()]);
        for (input, &mut old) in input
            .iter_mut()
            .zip(residual.iter_mut().flat_map(|r| &mut **r))
        {
            *input = *input + old;
        }
        encode_unit(&unit, how.seed, table, &input, &mut packed[unit.bytes()]);
        if let Some(residual) = residual {
            let mut decoded: Vec<T::Wide> = decode_unit(&unit, how.seed, &packed[unit.bytes()]);
            restore_columns(&unit, table, &mut decoded);
            for (new, (&input, decoded)) in residual.iter_mut().zip(input.iter().zip(decoded)) {
                *new = (input - decoded).finite_or_zero();
            }
        }
    }
    Ok(())
}

/// Unpacks `packed`, as [`Cpu::decode`](crate::Cpu::decode) does.
///
/// # Errors
/// If a buffer's length or type does not fit the layout.
pub fn decode<T: Element>(how: Decode<'_>, packed: &[u8], values: &mut [T]) -> Result<()> {
    how.check::<T>(packed.len())?;
    check_len("the output", how.layout.len(), values.len())?;
    let (tables, stride) = (how.extras.on_host()?, how.table_stride());
    for unit in units(how.layout) {
        let input = |i: usize| {
            let bytes = &packed[i * how.layout.packed_len()..][unit.bytes()];
            let mut term = decode_unit::<T::Wide>(&unit, how.seed.wrapping_add(i as u64), bytes);
            let own_table = tables.filter(|_| stride > 0).map(|all| &all[i * stride..]);
            restore_columns(&unit, own_table, &mut term);
            term
        };
        let sum = (1..how.inputs).fold(input(0), |sum, i| {
            sum.into_iter()
                .zip(input(i))
                .map(|(sum, term)| sum + term)
                .collect()
        });
        let mut scaled = Vec::from_iter(sum.into_iter().map(|sum| sum * Float::of(how.factor)));
        restore_columns(&unit, tables.filter(|_| stride == 0), &mut scaled);
        for (value, scaled) in values[unit.values()].iter_mut().zip(scaled) {
            *value = T::narrow(if how.accumulate {
                value.widen() + scaled
            } else {
                scaled
            });
        }
    }
    Ok(())
}

/// Decodes, sums and encodes again, as [`Cpu::recode`](crate::Cpu::recode) does.
///
/// # Errors
/// If the layouts hold different tensors, or a buffer's length or type does not fit its layout.
pub fn recode<F: Wide>(
    from: Decode<'_>,
    inputs: &[u8],
    to: Encode<'_>,
    residual: HostResidual<'_, F>,
    packed: &mut [u8],
) -> Result<()> {
    from.check::<F>(inputs.len())?;
    from.check_recode(to)?;
    let mut sum = vec![F::ZERO; from.layout.len()];
    decode(from, inputs, &mut sum)?;
    encode(to, &sum, residual, packed)
}

fn units(layout: &Layout) -> impl Iterator<Item = Part> {
    layout
        .parts()
        .iter()
        .flat_map(|part| (0..part.units()).map(|i| part.select(i..i + 1)))
}

/// Multiplies a block's values by their columns' factors. What is finite stays finite.
fn restore_columns<F: Wide>(unit: &Part, table: Option<&[f32]>, values: &mut [F]) {
    if let Some([_, factors]) = unit.rows.columns(table) {
        for (value, &factor) in values.iter_mut().zip(factors) {
            *value = value.saturating_mul(factor);
        }
    }
}

fn encode_unit<F: Wide>(
    unit: &Part,
    seed: u64,
    table: Option<&[f32]>,
    values: &[F],
    packed: &mut [u8],
) {
    match unit.codec.family() {
        Family::Rot(width) => {
            let columns = unit.rows.columns(table);
            let block = std::array::from_fn(|i| {
                let value = values.get(i).map_or(0.0, |value| value.as_f64() as f32);
                columns.map_or(value, |[reciprocals, _]| value * reciprocals[i])
            });
            rot::encode(
                width,
                unit.rows,
                rot::block_key(seed, unit.first_block),
                block,
                packed,
            );
        }
        Family::Cntk { .. } => cntk::encode(unit, values, packed),
        Family::Exact => packed.copy_from_slice(bytemuck::cast_slice(values)),
    }
}

fn decode_unit<F: Wide>(unit: &Part, seed: u64, packed: &[u8]) -> Vec<F> {
    match unit.codec.family() {
        Family::Rot(width) => {
            let block = rot::decode(
                width,
                unit.rows,
                rot::block_key(seed, unit.first_block),
                packed,
            );
            block[..unit.len]
                .iter()
                .map(|&value| F::of(value.into()))
                .collect()
        }
        Family::Cntk { .. } => cntk::decode(unit, packed),
        Family::Exact => packed
            .chunks(size_of::<F>())
            .map(bytemuck::pod_read_unaligned)
            .collect(),
    }
}

/// Sets the ones of `code` in a little-endian field.
fn write_bits(packed: &mut [u8], start: usize, bits: usize, code: u64) {
    for (i, at) in (start..start + bits).enumerate() {
        packed[at / 8] |= ((code >> i & 1) as u8) << (at % 8);
    }
}

fn read_bits(packed: &[u8], start: usize, bits: usize) -> u64 {
    (start..start + bits).rev().fold(0, |code, at| {
        code << 1 | u64::from(packed[at / 8] >> (at % 8) & 1)
    })
}
