//! Text for people to read.

use std::fmt::Display;

/// The first `limit` characters of `text`, with whatever a terminal would act on escaped.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    for c in text.chars().take(limit) {
        match c {
            '\\' | '\'' | '"' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

pub(crate) fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes)
}

/// "1 GPU", "2 GPUs".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
