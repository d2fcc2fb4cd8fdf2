//! The saved form of a reducer's state.
//!
//! It starts with five little-endian 64-bit words: the magic, a checksum of all that follows it, the
//! residuals' identity, the seed and the step. Without error feedback that is all. Otherwise each of
//! the three residuals follows: a word that counts its ranges of values, two words for each range,
//! and then its values.

mod older;

use std::ops::Range;

use quantize::Codec;

use super::Setup;
use super::state::Position;
use crate::seed::{hash, hash_text};
use crate::{Error, Op, Result, Round};

const MAGIC: [u8; 8] = *b"GRADRED3";
const HEADER: usize = 40;

/// The values of a bucket that one residual holds, and their bytes in the wide type.
#[derive(Default)]
pub(super) struct Residual {
    pub(super) ranges: Vec<Range<usize>>,
    pub(super) bytes: Vec<u8>,
}

pub(super) struct Saved {
    pub(super) round: Round,
    /// The all-reduce's two residuals, and then the reduce-scatter's own, if it has one.
    pub(super) residuals: [Residual; 3],
}

impl Saved {
    pub(super) fn to_bytes(&self, at: Position<'_>) -> Vec<u8> {
        let identity = identity(at, false, &[]);
        let words = [0, identity, self.round.seed(), self.round.step()].map(u64::to_le_bytes);
        let mut bytes = [&MAGIC, words.as_flattened()].concat();
        for residual in self.residuals.iter().filter(|_| identity != 0) {
            let ends = residual
                .ranges
                .iter()
                .flat_map(|each| [each.start, each.end]);
            let words = std::iter::once(residual.ranges.len()).chain(ends);
            bytes.extend(words.flat_map(|word| (word as u64).to_le_bytes()));
            bytes.extend(&residual.bytes);
        }
        let sum = checksum(&bytes[16..]);
        bytes[8..16].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    pub(super) fn from_bytes(at: Position<'_>, bytes: &[u8]) -> Result<Self> {
        let refusal = |reason| Error::State { reason };
        let &[
            magic @ (MAGIC | older::FLAT | older::BY_HOST),
            sum,
            given,
            seed,
            step,
            ..,
        ] = bytes.as_chunks().0
        else {
            return Err(refusal(
                "it is not a reducer's state, or is from a later version",
            ));
        };
        let [sum, given, seed, step] = [sum, given, seed, step].map(u64::from_le_bytes);
        if sum != checksum(&bytes[16..]) {
            return Err(refusal("it is damaged or cut short"));
        }
        let mut rest = Reader(&bytes[HEADER..]);
        let residuals = match magic {
            _ if !at.recipe.has_error_feedback() => (given == 0).then(Default::default),
            MAGIC if given == identity(at, false, &[]) => rest.residuals(at),
            MAGIC => None,
            _ => older::residuals(at, magic, given, &mut rest)?,
        };
        Ok(Self {
            round: Round::new(seed, step),
            residuals: residuals.filter(|_| rest.0.is_empty()).ok_or(refusal(
                "it was saved by another rank, or for other tensors, codecs, ranks or hosts",
            ))?,
        })
    }
}

/// The bytes that are not yet read.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn number(&mut self) -> Option<usize> {
        let word = self.0.split_off(..8)?.try_into().ok()?;
        u64::from_le_bytes(word).try_into().ok()
    }

    fn residuals(&mut self, at: Position<'_>) -> Option<[Residual; 3]> {
        let mut next = || {
            let (mut ranges, mut end) = (Vec::new(), 0);
            for _ in 0..self.number()? {
                let range = self.number()?..self.number()?;
                if range.start < end || range.is_empty() || range.end > at.recipe.len() {
                    return None;
                }
                end = range.end;
                ranges.push(range);
            }
            self.values(at, ranges)
        };
        Some([next()?, next()?, next()?])
    }

    fn values(&mut self, at: Position<'_>, ranges: Vec<Range<usize>>) -> Option<Residual> {
        let len = ranges.iter().map(Range::len).sum::<usize>() * at.recipe.bucket.wide.size();
        let bytes = self.0.split_off(..len)?.to_vec();
        Some(Residual { ranges, bytes })
    }
}

/// A hash of all that gives residuals their meaning, so that another reducer's are refused. It is
/// zero without error feedback. Saved states hold it, so what it covers can never change.
///
/// Only older formats cover whether rows were scaled, and the residuals' ranges.
fn identity(at: Position<'_>, row_scales: bool, ranges: &[Vec<Range<usize>>]) -> u64 {
    let Setup {
        tensors, policy, ..
    } = at.setup;
    let (mut shapes, mut settings) = (0, 0);
    for (index, tensor) in tensors.iter().enumerate() {
        let axes = tensor.shape.iter().map(|&axis| axis as u64);
        shapes = hash([shapes, tensor.key.unwrap_or(index as u64), hash(axes)]);
        let codecs = policy.codecs(tensor);
        let feedback = policy.wants_feedback(tensor, codecs[0]) == Some(true);
        let [first, second] = codecs.map(Codec::name).map(hash_text);
        let options = u64::from(feedback) | u64::from(row_scales) << 1;
        settings = hash([settings, first, second, options]);
    }
    let ends = ranges
        .iter()
        .flatten()
        .flat_map(|each| [each.start, each.end]);
    let place = [at.rank, at.topology.ranks()].into_iter().chain(ends);
    let words = [hash_text(at.recipe.bucket.element.name()), shapes, settings]
        .into_iter()
        .chain(place.map(|number| number as u64))
        .chain((at.recipe.op == Op::Sum).then_some(1));
    u64::from(at.recipe.has_error_feedback()) * hash(words)
}

fn checksum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    hash(words.chain(rest.iter().map(|&byte| byte.into())))
}
