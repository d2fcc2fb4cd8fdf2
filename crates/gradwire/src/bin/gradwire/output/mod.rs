//! Writing files of tensors, so that they are replaced whole and together, or not at all.

mod draft;
pub(crate) mod interrupt;
mod target;

use anyhow::{Context, Result, ensure};

use crate::files::{Format, Metadata, Tensor, Tensors};
pub(crate) use draft::{Draft, commit};
pub(crate) use target::Target;

/// A file whose tensors are written piece by piece, and whose header is written last.
#[derive(Debug)]
pub(crate) struct Output {
    draft: Draft,
    format: Format,
    tensors: Tensors,
    header_len: u64,
    size: u64,
    /// The bytes by which tensors were shortened, and so by which the later ones have moved up.
    saved: u64,
}

impl Output {
    /// `metadata` must be as long as it will be in the end. Tensors that are never written are zeros.
    pub(crate) fn create(
        target: Target,
        format: Format,
        mut tensors: Tensors,
        metadata: Option<&Metadata>,
    ) -> Result<Self> {
        let header = format
            .header(&mut tensors, metadata, 0)
            .with_context(|| target.cannot_write())?;
        let header_len = header.len() as u64;
        let size = header_len
            + tensors
                .values()
                .map(|tensor| tensor.size() as u64)
                .sum::<u64>();
        Ok(Self {
            draft: Draft::create(target, size)?,
            format,
            tensors,
            header_len,
            size,
            saved: 0,
        })
    }

    /// The length of the whole file.
    pub(crate) fn size(&self) -> u64 {
        self.size - self.saved
    }

    /// Writes `bytes` at `at` bytes into a tensor.
    pub(crate) fn write(&self, name: &str, at: usize, bytes: &[u8]) -> Result<()> {
        self.draft.write(
            self.header_len + self.tensors[name].offset - self.saved + at as u64,
            bytes,
        )
    }

    /// Ends a vector of bytes early. Only the tensors that lie after it may be written from now on.
    pub(crate) fn shorten(&mut self, name: &str, len: usize) -> Result<()> {
        let old = &self.tensors[name];
        self.saved += (old.size() - len) as u64;
        let short = Tensor::new(old.dtype(), &[len])?;
        self.tensors.insert(name.to_owned(), short);
        Ok(())
    }

    /// Writes the header, and gives the file to [`commit`].
    pub(crate) fn finish(mut self, metadata: Option<&Metadata>) -> Result<Draft> {
        let header = (self.format).header(&mut self.tensors, metadata, self.header_len as usize)?;
        ensure!(
            header.len() as u64 == self.header_len,
            "the header's length has changed"
        );
        self.draft.write(0, &header)?;
        self.draft.truncate(self.size())?;
        Ok(self.draft)
    }
}
