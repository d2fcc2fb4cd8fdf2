//! Text for people: results, messages, tables and progress.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints a result.
pub(crate) fn print(text: impl Display) -> Result<()> {
    printed(writeln!(io::stdout(), "{text}"))
}

/// A reader that has seen enough, such as `head`, is no error.
pub(crate) fn printed(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints one line to standard error, if that is still open.
pub(crate) fn say(message: impl Display) {
    let line = format!("gradwire: {}\n", printable(message));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Escapes control characters, so that text from a file stays on its line and cannot steer the terminal.
pub(crate) fn printable(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        if character.is_control() {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A table whose first `labels` columns are text, and whose others are figures.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    labels: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(printable)));
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if at >= labels {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Such as `1 tensor` or `2 tensors`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A bar of `steps` on standard error, if that is a terminal. It goes when it is dropped.
pub(crate) fn progress(activity: &'static str, steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
    ProgressBar::new(steps)
        .with_style(style.expect("the template is valid"))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}

/// A number with two significant digits at least.
pub(crate) fn figure(value: f64) -> String {
    match value {
        _ if !value.is_normal() => format!("{value:.0}"),
        ..1e-5 | 1e6.. => format!("{value:.1e}"),
        _ => format!(
            "{value:.*}",
            (1.0 - value.log10().floor()).max(0.0) as usize
        ),
    }
}
