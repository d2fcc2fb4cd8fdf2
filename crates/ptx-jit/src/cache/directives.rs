//! Finds the headers that C++ text names, without running the preprocessor.

use memchr::{memchr, memchr_iter, memmem, memrchr};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Include {
    /// `"name"`, which is also sought beside the file that says so.
    Quoted(String),
    /// `<name>`.
    Angled(String),
    /// `#include MACRO`, `#include_next`, or anything else whose file is not plain from the line.
    Computed,
}

/// Every `#include` and `__has_include`, whichever branch of an `#if` it is in.
pub(super) fn includes(text: &[u8]) -> impl Iterator<Item = Include> {
    memmem::find_iter(text, "include").filter_map(|at| {
        let (before, after) = (&text[..at], &text[at + "include".len()..]);
        if before.ends_with(b"__has_") {
            let operand = after.trim_ascii_start().strip_prefix(b"(")?;
            return header_name(operand);
        }
        opens_directive(before).then(|| header_name(after).unwrap_or(Include::Computed))
    })
}

/// The header names that macros stand for, any of which a computed include may use.
pub(super) fn names_in_macros(text: &[u8]) -> impl Iterator<Item = Include> {
    memmem::find_iter(text, "define")
        .filter(|&at| opens_directive(&text[..at]))
        .filter_map(|at| {
            let name = text[at + "define".len()..].trim_ascii_start();
            header_name(&name[name.iter().position(u8::is_ascii_whitespace)?..])
        })
}

/// Whether a macro, or an argument of a computed include, [leads outside](leads_outside).
pub(super) fn has_piece_that_leads_outside(text: &[u8]) -> bool {
    let operands = |directive: &'static str| {
        let found = memmem::find_iter(text, directive).filter(|&at| opens_directive(&text[..at]));
        found.map(move |at| text[at + directive.len()..].trim_ascii_start())
    };
    let values = operands("define").filter_map(|name| {
        let end = name.iter().position(|byte| b" \t\n)".contains(byte))?;
        Some(&name[end + usize::from(name[end] == b')')..])
    });
    let computed = operands("include").filter(|operand| header_name(operand).is_none());
    values.chain(computed).any(leads_outside)
}

/// Whether the first line of `text` has an absolute path or a `..`, from which macros could
/// assemble the name of a file outside every include path. A name in quotes cannot be a piece of one.
pub(super) fn leads_outside(text: &[u8]) -> bool {
    let mut line_ends = memchr_iter(b'\n', text);
    let end = line_ends.find(|&at| !text[..at].trim_ascii_end().ends_with(b"\\"));
    let line = &text[..end.unwrap_or(text.len())];
    let comment = ["//", "/*"].map(|start| memmem::find(line, start.as_bytes()));
    let line = &line[..comment.into_iter().flatten().min().unwrap_or(line.len())];
    let goes_up = |piece: &[u8]| {
        let mut parts = piece.split(|byte| b"/)>".contains(byte));
        parts.any(|part| part.trim_ascii() == b"..")
    };
    // No division can stand where a piece starts.
    let mut pieces = line
        .split(|byte| b"(,<\\".contains(byte))
        .map(<[u8]>::trim_ascii);
    let is_absolute = |piece: &[u8]| match piece {
        [_drive, b':'] | [_drive, b':', b'/', ..] => cfg!(windows),
        _ => piece.starts_with(b"/"),
    };
    pieces.any(|piece| !piece.starts_with(b"\"") && (is_absolute(piece) || goes_up(piece)))
}

pub(super) fn header_name(text: &[u8]) -> Option<Include> {
    let (&open, rest) = text.trim_ascii_start().split_first()?;
    let line = &rest[..memchr(b'\n', rest).unwrap_or(rest.len())];
    let until = |close| Some(String::from_utf8_lossy(&line[..memchr(close, line)?]).into_owned());
    match open {
        b'"' => until(b'"').map(Include::Quoted),
        b'<' => until(b'>').map(Include::Angled),
        _ => None,
    }
}

/// Whether `before` ends in a `#` that opens its line. Comments may stand on either side of it.
fn opens_directive(before: &[u8]) -> bool {
    let mut before = before.trim_ascii_end();
    while let Some(shorter) = before
        .strip_suffix(b"\\")
        .or_else(|| without_comment(before))
    {
        before = shorter.trim_ascii_end();
    }
    let Some(before) = before.strip_suffix(b"#") else {
        return false;
    };
    let line = before[memrchr(b'\n', before).map_or(0, |end| end + 1)..].trim_ascii();
    line.is_empty() || line.ends_with(b"*/") || line == "\u{feff}".as_bytes()
}

fn without_comment(text: &[u8]) -> Option<&[u8]> {
    let text = text.strip_suffix(b"*/")?;
    Some(&text[..memmem::rfind(text, b"/*")?])
}

#[cfg(test)]
mod tests {
    use super::Include::{Angled, Computed, Quoted};
    use super::*;

    #[test]
    fn every_spelling_of_an_include_is_found() {
        let text = "\u{feff}#include \"a.h\"\r\n  #  include<b/c.h>\n/* x */ # /* y */ include \"d.h\"\n\
                    #if __has_include( <e.h> )\n#include NAME\n#include \\\n\"f.h\"\n#include_next <g.h>";
        let found: Vec<_> = includes(text.as_bytes()).collect();
        let plain = [
            Quoted("a.h".into()),
            Angled("b/c.h".into()),
            Quoted("d.h".into()),
            Angled("e.h".into()),
        ];
        assert_eq!(found[..4], plain);
        assert_eq!(found[4..], [Computed, Computed, Computed]);
    }

    #[test]
    fn prose_and_line_comments_are_not_includes() {
        let text = b"// #include \"a.h\"\n * #include <b.h>\nint include = 1; // we include <c.h>\n#ifdef __has_include\n";
        assert_eq!(includes(text).count(), 0);
    }

    #[test]
    fn only_a_path_can_lead_outside() {
        let leads = |text: &str| has_piece_that_leads_outside(text.as_bytes());
        let paths = [
            "#define ROOT /opt/x",
            "#define UP ..",
            "#define H(x) <../x.h>",
            "#include STR(a/../../b.h)",
        ];
        assert_eq!(paths.map(leads), [true; 4]);
        let others = "#define HALF(a, ...) (a) / 2 /* /opt */\n#define EMPTY\n// ..\n#define ROOT a/b\n\
                      #define NAME \"/opt/../a.h\"\n#include <../b.h>\n#define C // ..";
        assert!(!leads(others));
    }

    #[test]
    fn macros_that_name_headers_are_found() {
        let text = b"#define A \"a.h\"\n#define N 3\n# define B\t<b.h>\n#if defined(C)\n";
        assert_eq!(
            names_in_macros(text).collect::<Vec<_>>(),
            [Quoted("a.h".into()), Angled("b.h".into())]
        );
    }
}
