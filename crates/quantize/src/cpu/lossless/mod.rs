//! The lossless codec on vector instructions and threads.

mod alone;
mod changes;
mod masks;
mod streams;
mod words;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Mutex;

use masks::{Masks, Portable, SPAN, apart};
use streams::{Reader, Streams, Writer};
use words::{Exponent, Word, sample};

use super::Cpu;
use crate::lossless::{BLOCK, Block, CLASSES, Mode, blocks};
use crate::operation::check_len;
use crate::{Result, ValueType};

/// The masks of a block, and a few more so that those of the classes lie in different cache sets.
const WORDS: usize = BLOCK / SPAN + 8;
/// Blocks in a task, which share one scratch.
const TASK_BLOCKS: usize = 16;

impl Cpu {
    /// Packs a tensor's bytes so that every bit comes back. The result's size depends on the values.
    ///
    /// With `base`, an earlier version of the tensor that the receiver has too, only the changes are
    /// packed. After a small step of training that is a hundredth of the tensor or less.
    ///
    /// ```
    /// use quantize::{Cpu, ValueType, bf16};
    /// let old: Vec<_> = (0..100_000).map(|i| bf16::from_f32((i as f32).sin())).collect();
    /// let mut new = old.clone();
    /// new[7] = bf16::NAN;
    /// let (old, new): (&[u8], &[u8]) = (bytemuck::cast_slice(&old), bytemuck::cast_slice(&new));
    /// let update = Cpu::new().encode_lossless(ValueType::Bf16, new, Some(old))?;
    /// assert!(update.len() < 40);
    ///
    /// let mut values = old.to_vec();
    /// Cpu::new().apply_lossless(ValueType::Bf16, &update, &mut values)?;
    /// assert_eq!(values, new);
    /// # Ok::<(), quantize::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the bytes are not whole values, or the base has another length.
    pub fn encode_lossless(
        &self,
        kind: ValueType,
        values: &[u8],
        base: Option<&[u8]>,
    ) -> Result<Vec<u8>> {
        kind.check(values.len())?;
        check_len(
            "the base",
            values.len(),
            base.map_or(values.len(), <[u8]>::len),
        )?;
        let task_len = TASK_BLOCKS * BLOCK * kind.size();
        let encode = |range: std::ops::Range<usize>| {
            let base = base.map(|base| &base[range.clone()]);
            let mut out = Packed::default();
            self.run_lossless(kind, Work::Encode(&values[range], base, &mut out))?;
            Ok(vec![out])
        };
        let join = |first: Result<Vec<Packed>>, second: Result<Vec<Packed>>| {
            first.and_then(|first| Ok(first.into_iter().chain(second?).collect()))
        };
        let all = 0..values.len();
        let parts = self.run(values.len(), |tasks| {
            tasks.fold(all, task_len, &encode, join)
        })?;
        let (sizes, blocks) = (
            parts.iter().map(|p| &p.sizes[..]),
            parts.iter().map(|p| &p.blocks[..]),
        );
        Ok(sizes.chain(blocks).collect::<Vec<_>>().concat())
    }

    /// Unpacks what [`encode_lossless`](Self::encode_lossless) made without a base.
    ///
    /// # Errors
    /// If the bytes need a base, or are not those of so many values. The format has no checksum, so
    /// not all damage is found, and after damage inside a block `values` are unspecified.
    pub fn decode_lossless(&self, kind: ValueType, packed: &[u8], values: &mut [u8]) -> Result<()> {
        self.unpack(kind, packed, values, false)
    }

    /// Turns the base, which `values` hold, into the tensor that was packed with it.
    ///
    /// # Errors
    /// As for [`decode_lossless`](Self::decode_lossless). A wrong base counts as damage.
    pub fn apply_lossless(&self, kind: ValueType, packed: &[u8], values: &mut [u8]) -> Result<()> {
        self.unpack(kind, packed, values, true)
    }

    fn unpack(&self, kind: ValueType, packed: &[u8], out: &mut [u8], has_base: bool) -> Result<()> {
        kind.check(out.len())?;
        let (len, blocks) = (out.len(), blocks(kind, packed, out.len(), has_base)?);
        let values = out.chunks_mut(TASK_BLOCKS * BLOCK * kind.size());
        let parts: Vec<_> = (blocks.chunks(TASK_BLOCKS).zip(values).map(Mutex::new)).collect();
        let decode = |range: std::ops::Range<usize>| {
            parts[range].iter().try_for_each(|part| {
                let (blocks, values) = &mut *part.lock().expect("each part has one task");
                self.run_lossless(kind, Work::Decode(blocks, values))
            })
        };
        self.run(len, |tasks| {
            tasks.fold(0..parts.len(), 1, &decode, Result::and)
        })
    }

    fn run_lossless(&self, kind: ValueType, work: Work<'_>) -> Result<()> {
        #[cfg(target_arch = "x86_64")]
        if self.instruction_set() != crate::InstructionSet::Portable
            && let Some(x86) = x86::X86::detect()
        {
            return work.run(x86, kind);
        }
        work.run(Portable, kind)
    }
}

/// The size of each of some blocks, and their bytes.
#[derive(Default)]
struct Packed {
    sizes: Vec<u8>,
    blocks: Vec<u8>,
}

