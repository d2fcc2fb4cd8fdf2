//! What the linker takes.

use std::borrow::Cow;
use std::path::Path;

use gpu_device::cudarc::driver::sys::CUjitInputType;

use crate::cubin::CubinInfo;
use crate::error::{Error, Result};
use crate::ptx;

/// The formats that the driver links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// PTX text.
    Ptx,
    /// Relocatable machine code for one architecture (`nvcc -rdc=true -cubin`).
    Cubin,
    /// A bundle of cubins and PTX (`nvcc -rdc=true -fatbin`).
    Fatbin,
    /// A host object file with device code in it (`nvcc -dc`).
    Object,
    /// An archive of such objects (`nvcc -lib`).
    Library,
}

impl Format {
    pub(super) fn jit_input(self) -> CUjitInputType {
        match self {
            Self::Ptx => CUjitInputType::CU_JIT_INPUT_PTX,
            Self::Cubin => CUjitInputType::CU_JIT_INPUT_CUBIN,
            Self::Fatbin => CUjitInputType::CU_JIT_INPUT_FATBINARY,
            Self::Object => CUjitInputType::CU_JIT_INPUT_OBJECT,
            Self::Library => CUjitInputType::CU_JIT_INPUT_LIBRARY,
        }
    }
}

/// One input of a [`Linker`](crate::Linker).
///
/// Text and paths have different types, so neither is ever taken for the other:
///
/// ```compile_fail,E0308
/// ptx_jit::Input::file(ptx_jit::Format::Ptx, ".version 8.0");
/// ```
/// ```compile_fail,E0308
/// ptx_jit::Input::ptx(std::path::Path::new("kernels.ptx"));
/// ```
#[derive(Clone)]
pub struct Input<'a> {
    pub(super) name: String,
    pub(super) format: Format,
    pub(super) bytes: Cow<'a, [u8]>,
}

impl<'a> Input<'a> {
    /// PTX text.
    pub fn ptx(text: &'a str) -> Self {
        Self::bytes(Format::Ptx, text.as_bytes())
    }

    /// Code in memory.
    pub fn bytes(format: Format, bytes: &'a [u8]) -> Self {
        let name = format!("{format:?} input").to_lowercase();
        Self {
            name,
            format,
            bytes: bytes.into(),
        }
    }

    /// Reads code from a file.
    ///
    /// # Errors
    /// If the file cannot be read.
    pub fn file(format: Format, path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|source| Error::Read {
            path: path.to_owned(),
            source,
        })?;
        Ok(Self {
            name: path.display().to_string(),
            format,
            bytes: bytes.into(),
        })
    }

    /// Sets the name that logs and errors call this input by.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The text, if this is PTX. A comment in another encoding than UTF-8 does no harm.
    pub(super) fn text(&self) -> Option<Cow<'_, str>> {
        (self.format == Format::Ptx).then(|| String::from_utf8_lossy(&self.bytes))
    }

    /// The bytes as the driver wants them. It trusts the lengths in a header, so they are checked.
    pub(super) fn image(&self) -> Result<Cow<'_, [u8]>> {
        let invalid = |reason: String| Error::InvalidInput {
            name: self.name.clone(),
            reason,
        };
        if let Some(text) = self.text() {
            let text = ptx::trim(&text);
            if text.contains('\0') {
                return Err(invalid(
                    "it holds NUL bytes, so it is not PTX text in UTF-8".into(),
                ));
            }
            // The driver refuses anything but ASCII, even in a comment.
            let ascii = text
                .bytes()
                .map(|byte| if byte.is_ascii() { byte } else { b'?' });
            return Ok(ascii.chain([0]).collect());
        }
        match self.format {
            _ if self.bytes.is_empty() => Err("it is empty".into()),
            Format::Cubin => CubinInfo::parse(&self.bytes).map(drop),
            Format::Fatbin if !is_whole_fatbin(&self.bytes) => {
                Err("it is not a whole fatbin".into())
            }
            _ => Ok(()),
        }
        .map_err(invalid)?;
        Ok(Cow::Borrowed(&self.bytes))
    }
}

/// A fatbin opens with a magic number, a version, the header's length and the payload's.
fn is_whole_fatbin(bytes: &[u8]) -> bool {
    let Some((&[0x50, 0xed, 0x55, 0xba, _, _, low, high], rest)) = bytes.split_first_chunk() else {
        return false;
    };
    let header = u64::from(u16::from_le_bytes([low, high]));
    rest.first_chunk().is_some_and(|&payload| {
        u64::from_le_bytes(payload).saturating_add(header) <= bytes.len() as u64
    })
}

impl std::fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Input({:?}, {:?}, {} bytes)",
            self.name,
            self.format,
            self.bytes.len()
        )
    }
}
