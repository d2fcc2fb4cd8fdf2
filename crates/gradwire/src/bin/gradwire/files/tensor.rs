//! A tensor's type, shape and place.

use std::fmt;

use anyhow::{Context, Result, ensure};
use gradwire::quantize::{Codec, ElementType, Layout, ValueType};
use safetensors::Dtype;

/// The limit of NumPy and of PyTorch's operations.
const MOST_AXES: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    len: usize,
    /// Where its bytes begin, counted from the start of the file's data.
    pub(crate) offset: u64,
}

impl Tensor {
    pub(crate) fn new(dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let axes = shape.len();
        ensure!(
            axes <= MOST_AXES,
            "it has {axes} axes, and the limit is {MOST_AXES}"
        );
        let len = (shape
            .iter()
            .try_fold(1_usize, |len, &axis| len.checked_mul(axis)))
        .filter(|len| len.checked_mul(dtype.bitsize()).is_some())
        .with_context(|| format!("the size of shape {shape:?} overflows"))?;
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            len,
            offset: 0,
        })
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The number of bytes.
    pub(crate) fn size(&self) -> usize {
        self.len * self.dtype.bitsize() / 8
    }

    /// The length of what CNTK's codecs take as a column.
    pub(crate) fn column_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Its type, if the codecs take it. All other tensors pass through unchanged.
    pub(crate) fn element(&self) -> Option<ElementType> {
        match self.dtype {
            Dtype::F16 => Some(ElementType::F16),
            Dtype::BF16 => Some(ElementType::Bf16),
            Dtype::F32 => Some(ElementType::F32),
            Dtype::F64 => Some(ElementType::F64),
            _ => None,
        }
    }

    /// How the lossless codec reads it.
    pub(crate) fn value_type(&self) -> ValueType {
        match self.dtype {
            Dtype::F32 => ValueType::F32,
            Dtype::BF16 => ValueType::Bf16,
            Dtype::F16 => ValueType::F16,
            Dtype::F8_E4M3 => ValueType::F8E4M3,
            Dtype::F8_E5M2 => ValueType::F8E5M2,
            _ => ValueType::Bytes,
        }
    }

    /// The bytes in which the lossless codec gives the sizes of its blocks.
    pub(crate) fn table_len(&self) -> usize {
        4 * self.size().div_ceil(self.value_type().block_bytes())
    }

    /// How it is packed, unless it passes through.
    pub(crate) fn layout(&self, codec: Codec) -> Result<Option<Layout>> {
        let layout = self.element().map(|element| match element {
            ElementType::F64 => Layout::new::<f64>(codec, &self.shape),
            _ => Layout::new::<f32>(codec, &self.shape),
        });
        Ok(layout.transpose()?)
    }

    /// Whether the two have the same type and shape.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
