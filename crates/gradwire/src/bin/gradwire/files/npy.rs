//! NumPy's `.npy` files, as `numpy.lib.format` describes them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use py_literal::Value;
use safetensors::Dtype;

use super::{Format, Source, Tensor, TensorFile, Tensors, allocate, check_data_size, read_header};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// The name of the file's one tensor. It does not come from the file's name, so that one residual
/// serves `step1.npy` and `step2.npy`.
const TENSOR_NAME: &str = "array";
/// NumPy's own default limit.
const HEADER_LIMIT: usize = 10_000;

const TYPES: [(&str, Dtype); 13] = [
    ("f2", Dtype::F16),
    ("f4", Dtype::F32),
    ("f8", Dtype::F64),
    ("c8", Dtype::C64),
    ("b1", Dtype::BOOL),
    ("i1", Dtype::I8),
    ("i2", Dtype::I16),
    ("i4", Dtype::I32),
    ("i8", Dtype::I64),
    ("u1", Dtype::U8),
    ("u2", Dtype::U16),
    ("u4", Dtype::U32),
    ("u8", Dtype::U64),
];

struct Array {
    tensor: Tensor,
    big_endian: bool,
    fortran_order: bool,
}

pub(super) fn parse(source: Source) -> Result<TensorFile> {
    let (start, len) = match source.array(MAGIC.len() as u64)? {
        [1, _] => (10, u16::from_le_bytes(source.array(8)?).into()),
        [2 | 3, _] => (12, u32::from_le_bytes(source.array(8)?).into()),
        [major, minor] => {
            bail!("it has version {major}.{minor} of the .npy format, and 1 to 3 are known")
        }
    };
    let text = read_header(&source, start, len, HEADER_LIMIT)?;
    let array = parse_header(&String::from_utf8_lossy(&text))?;
    let data_start = start + len;
    check_data_size(array.tensor.size() as u64, source.len() - data_start)?;
    let (data, data_start) = if array.big_endian || array.fortran_order {
        (
            Source::Memory(rearrange(&array, &source, data_start)?.into()),
            0,
        )
    } else {
        (source, data_start)
    };
    Ok(TensorFile {
        format: Format::Npy,
        tensors: [(TENSOR_NAME.to_owned(), array.tensor)].into(),
        metadata: None,
        data,
        data_start,
    })
}

fn parse_header(text: &str) -> Result<Array> {
    let corrupt = || anyhow!("its .npy header is corrupt");
    // The header's parser takes very long on nested brackets. A plain array's header has only one
    // dictionary and one tuple, so anything more is refused first.
    ensure!(
        text.matches(['{', '(', '[']).count() <= 2,
        "it holds records or dates, and only numbers and booleans are supported"
    );
    let header: Value = text.trim().parse().map_err(|_| corrupt())?;
    let field = |key: &str| {
        let mut pairs = header.as_dict()?.iter();
        let (_, value) =
            pairs.find(|(name, _)| name.as_string().is_some_and(|name| name == key))?;
        Some(value)
    };
    let axis = |axis: &Value| usize::try_from(axis.as_integer()?).ok();
    let shape = field("shape").and_then(|axes| {
        axes.as_tuple()?
            .iter()
            .map(axis)
            .collect::<Option<Vec<_>>>()
    });
    let descr = field("descr")
        .and_then(Value::as_string)
        .ok_or_else(corrupt)?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    ensure!(
        code != "O",
        "it holds a pickle of Python objects; save an array of numbers"
    );
    let (_, dtype) = TYPES
        .into_iter()
        .find(|(known, _)| *known == code)
        .with_context(|| {
            format!(
                "its type {descr:?} is not supported; convert it with `astype`, or use safetensors"
            )
        })?;
    Ok(Array {
        tensor: Tensor::new(dtype, &shape.ok_or_else(corrupt)?)?,
        big_endian: descr.starts_with('>'),
        fortran_order: field("fortran_order")
            .and_then(Value::as_boolean)
            .ok_or_else(corrupt)?,
    })
}

/// The whole array, little-endian and row-major.
fn rearrange(array: &Array, source: &Source, start: u64) -> Result<Vec<u8>> {
    let tensor = &array.tensor;
    let width = tensor.dtype().bitsize() / 8;
    let mut bytes = match array.fortran_order && tensor.len() > 0 {
        true => transpose(tensor, width, source, start)?,
        false => source.bytes(start, tensor.size())?,
    };
    if array.big_endian {
        let number = if tensor.dtype() == Dtype::C64 {
            width / 2
        } else {
            width
        };
        bytes.chunks_exact_mut(number).for_each(<[u8]>::reverse);
    }
    Ok(bytes)
}

/// Reads values whose first axis runs fastest, and puts each in its row-major place.
fn transpose(tensor: &Tensor, width: usize, source: &Source, start: u64) -> Result<Vec<u8>> {
    const STEP: usize = 1 << 20;
    let mut stride = tensor.size();
    let axes = tensor.shape().iter().map(|&len| {
        stride /= len;
        (0, len, stride)
    });
    let mut axes: Vec<_> = axes.collect();
    let mut bytes = allocate(tensor.size())?;
    let mut place = 0;
    for at in (0..tensor.size()).step_by(STEP) {
        let values = source.bytes(start + at as u64, STEP.min(tensor.size() - at))?;
        for value in values.chunks_exact(width) {
            bytes[place..place + width].copy_from_slice(value);
            for (index, len, stride) in &mut axes {
                *index += 1;
                place += *stride;
                if index < len {
                    break;
                }
                *index = 0;
                place -= *len * *stride;
            }
        }
    }
    Ok(bytes)
}

pub(super) fn header(tensors: &mut Tensors) -> Result<Vec<u8>> {
    let count = tensors.len();
    let (Some(tensor), 1) = (tensors.values_mut().next(), count) else {
        bail!("an .npy file holds one tensor, and there are {count}; name a .safetensors file");
    };
    tensor.offset = 0;
    let dtype = tensor.dtype();
    let (code, _) = (TYPES.into_iter().find(|&(_, known)| known == dtype))
        .with_context(|| format!("an .npy file cannot hold {dtype}; name a .safetensors file"))?;
    let order = if dtype.bitsize() == 8 { '|' } else { '<' };
    let shape = Value::Tuple(
        tensor
            .shape()
            .iter()
            .map(|&axis| Value::Integer(axis.into()))
            .collect(),
    );
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': {shape}, }}");
    // The format pads the header so that it ends at a multiple of 64 bytes, counting the 10 bytes
    // before the text and the newline after it.
    let width = (text.len() + 11).next_multiple_of(64) - 11;
    let len = u16::try_from(width + 1)?.to_le_bytes();
    Ok([MAGIC, &[1, 0], &len, format!("{text:width$}\n").as_bytes()].concat())
}
