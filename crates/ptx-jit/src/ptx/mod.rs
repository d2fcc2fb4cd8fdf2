//! What a PTX file says about its kernels. Nothing here needs a GPU.

mod lexer;
mod parser;
mod signature;

pub use self::signature::{Kind, Param, Signature, Type};
use crate::{Arch, Version};

/// The header and the kernel signatures of a PTX file.
///
/// ```
/// use ptx_jit::{Kind, PtxInfo};
///
/// let info = PtxInfo::parse(
///     ".version 8.0 .target sm_70 .address_size 64
///      .visible .entry scale(.param .u64 data, .param .f32 factor) { ret; }",
/// )?;
/// let factor = &info.kernels()[0].params()[1];
/// assert_eq!((factor.name(), factor.ty().kind()), ("factor", Kind::Float));
/// # Ok::<(), ptx_jit::ParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PtxInfo {
    version: Version,
    arch: Arch,
    kernels: Vec<Signature>,
}

impl PtxInfo {
    /// Reads PTX text, in time linear in its length. Instructions are skipped, not validated.
    ///
    /// # Errors
    /// If the header or a kernel's declaration is malformed, or a block or comment never ends.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        parser::parse(trim(text))
    }

    /// Reads the version and the target alone, so that a fault further down does not matter.
    pub(crate) fn parse_header(text: &str) -> Result<Self, ParseError> {
        parser::header(&mut lexer::Lexer::new(trim(text)))
    }

    /// The version of the PTX instruction set.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The oldest architecture that the file runs on.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The kernels that the file defines, in its order.
    pub fn kernels(&self) -> &[Signature] {
        &self.kernels
    }

    /// The kernel of that name.
    pub fn kernel(&self, name: &str) -> Option<&Signature> {
        self.kernels.iter().find(|kernel| kernel.name() == name)
    }
}

/// For PTX that a compiler has accepted. If it cannot be read here, the driver is asked instead.
pub(crate) fn signatures_of(ptx: &str) -> Vec<Signature> {
    PtxInfo::parse(ptx)
        .map(|info| info.kernels)
        .unwrap_or_else(|error| {
            tracing::warn!(%error, "launches are checked by size at most");
            Vec::new()
        })
}

/// Drops an editor's byte order mark, and the terminator that is saved with NVRTC's output.
pub(crate) fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches('\0')
}

/// PTX whose declarations cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} of the PTX: expected {expected}")]
pub struct ParseError {
    line: usize,
    expected: &'static str,
}

impl ParseError {
    /// The line of the fault, from 1.
    pub fn line(&self) -> usize {
        self.line
    }
}
