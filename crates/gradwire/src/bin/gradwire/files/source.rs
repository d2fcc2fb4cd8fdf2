//! Bytes that are read at any position. Files are not mapped: one that shrinks would end the process.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Pod;

#[derive(Debug)]
pub(crate) enum Source {
    File { file: File, len: u64 },
    Memory(Cow<'static, [u8]>),
}

impl Source {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        ensure!(
            path.as_os_str() != "-" || path.exists(),
            "standard input cannot be read in pieces; name a file"
        );
        // The kind of file is checked before it is opened, because opening a pipe blocks.
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        Ok(Self::File { file, len })
    }

    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::File { len, .. } => *len,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub(crate) fn read(&self, at: u64, bytes: &mut [u8]) -> Result<()> {
        const SHORT: &str = "it is truncated";
        match self {
            Self::File { file, .. } => match file.read_exact_at(bytes, at) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(SHORT),
                read => read?,
            },
            Self::Memory(all) => {
                let range = all
                    .get(at as usize..)
                    .and_then(|rest| rest.get(..bytes.len()));
                bytes.copy_from_slice(range.context(SHORT)?);
            }
        }
        Ok(())
    }

    pub(crate) fn bytes(&self, at: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = allocate(len)?;
        self.read(at, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn array<const N: usize>(&self, at: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(at, &mut bytes)?;
        Ok(bytes)
    }
}

/// Allocates zeros. Without enough memory it returns an error, where `vec!` would abort.
pub(crate) fn allocate<T: Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| anyhow!("out of memory: {bytes} more bytes are needed"))
}
