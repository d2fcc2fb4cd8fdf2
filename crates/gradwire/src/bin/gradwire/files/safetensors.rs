//! Headers of safetensors files. The library's own calls want the whole file in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorInfo;
use serde::{Deserializer, Serialize, de};

use super::{Format, Metadata, Source, Tensor, TensorFile, Tensors, check_data_size, read_header};

/// Room for about 100,000 tensors in a packed file.
const HEADER_LIMIT: usize = 32 << 20;
const LENGTH_BYTES: u64 = 8;

pub(super) fn parse(source: Source) -> Result<TensorFile> {
    let len = u64::from_le_bytes(source.array(0)?);
    let text = read_header(&source, LENGTH_BYTES, len, HEADER_LIMIT)?;
    let (metadata, header) = parse_header(&text).context("its safetensors header is corrupt")?;
    let data_start = LENGTH_BYTES + len;
    check_data_size(header.data_len() as u64, source.len() - data_start)?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let mut tensor =
            Tensor::new(info.dtype, &info.shape).with_context(|| format!("tensor {name:?}"))?;
        tensor.offset = info.data_offsets.0 as u64;
        Ok((name, tensor))
    });
    Ok(TensorFile {
        format: Format::Safetensors,
        tensors: tensors.collect::<Result<_>>()?,
        metadata,
        data: source,
        data_start,
    })
}

fn parse_header(text: &[u8]) -> Result<(Option<Metadata>, safetensors::tensor::Metadata)> {
    let mut json = serde_json::Deserializer::from_slice(text);
    let (metadata, tensors) = json.deserialize_map(Entries)?;
    json.end()?;
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    Ok((metadata, safetensors::tensor::Metadata::new(None, tensors)?))
}

/// Reads a header's entries one by one. The library first buffers them all, at 20 times their size.
struct Entries;

impl<'de> de::Visitor<'de> for Entries {
    type Value = (Option<Metadata>, BTreeMap<String, TensorInfo>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let (mut metadata, mut tensors) = Self::Value::default();
        while let Some(name) = entries.next_key::<String>()? {
            if name == "__metadata__" {
                metadata = entries.next_value()?;
            } else {
                tensors.insert(name, entries.next_value()?);
            }
        }
        Ok((metadata, tensors))
    }
}

/// A header whose entries are written in a fixed order, which the library's are not.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", skip_serializing_if = "Option::is_none")]
    metadata: Option<&'a Metadata>,
    #[serde(flatten)]
    tensors: BTreeMap<&'a str, TensorInfo>,
}

pub(super) fn header(
    tensors: &mut Tensors,
    metadata: Option<&Metadata>,
    least_len: usize,
) -> Result<Vec<u8>> {
    // Wide types go first, so that every tensor is aligned for readers that map the file.
    let mut order: Vec<_> = tensors.iter_mut().collect();
    order.sort_by_key(|(_, tensor)| Reverse(tensor.dtype()));
    let mut end = 0;
    let place = order.into_iter().map(|(name, tensor)| {
        let start = end;
        end += tensor.size();
        tensor.offset = start as u64;
        let info = TensorInfo {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            data_offsets: (start, end),
        };
        (name.as_str(), info)
    });
    let mut text = serde_json::to_vec(&Header {
        metadata,
        tensors: place.collect(),
    })?;
    let len = text.len().next_multiple_of(8);
    ensure!(
        len <= HEADER_LIMIT,
        "its header would have {len} bytes, and the limit is {HEADER_LIMIT}; split the input"
    );
    let len = len.max(least_len.saturating_sub(LENGTH_BYTES as usize));
    text.resize(len, b' ');
    Ok([&(len as u64).to_le_bytes(), &text[..]].concat())
}
