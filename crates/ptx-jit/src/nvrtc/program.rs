//! What NVRTC is asked to compile, and for what.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

use memchr::memmem;

use crate::error::read_file;
use crate::{Arch, Error, Result};

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// PTX for this architecture and later ones. It needs a driver as new as the compiler.
    Ptx(Arch),
    /// Machine code for this architecture, with its PTX. It needs a driver of the same major version.
    Cubin(Arch),
}

impl Target {
    pub(super) fn arch(self) -> Arch {
        let (Self::Ptx(arch) | Self::Cubin(arch)) = self;
        arch
    }

    fn option(self) -> String {
        match self {
            Self::Ptx(arch) => format!("--gpu-architecture={arch}").replace("sm_", "compute_"),
            Self::Cubin(arch) => format!("--gpu-architecture={arch}"),
        }
    }
}

/// CUDA C++ source with its headers and options.
///
/// ```
/// let program = ptx_jit::Program::new(r#"#include "scale.cuh""#)
///     .header("scale.cuh", "template <class T> __global__ void scale(T* x) { *x *= FACTOR; }")
///     .define("FACTOR", 3)
///     .option("--use_fast_math")
///     .instance("scale<float>");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Program {
    pub(crate) name: String,
    source: String,
    defines: BTreeMap<String, String>,
    pub(crate) headers: BTreeMap<String, String>,
    options: Vec<OsString>,
    pub(crate) instances: Vec<String>,
}

impl Program {
    /// A program from its text.
    pub fn new(source: impl Into<String>) -> Self {
        Self {
            name: "program.cu".into(),
            source: without_mark(source.into()),
            defines: BTreeMap::new(),
            headers: BTreeMap::new(),
            options: Vec::new(),
            instances: Vec::new(),
        }
    }

    /// Reads a program from a file. Its `#include "..."` lines find the files beside it.
    ///
    /// # Errors
    /// If the file cannot be read.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = read_file(path)?;
        Ok(Self::new(String::from_utf8_lossy(&bytes)).named(path.to_string_lossy()))
    }

    /// Sets the file name that logs use. `#include "..."` also searches its folder.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Adds a header from memory, which `#include` finds before any file.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.headers.insert(name.into(), without_mark(text.into()));
        self
    }

    /// Adds a folder for `#include` to search.
    pub fn include_path(mut self, folder: impl AsRef<Path>) -> Self {
        let mut option = OsString::from("--include-path=");
        option.push(folder.as_ref());
        self.options.push(option);
        self
    }

    /// Defines a macro at the top of the source, or replaces its value, which must be one line.
    ///
    /// Unlike the option `-D`, this does not reach NVRTC's built-in header, which a macro with a
    /// name such as `T` would break.
    pub fn define(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.defines.insert(name.into(), value.to_string());
        self
    }

    /// Adds one of NVRTC's options, such as `--std=c++20`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into().into());
        self
    }

    /// Instantiates a kernel or a variable by its C++ name, such as `image::scale<float>` or
    /// `&table<3>`. The module then finds it by the same text.
    pub fn instance(mut self, expression: impl Into<String>) -> Self {
        let expression = expression.into();
        if !self.instances.contains(&expression) {
            self.instances.push(expression);
        }
        self
    }

    /// The source after its macros, with its own line numbers.
    pub(crate) fn text(&self) -> String {
        let defines: String = self
            .defines
            .iter()
            .map(|(name, value)| format!("#define {name} {value}\n"))
            .collect();
        format!("{defines}#line 1\n{}", self.source)
    }

    /// Refuses a macro that would run on into the lines after it.
    pub(crate) fn check_defines(&self) -> Result<()> {
        for (name, value) in &self.defines {
            if !ends_in_one_line(&format!("{name} {value}")) {
                let reason = "its definition does not end within one line".into();
                return Err(Error::InvalidInput {
                    name: format!("the macro {name:?}"),
                    reason,
                });
            }
        }
        Ok(())
    }

    pub(crate) fn options(&self, target: Target) -> Vec<OsString> {
        [target.option().into()]
            .into_iter()
            .chain(self.options.iter().cloned())
            .collect()
    }
}

/// Whether the text has no line break, and leaves no continuation, comment or string open.
fn ends_in_one_line(text: &str) -> bool {
    if text.contains(['\n', '\r']) || text.trim_end().ends_with('\\') {
        return false;
    }
    let (mut rest, mut in_string) = (text.as_bytes(), false);
    loop {
        rest = match (in_string, rest) {
            (_, []) | (false, [b'/', b'/', ..]) => return !in_string,
            (false, [b'/', b'*', tail @ ..]) => match memmem::find(tail, b"*/") {
                Some(end) => &tail[end + 2..],
                None => return false,
            },
            (_, [b'\\', _, tail @ ..]) | (false, [b'\'', b'"', b'\'', tail @ ..]) => tail,
            (_, [byte, tail @ ..]) => {
                in_string ^= *byte == b'"';
                tail
            }
        };
    }
}

/// NVRTC refuses a byte order mark.
fn without_mark(text: String) -> String {
    text.strip_prefix('\u{feff}')
        .map(str::to_owned)
        .unwrap_or(text)
}
