//! The file formats: safetensors and `.npy`, and the packed files and residuals built on the first.
//!
//! This module depends on no other part of the command, so that a fuzz target can include it.

mod checksum;
mod npy;
pub(crate) mod packed;
pub(crate) mod residual;
mod safetensors;
mod source;
mod tensor;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub(crate) use checksum::{Checksum, Hasher};
pub(crate) use source::{Source, allocate};
pub(crate) use tensor::Tensor;

pub(crate) type Tensors = BTreeMap<String, Tensor>;
pub(crate) type Metadata = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Safetensors,
    Npy,
}

impl Format {
    /// Its name, which is also its files' extension.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Npy => "npy",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Safetensors, Self::Npy]
            .into_iter()
            .find(|format| format.name().eq_ignore_ascii_case(name))
    }

    /// Gives each tensor its offset, and returns the bytes that go before the data. A safetensors
    /// header is padded to `least_len` bytes.
    pub(crate) fn header(
        self,
        tensors: &mut Tensors,
        metadata: Option<&Metadata>,
        least_len: usize,
    ) -> Result<Vec<u8>> {
        match self {
            Self::Safetensors => safetensors::header(tensors, metadata, least_len),
            Self::Npy => npy::header(tensors),
        }
    }
}

/// A file of tensors, whose header has been checked against its length.
#[derive(Debug)]
pub(crate) struct TensorFile {
    pub(crate) format: Format,
    pub(crate) tensors: Tensors,
    pub(crate) metadata: Option<Metadata>,
    /// The tensors' bytes, little-endian and row-major even if the file is not.
    data: Source,
    data_start: u64,
}

impl TensorFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = Source::open(path).and_then(Self::parse);
        file.with_context(|| format!("cannot read {path:?}"))
    }

    /// Tells the format by the first bytes, since names often mislead.
    pub(crate) fn parse(source: Source) -> Result<Self> {
        let start = source.bytes(0, source.len().min(16) as usize)?;
        match start[..] {
            [] => bail!("it is empty"),
            _ if start.starts_with(npy::MAGIC) => npy::parse(source),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::parse(source),
            [b'P', b'K', 3, 4, ..] => bail!(
                "it is a zip archive, such as a .pt pickle or an .npz; save its tensors with \
                 `safetensors.torch.save_file` or `numpy.save`"
            ),
            [0x80, 2..=5, ..] => {
                bail!("it is a pickle; save its tensors with `safetensors.torch.save_file`")
            }
            _ if start.starts_with(b"version https://") => {
                bail!("it is a Git LFS pointer; fetch the file with `git lfs pull`")
            }
            [_, _, _, _, _, _, _, _, b'{', ..] | [_, _, _, _, 0, 0, 0, 0, ..] => {
                safetensors::parse(source)
            }
            _ => bail!("it is neither a safetensors nor an .npy file"),
        }
    }

    /// Fills `bytes` from `at` bytes into one of this file's tensors.
    pub(crate) fn read(&self, tensor: &Tensor, at: usize, bytes: &mut [u8]) -> Result<()> {
        self.data
            .read(self.data_start + tensor.offset + at as u64, bytes)
    }

    /// The bytes in all its tensors.
    pub(crate) fn data_size(&self) -> u64 {
        self.tensors
            .values()
            .map(|tensor| tensor.size() as u64)
            .sum()
    }

    fn value(&self, key: &str) -> Option<&str> {
        Some(self.metadata.as_ref()?.get(key)?)
    }
}

fn check_data_size(claimed: u64, present: u64) -> Result<()> {
    ensure!(
        claimed <= present,
        "it is truncated: its header claims {claimed} bytes of data, and the file holds {present}"
    );
    ensure!(
        claimed == present,
        "it holds {present} bytes of data, and its header accounts for only {claimed}"
    );
    Ok(())
}

/// Reads a header whose length the file states, if that is possible and within `limit`.
fn read_header(source: &Source, start: u64, len: u64, limit: usize) -> Result<Vec<u8>> {
    ensure!(
        len <= source.len().saturating_sub(start),
        "it is truncated or corrupt: it claims a header of {len} bytes, and the whole file has {}",
        source.len()
    );
    ensure!(
        len <= limit as u64,
        "its header has {len} bytes, and the limit is {limit}"
    );
    source.bytes(start, len as usize)
}
