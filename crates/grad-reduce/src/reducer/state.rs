//! A reducer's state, and its saved form.
//!
//! That is five little-endian 64-bit words (the magic, a checksum of all that follows it, the
//! plan's identity, the seed and the step), then the sender's residual and the owner's.

use bytemuck::Pod;
use quantize::Wide;

use crate::seed::hash;
use crate::{Error, Plan, Result, Round};

const MAGIC: [u8; 8] = *b"GRADRED1";
const HEADER: usize = 40;

pub(super) type State<F> = (Round, [Vec<F>; 2]);

/// A bucket too large for memory is an error, where `vec!` would abort.
pub(super) fn zeroed<X: Pod>(len: usize) -> Result<Vec<X>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(len);
    reserved.map_err(|cause| Error::engine("allocate a reducer's memory", cause))?;
    values.resize(len, X::zeroed());
    Ok(values)
}

pub(super) fn zeros<F: Wide>(plan: &Plan) -> Result<[Vec<F>; 2]> {
    let kept = usize::from(plan.has_error_feedback());
    Ok([
        zeroed(kept * plan.len())?,
        zeroed(kept * plan.stripe().len())?,
    ])
}

/// State without residuals suits any rank of any plan without them.
fn identity(plan: &Plan) -> u64 {
    u64::from(plan.has_error_feedback()) * plan.residual_identity()
}

fn checksum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    hash(words.chain(rest.iter().map(|&byte| byte.into())))
}

pub(super) fn write<F: Wide>(plan: &Plan, round: Round, residuals: &[Vec<F>; 2]) -> Vec<u8> {
    let words = [0, identity(plan), round.seed, round.step].map(u64::to_le_bytes);
    let [sender, owner] = residuals.each_ref().map(|r| bytemuck::cast_slice(r));
    let mut saved = [&MAGIC, words.as_flattened(), sender, owner].concat();
    let sum = checksum(&saved[16..]);
    saved[8..16].copy_from_slice(&sum.to_le_bytes());
    saved
}

pub(super) fn read<F: Wide>(plan: &Plan, saved: &[u8]) -> Result<State<F>> {
    let refuse = |reason| Err(Error::State { reason });
    let &[MAGIC, sum, owner, seed, step, ..] = saved.as_chunks().0 else {
        return refuse("it is not a reducer's state, or is from a later version");
    };
    let [sum, owner, seed, step] = [sum, owner, seed, step].map(u64::from_le_bytes);
    if sum != checksum(&saved[16..]) {
        return refuse("it is damaged or cut short");
    }
    let mut residuals = zeros::<F>(plan)?;
    let [first, second] = residuals
        .each_mut()
        .map(|r| bytemuck::cast_slice_mut::<F, u8>(r));
    if owner != identity(plan) || saved.len() != HEADER + first.len() + second.len() {
        return refuse("it was saved by another rank, or for other tensors, codecs or ranks");
    }
    let (sender, owner) = saved[HEADER..].split_at(first.len());
    first.copy_from_slice(sender);
    second.copy_from_slice(owner);
    Ok((Round::new(seed, step), residuals))
}
