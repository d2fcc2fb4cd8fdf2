//! Reads the header and the `.entry` declarations of a PTX file, and skips all else.

use super::lexer::{Lexer, Token};
use super::{Kind, Param, ParseError, PtxInfo, Signature, Type};
use crate::{Arch, Version};

type Result<T> = std::result::Result<T, ParseError>;

pub(super) fn parse(text: &str) -> Result<PtxInfo> {
    let mut lexer = Lexer::new(text);
    let mut info = header(&mut lexer)?;
    loop {
        match lexer.next()? {
            Token::Word(".entry") => info.kernels.extend(entry(&mut lexer)?),
            Token::Mark(b'{') => lexer.skip_block()?,
            Token::End => return Ok(info),
            _ => {}
        }
    }
}

/// Reads only `.version` and `.target`, which must open a file.
pub(super) fn header(lexer: &mut Lexer<'_>) -> Result<PtxInfo> {
    let version = directive(lexer, ".version", Version::parse, "`.version MAJOR.MINOR`")?;
    let mut target = directive(lexer, ".target", Some, "`.target sm_NUMBER`")?;
    // Options such as `texmode_independent` may come before the architecture.
    let arch = loop {
        if let Some(arch) = Arch::parse(target) {
            break arch;
        }
        match (lexer.next()?, lexer.next()?) {
            (Token::Mark(b','), Token::Word(next)) => target = next,
            _ => return Err(lexer.expected("`.target sm_NUMBER`")),
        }
    };
    Ok(PtxInfo {
        version,
        arch,
        kernels: Vec::new(),
    })
}

fn directive<'a, T>(
    lexer: &mut Lexer<'a>,
    name: &str,
    parse: impl Fn(&'a str) -> Option<T>,
    expected: &'static str,
) -> Result<T> {
    if lexer.next()? == Token::Word(name)
        && let Token::Word(word) = lexer.next()?
        && let Some(value) = parse(word)
    {
        return Ok(value);
    }
    Err(lexer.expected(expected))
}

/// Reads what follows `.entry`. A declaration without a body gives nothing.
fn entry(lexer: &mut Lexer<'_>) -> Result<Option<Signature>> {
    let mut signature = match lexer.next()? {
        Token::Word(name) if !name.starts_with('.') => Signature::new(name, Vec::new()),
        _ => return Err(lexer.expected("a kernel's name")),
    };
    let mut token = lexer.next()?;
    if token == Token::Mark(b'(') {
        signature.params = params(lexer)?;
        token = lexer.next()?;
    }
    loop {
        token = match token {
            Token::Word(".maxntid") => {
                let (block, next) = block_size(lexer)?;
                signature.max_threads = Some(block.into_iter().fold(1, u32::saturating_mul));
                next
            }
            Token::Word(".reqntid") => {
                let (block, next) = block_size(lexer)?;
                signature.required_block = Some(block.into());
                next
            }
            Token::Word(".pragma") => {
                while !matches!(lexer.next()?, Token::Mark(b';') | Token::End) {}
                lexer.next()?
            }
            Token::Mark(b'{') => return lexer.skip_block().map(|()| Some(signature)),
            Token::Mark(b';') => return Ok(None),
            // Compilers leave the semicolon off some declarations.
            Token::Word(
                ".visible" | ".extern" | ".weak" | ".func" | ".global" | ".const" | ".shared",
            ) => {
                return Ok(None);
            }
            Token::Word(".entry") | Token::End => return Err(lexer.expected("a kernel's body")),
            _ => lexer.next()?,
        };
    }
}

fn params(lexer: &mut Lexer<'_>) -> Result<Vec<Param>> {
    let mut params = Vec::new();
    loop {
        match lexer.next()? {
            Token::Mark(b')') if params.is_empty() => return Ok(params),
            Token::Word(".param") => {}
            _ => return Err(lexer.expected("`.param`")),
        }
        let (param, next) = param(lexer)?;
        params.push(param);
        match next {
            Token::Mark(b',') => {}
            Token::Mark(b')') => return Ok(params),
            _ => return Err(lexer.expected("`,` or `)` after a parameter")),
        }
    }
}

/// Reads what follows `.param`, and the token after it.
fn param<'a>(lexer: &mut Lexer<'a>) -> Result<(Param, Token<'a>)> {
    let mut ty: Option<Type> = None;
    let mut is_pointer = false;
    let name = loop {
        match lexer.next()? {
            Token::Word(".align") => drop(number(lexer)?),
            Token::Word(".ptr") => is_pointer = true,
            Token::Word(".global" | ".shared" | ".const" | ".local") if is_pointer => {}
            Token::Word(word) if word.starts_with('.') => {
                ty = Some(scalar(word).ok_or_else(|| lexer.expected("a known parameter type"))?);
            }
            Token::Word(name) => break name,
            _ => return Err(lexer.expected("a parameter's name")),
        }
    };
    let mut ty = ty.ok_or_else(|| lexer.expected("a parameter's type"))?;
    if is_pointer {
        ty.kind = Kind::Pointer;
    }
    let mut next = lexer.next()?;
    while next == Token::Mark(b'[') {
        let size = usize::try_from(number(lexer)?)
            .ok()
            .and_then(|n| n.checked_mul(ty.size));
        ty = match (size, lexer.next()?) {
            (Some(size), Token::Mark(b']')) => Type::new(Kind::Struct, size),
            _ => return Err(lexer.expected("an array's length and `]`")),
        };
        next = lexer.next()?;
    }
    Ok((Param::new(name, ty), next))
}

fn scalar(word: &str) -> Option<Type> {
    let (kind, size) = match word {
        // Triton writes a boolean as `.u1`.
        ".u1" | ".u8" | ".s8" => (Kind::Integer, 1),
        ".u16" | ".s16" => (Kind::Integer, 2),
        ".u32" | ".s32" => (Kind::Integer, 4),
        ".u64" | ".s64" => (Kind::Integer, 8),
        ".f16" | ".bf16" => (Kind::Float, 2),
        ".f32" => (Kind::Float, 4),
        ".f64" => (Kind::Float, 8),
        ".b8" => (Kind::Untyped, 1),
        ".b16" => (Kind::Untyped, 2),
        ".b32" | ".f16x2" | ".bf16x2" => (Kind::Untyped, 4),
        ".b64" | ".texref" | ".samplerref" | ".surfref" => (Kind::Untyped, 8),
        ".b128" => (Kind::Untyped, 16),
        _ => return None,
    };
    Some(Type::new(kind, size))
}

/// Reads one to three dimensions, and the token after them.
fn block_size<'a>(lexer: &mut Lexer<'a>) -> Result<([u32; 3], Token<'a>)> {
    let mut block = [1; 3];
    for axis in 0..block.len() {
        block[axis] = number(lexer)?;
        let next = lexer.next()?;
        if next != Token::Mark(b',') {
            return Ok((block, next));
        }
    }
    Err(lexer.expected("at most three dimensions"))
}

fn number(lexer: &mut Lexer<'_>) -> Result<u32> {
    let Token::Word(word) = lexer.next()? else {
        return Err(lexer.expected("a number"));
    };
    let word = word.trim_end_matches('U');
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', b'b' | b'B', ..] => (&word[2..], 2),
        [b'0', ..] => (word, 8),
        _ => (word, 10),
    };
    u32::from_str_radix(digits, radix).map_err(|_| lexer.expected("a number"))
}
