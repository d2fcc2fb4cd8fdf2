//! Reads a sweep's file, which has one shell command a line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::syntax;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Debug)]
pub(super) struct Line {
    /// Its number in the file, from 1.
    pub(super) number: usize,
    pub(super) text: Vec<u8>,
}

impl Line {
    pub(super) fn command(&self) -> &OsStr {
        OsStr::from_bytes(&self.text)
    }
}

/// The file's commands, without blank lines and comments.
pub(super) fn read(path: &Path) -> Result<Vec<Line>> {
    let parsed = std::fs::read(path)
        .map_err(Into::into)
        .and_then(|bytes| parse(&bytes));
    parsed.with_context(|| format!("cannot read commands from {path:?}"))
}

fn parse(bytes: &[u8]) -> Result<Vec<Line>> {
    ensure!(
        !bytes.contains(&0),
        "it has NUL bytes, as UTF-16 does; save it as UTF-8"
    );
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    let mut lines = Vec::new();
    for (text, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
        let text = text.trim_ascii();
        if text.is_empty() || text.starts_with(b"#") {
            continue;
        }
        if let Some(fault) = syntax::fault(text) {
            bail!("line {number} {fault}");
        }
        let text = text.to_vec();
        lines.push(Line { number, text });
    }
    ensure!(!lines.is_empty(), "it has none");
    Ok(lines)
}