enum Work<'a> {
    Encode(&'a [u8], Option<&'a [u8]>, &'a mut Packed),
    Decode(&'a [Block<'a>], &'a mut [u8]),
}

/// What the coding of one block needs.
struct Scratch {
    members: Box<[[u64; WORDS]; CLASSES]>,
    chosen: Vec<u64>,
    exponents: Vec<[u8; SPAN]>,
    places: Vec<u64>,
}

impl Scratch {
    fn new(len: usize) -> Self {
        let words = len.min(BLOCK).div_ceil(SPAN);
        Self {
            members: vec![[0; WORDS]; CLASSES]
                .try_into()
                .expect("the length is right"),
            chosen: vec![0; words],
            exponents: Vec::new(),
            places: Vec::new(),
        }
    }
}

impl Work<'_> {
    fn run(self, masks: impl Masks, kind: ValueType) -> Result<()> {
        match kind.size() {
            1 => self.run_on::<[u8; 1]>(masks, Exponent::new(kind)),
            2 => self.run_on::<[u8; 2]>(masks, Exponent::new(kind)),
            _ => self.run_on::<[u8; 4]>(masks, Exponent::new(kind)),
        }
    }

    fn run_on<W: Word>(self, masks: impl Masks, exponent: Exponent) -> Result<()> {
        match self {
            Self::Encode(values, base, out) => {
                let (values, base) = (bytemuck::cast_slice(values), base.map(bytemuck::cast_slice));
                encode::<W>(masks, exponent, values, base, out);
                Ok(())
            }
            Self::Decode(blocks, values) => {
                decode::<W>(masks, exponent, blocks, bytemuck::cast_slice_mut(values))
            }
        }
    }
}

fn encode<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    values: &[W],
    base: Option<&[W]>,
    out: &mut Packed,
) {
    let (mut scratch, most) = (Scratch::new(values.len()), values.len().min(BLOCK));
    // In either stream a value takes under two bytes more than its own.
    let room = most * (size_of::<W>() + 2) + 256;
    let (mut unary, mut fields, mut zeros) = (vec![0; room], vec![0; room], Vec::new());
    for (index, new) in values.chunks(BLOCK).enumerate() {
        let old = base.map(|base| &base[index * BLOCK..][..new.len()]);
        let (start, plain) = (out.blocks.len(), bytemuck::cast_slice::<W, u8>(new));
        let mut best = match old {
            Some(old) if bytemuck::cast_slice::<W, u8>(old) == plain => 0,
            _ => plain.len(),
        };
        for mode in [Mode::FromBase, Mode::FromZeros, Mode::Alone] {
            // Coded alone, a float keeps its sign and its mantissa, which are half of it or more.
            if 2 * best < plain.len() {
                break;
            }
            let (unary_out, fields_out) = (Writer::new(&mut unary), Writer::new(&mut fields));
            let mut streams = Streams {
                unary: unary_out,
                fields: fields_out,
            };
            if mode == Mode::Alone {
                apart!(
                    masks,
                    alone::encode(masks, exponent, new, &mut scratch, &mut streams)
                );
            } else {
                let zeros_found = || sample(new).filter(|value| value.get() == 0).count();
                let old = match (mode, old) {
                    (Mode::FromBase, Some(old)) => old,
                    (Mode::FromZeros, _) if 4 * zeros_found() > sample(new).count() => {
                        zeros.resize(new.len(), W::zeroed());
                        &zeros
                    }
                    _ => continue,
                };
                changes::encode(masks, exponent, (old, new), &mut scratch, &mut streams);
            }
            let (unary_len, fields_len) = (streams.unary.finish(), streams.fields.finish());
            if 3 + unary_len + fields_len < best {
                out.blocks.truncate(start);
                out.blocks
                    .extend(&(unary_len << 2 | mode as usize).to_le_bytes()[..3]);
                out.blocks.extend(&unary[..unary_len]);
                out.blocks.extend(&fields[..fields_len]);
                best = out.blocks.len() - start;
            }
        }
        if best == plain.len() {
            out.blocks.extend(plain);
        }
        out.sizes.extend((best as u32).to_le_bytes());
    }
}

fn decode<W: Word>(
    masks: impl Masks,
    exponent: Exponent,
    blocks: &[Block<'_>],
    values: &mut [W],
) -> Result<()> {
    let mut scratch = Scratch::new(values.len());
    for (block, values) in blocks.iter().zip(values.chunks_mut(BLOCK)) {
        match *block {
            Block::Unchanged => {}
            Block::Plain(bytes) => values.copy_from_slice(bytemuck::cast_slice(bytes)),
            Block::Coded {
                mode,
                unary,
                fields,
            } => {
                let mut input = Streams {
                    unary: Reader::new(unary),
                    fields: Reader::new(fields),
                };
                if mode == Mode::FromZeros {
                    values.fill(W::zeroed());
                }
                match mode {
                    Mode::Alone => apart!(
                        masks,
                        alone::decode(masks, exponent, values, &mut scratch, &mut input)
                    ),
                    _ => changes::apply(masks, exponent, values, &mut scratch, &mut input),
                }?;
                input.unary.check().and(input.fields.check())?;
            }
        }
    }
    Ok(())
}
