//! Splits PTX into words and punctuation, in one pass, skipping comments and strings.

use memchr::{memchr, memchr2, memmem};

use super::ParseError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// A name, a number or one directive. `.ptr.global` is two words.
    Word(&'a str),
    Mark(u8),
    End,
}

#[derive(Debug)]
pub(super) struct Lexer<'a> {
    text: &'a str,
    at: usize,
}

/// The bytes that can open or close a block, or hide a brace.
const STRUCTURAL: [bool; 256] = {
    let mut table = [false; 256];
    table[b'{' as usize] = true;
    table[b'}' as usize] = true;
    table[b'/' as usize] = true;
    table[b'"' as usize] = true;
    table
};

fn continues_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    pub(super) fn next(&mut self) -> Result<Token<'a>, ParseError> {
        while let Some(&byte) = self.rest().first() {
            if byte.is_ascii_whitespace() {
                self.at += 1;
            } else if continues_word(byte) || matches!(byte, b'.' | b'%') {
                return Ok(Token::Word(self.word(byte.is_ascii_digit())));
            } else if !self.skip_comment_or_string()? {
                self.at += 1;
                return Ok(Token::Mark(byte));
            }
        }
        Ok(Token::End)
    }

    /// Moves past the `}` that matches a `{` just read. Nearly all of a file passes through here.
    pub(super) fn skip_block(&mut self) -> Result<(), ParseError> {
        let start = self.at;
        let mut depth = 1_usize;
        while depth > 0 {
            let rest = self.rest();
            let Some(found) = rest.iter().position(|&byte| STRUCTURAL[usize::from(byte)]) else {
                self.at = start;
                return Err(self.expected("a `}` to close this block"));
            };
            self.at += found;
            match rest[found] {
                b'{' => depth += 1,
                b'}' => depth -= 1,
                _ if self.skip_comment_or_string()? => continue,
                _ => {}
            }
            self.at += 1;
        }
        Ok(())
    }

    /// An error at the current line.
    pub(super) fn expected(&self, expected: &'static str) -> ParseError {
        let line = 1 + memchr::memchr_iter(b'\n', &self.text.as_bytes()[..self.at]).count();
        ParseError { line, expected }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn word(&mut self, is_number: bool) -> &'a str {
        let start = self.at;
        let tail = self.rest()[1..].iter();
        self.at += 1 + tail
            .take_while(|&&b| continues_word(b) || (is_number && b == b'.'))
            .count();
        // A word is ASCII, so both ends lie between characters.
        &self.text[start..self.at]
    }

    fn skip_comment_or_string(&mut self) -> Result<bool, ParseError> {
        let length = match self.rest() {
            [b'/', b'/', tail @ ..] => 2 + memchr(b'\n', tail).unwrap_or(tail.len()),
            [b'/', b'*', tail @ ..] => {
                4 + memmem::find(tail, b"*/")
                    .ok_or_else(|| self.expected("the end of this comment"))?
            }
            // PTX strings have no escapes: a Windows path may end in a backslash.
            [b'"', tail @ ..] => 1 + memchr2(b'"', b'\n', tail).map_or(tail.len(), |end| end + 1),
            _ => return Ok(false),
        };
        self.at += length;
        Ok(true)
    }
}
