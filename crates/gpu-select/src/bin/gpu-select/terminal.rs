//! Results and messages, on streams that may be closed or full.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;

/// A reader that has seen enough, such as `head`, is no error.
pub(crate) fn printed(result: io::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Unlike `eprintln!`, this lets a waiter outlive its terminal.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("gpu-select: {message}\n").as_bytes());
}
