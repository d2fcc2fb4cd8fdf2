//! The bytes of a cache entry: a checksum, then fields that each open with their length.

use xxhash_rust::xxh3::xxh3_128;

use super::Key;
use crate::Compiled;

pub(super) fn encode(key: Key, compiled: &Compiled) -> Vec<u8> {
    let symbols = compiled
        .symbols
        .iter()
        .flat_map(|(instance, symbol)| [instance, symbol]);
    let texts = [&compiled.ptx, &compiled.log]
        .into_iter()
        .chain(symbols)
        .map(String::as_bytes);
    let mut body = Vec::new();
    for field in [compiled.cubin.as_slice()].into_iter().chain(texts) {
        body.extend((field.len() as u64).to_le_bytes());
        body.extend(field);
    }
    [&checksum(key, &body), body.as_slice()].concat()
}

pub(super) fn decode(key: Key, bytes: &[u8]) -> Option<Compiled> {
    let (stored, mut body) = bytes.split_first_chunk()?;
    if *stored != checksum(key, body) {
        return None;
    }
    let cubin = field(&mut body)?.to_vec();
    let (ptx, log) = (text(&mut body)?, text(&mut body)?);
    let mut symbols = Vec::new();
    while !body.is_empty() {
        symbols.push((text(&mut body)?, text(&mut body)?));
    }
    Some(Compiled {
        ptx,
        cubin,
        log,
        symbols,
        is_cached: true,
    })
}

/// The checksum covers the key as well as the body, so an intact entry that lies under another
/// key's file name is refused too.
fn checksum(key: Key, body: &[u8]) -> [u8; 16] {
    (xxh3_128(body) ^ key.0).to_le_bytes()
}

fn field<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = body.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    *body = rest;
    Some(field)
}

fn text(body: &mut &[u8]) -> Option<String> {
    Some(str::from_utf8(field(body)?).ok()?.to_owned())
}
