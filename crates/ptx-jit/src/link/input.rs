//! What the linker takes.

use std::borrow::Cow;
use std::path::Path;

use gpu_device::cudarc::driver::sys::CUjitInputType;

use crate::cubin::CubinInfo;
use crate::error::{Error, Result, read_file};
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
        let bytes = read_file(path)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_as_editors_save_it_becomes_terminated_ascii() {
        let saved = b"\xef\xbb\xbf.version 8.0 // caf\xc3\xa9\r\n\0";
        assert_eq!(
            *Input::bytes(Format::Ptx, saved).image().unwrap(),
            *b".version 8.0 // caf??\r\n\0"
        );
        let utf16 = Input::bytes(Format::Ptx, b"\xff\xfe.\0v\0")
            .image()
            .unwrap_err()
            .to_string();
        assert!(utf16.contains("UTF-8"), "{utf16}");
    }

    #[test]
    fn no_truncated_binary_reaches_the_driver() {
        let files: [(_, &[u8]); 3] = [
            (
                Format::Fatbin,
                include_bytes!("../../tests/data/twice.fatbin"),
            ),
            (
                Format::Cubin,
                include_bytes!("../../tests/data/twice_sm70.cubin"),
            ),
            (
                Format::Cubin,
                include_bytes!("../../tests/data/twice_sm100.cubin"),
            ),
        ];
        for (format, bytes) in files {
            assert_eq!(Input::bytes(format, bytes).image().unwrap(), bytes);
            for length in 0..bytes.len() {
                assert!(
                    Input::bytes(format, &bytes[..length]).image().is_err(),
                    "{format:?} of {length}"
                );
            }
        }
    }

    #[test]
    fn a_host_object_is_not_a_cubin() {
        let object = include_bytes!("../../tests/data/twice.o");
        let message = Input::bytes(Format::Cubin, object)
            .image()
            .unwrap_err()
            .to_string();
        assert!(message.contains("another processor"), "{message}");
    }

    #[test]
    fn length_never_decides_between_text_and_path() {
        let text = format!("{:200}", ".version 8.0 .target sm_70");
        assert_eq!(Input::ptx(&text).text().unwrap(), text);

        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("d".repeat(150));
        let path = folder.join("f".repeat(150));
        std::fs::create_dir(folder).unwrap();
        let missing = Input::file(Format::Ptx, &path).unwrap_err().to_string();
        assert!(missing.contains(path.to_str().unwrap()), "{missing}");
        std::fs::write(&path, &text).unwrap();
        assert_eq!(
            Input::file(Format::Ptx, &path).unwrap().text().unwrap(),
            text
        );
    }
}
