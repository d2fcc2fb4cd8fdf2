//! Files with the lossless codec, whose tensors may be changes from those of a base.
//!
//! A packed tensor starts with a table of its blocks' sizes. Each piece of a tensor has a stretch of
//! that table and a stretch of the blocks. The table is whole only at the end, so it is hashed last.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::device::Engine;
use crate::files::packed::{Manifest, refuse_packed};
use crate::files::{Checksum, Format, Hasher, Tensor, TensorFile, allocate};
use crate::output::{Output, Target, commit};
use crate::pieces::{Buffer, byte_pieces, ranges};
use crate::rewrite::{Ends, Rewrite};

/// Enough for several threads.
const BLOCKS_IN_A_PIECE: usize = 64;
const CORRUPT: &str = "it is corrupt: the sizes of its blocks do not fit";

pub(crate) fn open_base(path: &Path) -> Result<TensorFile> {
    let base = TensorFile::open(path)?;
    refuse_packed(&base).with_context(|| format!("{path:?} cannot be a base"))?;
    Ok(base)
}

/// Writes the packed file, and returns its size.
pub(crate) fn pack(
    engine: &Engine,
    input: &TensorFile,
    base: Option<&TensorFile>,
    mut manifest: Manifest,
    target: Target,
) -> Result<u64> {
    // The header must have its final length from the start, so these get their places now.
    let has_base =
        |name: &&String| base.is_some_and(|base| has_like(base, name, &input.tensors[*name]));
    let with_base = input.tensors.keys().filter(has_base);
    manifest.bases = with_base
        .map(|name| (name.clone(), Checksum::default()))
        .collect();
    ensure!(
        base.is_none() || input.tensors.is_empty() || !manifest.bases.is_empty(),
        "none of its tensors is in the base, with the same name, type and shape"
    );
    let (stored, metadata) = (manifest.stored_tensors()?, manifest.to_metadata()?);
    let output = Output::create(target, Format::Safetensors, stored, Some(&metadata))?;
    let mut rewrite = Rewrite::new("packing", input, output);
    for (name, tensor) in &input.tensors {
        let base = base.filter(|_| manifest.bases.contains_key(name));
        let packed = pack_tensor(engine, &rewrite.ends(name), tensor, base);
        let (len, [own, of_base]) = packed.with_context(|| format!("at tensor {name:?}"))?;
        rewrite.shorten(name, len)?;
        manifest.checksums.insert(name.clone(), own);
        (manifest.bases.entry(name.clone())).and_modify(|checksum| *checksum = of_base);
    }
    let output = rewrite.into_output();
    let size = output.size();
    commit(output.finish(Some(&manifest.to_metadata()?))?, None)?;
    Ok(size)
}

/// Returns the packed size, and the checksums of the packed tensor and of its base.
fn pack_tensor(
    engine: &Engine,
    ends: &Ends<'_>,
    tensor: &Tensor,
    base: Option<&TensorFile>,
) -> Result<(usize, [Checksum; 2])> {
    let ([mut new, mut old], [mut own, mut of_base]) =
        (<[Buffer; 2]>::default(), <[Hasher; 2]>::default());
    let (mut table, mut len) = (Vec::new(), tensor.table_len());
    for (bytes, sizes) in pieces(tensor) {
        let (new, old) = (new.take(bytes.len())?, old.take(bytes.len())?);
        ends.read(bytes.start, new)?;
        if let Some(base) = base {
            base.read(&base.tensors[ends.name], bytes.start, old)?;
            of_base.update(old);
        }
        let packed = engine.encode_lossless(tensor.value_type(), new, base.map(|_| &*old))?;
        let (sizes, blocks) = packed.split_at(sizes.len());
        table.extend(sizes);
        ends.write(len, blocks)?;
        own.update(blocks);
        len += blocks.len();
    }
    ends.write(0, &table)?;
    own.update(&table);
    Ok((len, [own.checksum(), of_base.checksum()]))
}

/// Refuses a base that is missing, or is not the one that a file was packed with.
pub(crate) fn check_base(manifest: &Manifest, base: Option<&TensorFile>) -> Result<()> {
    let mut buffer = Buffer::default();
    for (name, &expected) in &manifest.bases {
        let base =
            base.context("it holds changes; name the file that it was packed with as --base")?;
        let (tensor, mut hasher) = (&manifest.tensors[name], Hasher::default());
        ensure!(
            has_like(base, name, tensor),
            "the base has no tensor {name:?} that is {tensor}"
        );
        for range in byte_pieces(tensor) {
            let bytes = buffer.take(range.len())?;
            base.read(&base.tensors[name], range.start, bytes)?;
            hasher.update(bytes);
        }
        ensure!(
            hasher.checksum() == expected,
            "it was packed with another base, whose tensor {name:?} had other values"
        );
    }
    Ok(())
}

/// Returns the checksum of the packed tensor.
pub(crate) fn unpack_tensor(
    engine: &Engine,
    ends: &Ends<'_>,
    tensor: &Tensor,
    base: Option<&TensorFile>,
) -> Result<Checksum> {
    let ([mut packed, mut values], mut hasher) = (<[Buffer; 2]>::default(), Hasher::default());
    let (mut table, mut at) = (allocate(tensor.table_len())?, tensor.table_len());
    ends.read(0, &mut table)?;
    for (bytes, sizes) in pieces(tensor) {
        let sizes = &table[sizes];
        let each = sizes
            .as_chunks()
            .0
            .iter()
            .map(|size| u32::from_le_bytes(*size) as usize);
        let len: usize = each.sum();
        ensure!(len <= bytes.len().min(ends.input_len() - at), CORRUPT);
        let (packed, values) = (packed.take(sizes.len() + len)?, values.take(bytes.len())?);
        let (head, blocks) = packed.split_at_mut(sizes.len());
        head.copy_from_slice(sizes);
        ends.read(at, blocks)?;
        hasher.update(blocks);
        at += len;
        match base {
            Some(base) => base.read(&base.tensors[ends.name], bytes.start, values)?,
            None => values.fill(0),
        }
        let applied = engine.apply_lossless(tensor.value_type(), packed, values);
        applied.context("it is corrupt")?;
        ends.write(bytes.start, values)?;
    }
    ensure!(at == ends.input_len(), CORRUPT);
    hasher.update(&table);
    Ok(hasher.checksum())
}

fn has_like(file: &TensorFile, name: &str, tensor: &Tensor) -> bool {
    file.tensors
        .get(name)
        .is_some_and(|own| own.is_like(tensor))
}

/// For each piece, its bytes in the tensor and in the table.
fn pieces(tensor: &Tensor) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let bytes = ranges(
        tensor.size(),
        BLOCKS_IN_A_PIECE * tensor.value_type().block_bytes(),
    );
    bytes.zip(ranges(tensor.table_len(), 4 * BLOCKS_IN_A_PIECE))
}
