//! Where each tensor, column and block lies, among the values and in the packed bytes.

use std::{ops::Range, sync::Arc};

use crate::codec::{BLOCK, Family};
use crate::operation::check_len;
use crate::rows::Rows;
use crate::{Codec, Columns, Element, ElementType, Error, Result};

/// One tensor of a layout, or whole units of one. A unit is a column or a block: the values that
/// are packed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub(crate) codec: Codec,
    /// Bytes in the type that the codec computes in.
    pub(crate) word_bytes: usize,
    /// Values in a unit; never zero. The last block may hold fewer.
    pub(crate) unit_len: usize,
    pub(crate) len: usize,
    pub(crate) offset: usize,
    pub(crate) packed_offset: usize,
    /// The index that the signs of the first block are drawn for.
    pub(crate) first_block: u64,
    /// [`Rows::NONE`] unless it is a rotated matrix with row or column scales.
    pub(crate) rows: Rows,
}

impl Part {
    #[inline]
    pub(crate) fn bits(&self) -> usize {
        self.codec.code_bits(self.word_bytes)
    }

    pub(crate) fn units(&self) -> usize {
        self.len.div_ceil(self.unit_len)
    }

    /// Words of codes in a column.
    #[inline]
    pub(crate) fn words(&self) -> usize {
        self.unit_len.div_ceil(8 * self.word_bytes / self.bits())
    }

    #[inline]
    pub(crate) fn unit_bytes(&self) -> usize {
        match self.codec.family() {
            Family::Rot(width) => width.block_bytes() + self.rows.bytes,
            Family::Cntk { .. } => (2 + self.words()) * self.word_bytes,
            Family::Exact => BLOCK * self.word_bytes,
        }
    }

    /// Bytes that the first `values` pack into, where they end on a boundary.
    fn bytes_before(&self, values: usize) -> usize {
        match self.codec.family() {
            Family::Exact => values * self.word_bytes,
            Family::Rot(_) | Family::Cntk { .. } => {
                values.div_ceil(self.unit_len) * self.unit_bytes()
            }
        }
    }

    pub(crate) fn values(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.packed_offset..self.packed_offset + self.bytes_before(self.len)
    }

    /// Some of its units, as a part of the same layout.
    pub(crate) fn select(&self, units: Range<usize>) -> Self {
        let start = units.start * self.unit_len;
        Self {
            len: (units.end * self.unit_len).min(self.len) - start,
            offset: self.offset + start,
            packed_offset: self.packed_offset + self.bytes_before(start),
            first_block: self.first_block + units.start as u64,
            rows: self.rows.after(units.start),
            ..*self
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parts {
    wide: ElementType,
    parts: Vec<Part>,
    len: usize,
    packed_len: usize,
}

/// The codec and shape of one tensor, or of several that follow each other in one buffer.
///
/// No column or block is shared between two tensors. A layout made for f32, f16 or bf16 serves
/// all three. Cloning is cheap. Keep a layout of several tensors from step to step: a GPU keeps
/// its copy of it for as long as it lives.
///
/// ```
/// use quantize::{Codec, Layout};
/// let matrix = Layout::new::<f32>(Codec::Cntk1, &[10, 64])?;
/// assert_eq!(matrix.packed_len(), 10 * (8 + 8));
///
/// // Columns 2 to 4 are these bytes of the packed matrix, and decode with this layout.
/// assert_eq!(matrix.packed_range(2 * 64..5 * 64)?, 32..80);
/// assert_eq!(matrix.slice(2 * 64..5 * 64)?.len(), 3 * 64);
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout(pub(crate) Arc<Parts>);

impl Layout {
    /// The layout of one row-major tensor. CNTK's codecs take its last axis as the column.
    ///
    /// # Errors
    /// If the size overflows, or the codec is `cntk64` and `T` is not f64.
    pub fn new<T: Element>(codec: Codec, shape: &[usize]) -> Result<Self> {
        let mut builder = Self::builder::<T>();
        builder.tensor(codec, shape)?;
        Ok(builder.build())
    }

    /// Starts a layout of several tensors.
    pub fn builder<T: Element>() -> LayoutBuilder {
        let wide = <T::Wide as Element>::TYPE;
        LayoutBuilder(Parts {
            wide,
            parts: Vec::new(),
            len: 0,
            packed_len: 0,
        })
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of packed bytes, which is a multiple of 4.
    pub fn packed_len(&self) -> usize {
        self.0.packed_len
    }

    /// The last place at or before value `at` where the layout can be cut: the start of a column
    /// or block, or the end.
    pub fn boundary(&self, at: usize) -> usize {
        let parts = self.parts();
        match parts.get(parts.partition_point(|part| part.values().end <= at)) {
            Some(part) => at - (at - part.offset) % part.unit_len,
            None => self.len(),
        }
    }

    /// The packed bytes that hold a range of values.
    ///
    /// # Errors
    /// If an end of the range is not a [boundary](Self::boundary).
    pub fn packed_range(&self, values: Range<usize>) -> Result<Range<usize>> {
        let mut bytes = self.cut(values)?.map(|part| part.bytes());
        let first = bytes.next().unwrap_or_default();
        Ok(first.start..bytes.last().map_or(first.end, |last| last.end))
    }

    /// The layout of a range of values, whose bytes are that [range](Self::packed_range) of this
    /// one's. Its blocks keep their signs, so the same seed serves both.
    ///
    /// # Errors
    /// If an end of the range is not a [boundary](Self::boundary).
    pub fn slice(&self, values: Range<usize>) -> Result<Self> {
        let bytes = self.packed_range(values.clone())?;
        let rebase = |part: Part| Part {
            offset: part.offset - values.start,
            packed_offset: part.packed_offset - bytes.start,
            ..part
        };
        // A collective takes several slices for each rank, nearly all of one part. `collect` would
        // give each room for four.
        let mut parts = Vec::with_capacity(1);
        parts.extend(self.cut(values.clone())?.map(rebase));
        Ok(Self(Arc::new(Parts {
            wide: self.0.wide,
            parts,
            len: values.len(),
            packed_len: bytes.len(),
        })))
    }

    fn cut(&self, values: Range<usize>) -> Result<impl Iterator<Item = Part>> {
        let Range { start, end } = values;
        if start > end || self.boundary(start) != start || self.boundary(end) != end {
            return Err(Error::Range {
                start,
                end,
                len: self.len(),
            });
        }
        let first = self
            .parts()
            .partition_point(|part| part.values().end <= start);
        let touched = self.parts()[first..].iter();
        Ok(touched
            .take_while(move |part| part.offset < end)
            .filter_map(move |part| {
                let unit = |at: usize| {
                    at.saturating_sub(part.offset)
                        .min(part.len)
                        .div_ceil(part.unit_len)
                };
                (unit(start) < unit(end)).then(|| part.select(unit(start)..unit(end)))
            }))
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.0.parts
    }

    pub(crate) fn check_type<T: Element>(&self) -> Result<()> {
        if self.0.wide == <T::Wide as Element>::TYPE {
            Ok(())
        } else {
            Err(Error::Precision {
                layout: self.0.wide,
                values: T::TYPE,
            })
        }
    }
}

/// Builds a [`Layout`] of several tensors.
///
/// ```
/// use quantize::{Codec, Layout};
/// let mut builder = Layout::builder::<f32>();
/// builder.tensor(Codec::Rot4, &[512, 512])?.tensor(Codec::Exact, &[512])?;
/// assert_eq!(builder.build().packed_len(), 256 * 516 + 512 * 4);
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayoutBuilder(Parts);

/// The most values in a layout. No memory holds so many, and sizes computed from it cannot
/// overflow.
const MOST_VALUES: usize = isize::MAX as usize / 32;

impl LayoutBuilder {
    /// Adds a row-major tensor.
    ///
    /// # Errors
    /// If the size overflows, or the codec is `cntk64` and the values are not f64.
    pub fn tensor(&mut self, codec: Codec, shape: &[usize]) -> Result<&mut Self> {
        self.add(codec, shape, None, None)
    }

    /// Adds a row-major tensor whose rows, which lie along its last axis, are each scaled to one
    /// size before they are rotated. A row's error is then in proportion to that row and not to
    /// its neighbours, and a row of zeros decodes to zeros.
    ///
    /// Every block grows by a byte for each row that a block can touch, rounded up to a multiple
    /// of 4. The layout is cut at the same places as that of [`tensor`](Self::tensor), and either
    /// can be recoded to the other. It is the same layout if the codec is not rotated, or if no
    /// block holds parts of two rows.
    ///
    /// ```
    /// use quantize::{Codec, Layout};
    /// let mut builder = Layout::builder::<f32>();
    /// builder.tensor_by_rows(Codec::Rot4, &[1024, 768])?;
    /// assert_eq!(builder.build().packed_len(), 768 * (516 + 4));
    /// # Ok::<(), quantize::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the size overflows, or the codec is `cntk64` and the values are not f64.
    pub fn tensor_by_rows(&mut self, codec: Codec, shape: &[usize]) -> Result<&mut Self> {
        self.tensor_by_rows_and_columns(codec, shape, None)
    }

    /// Like [`tensor_by_rows`](Self::tensor_by_rows), for a matrix of a [`ColumnScales`], or a shard
    /// of one. The packed bytes keep their size. A call that is given no table of factors scales no column.
    ///
    /// # Errors
    /// As for `tensor_by_rows`, or if the matrix was added with rows of another length.
    ///
    /// [`ColumnScales`]: crate::ColumnScales
    pub fn tensor_by_rows_and_columns(
        &mut self,
        codec: Codec,
        shape: &[usize],
        columns: Option<Columns>,
    ) -> Result<&mut Self> {
        let row_len = shape.last().copied();
        if let Some(columns) = columns {
            check_len("a row", columns.len, row_len.unwrap_or(1))?;
        }
        self.add(
            codec,
            shape,
            row_len.filter(|_| codec.is_rotated()),
            columns,
        )
    }

    fn add(
        &mut self,
        codec: Codec,
        shape: &[usize],
        row_len: Option<usize>,
        columns: Option<Columns>,
    ) -> Result<&mut Self> {
        let word_bytes = self.0.wide.size();
        if codec.code_bits(word_bytes) > 8 * word_bytes {
            return Err(Error::CodecTooWide { codec });
        }
        let len = shape
            .iter()
            .fold(1_usize, |len, &axis| len.saturating_mul(axis));
        let too_large = || Error::TooLarge {
            what: format!("a tensor of shape {shape:?}"),
        };
        if len > MOST_VALUES {
            return Err(too_large());
        }
        let part = Part {
            codec,
            word_bytes,
            unit_len: match codec.family() {
                Family::Cntk { .. } => shape.last().map_or(1, |&rows| rows.min(len).max(1)),
                Family::Rot(_) | Family::Exact => BLOCK,
            },
            len,
            offset: 0,
            packed_offset: 0,
            first_block: self
                .0
                .parts
                .last()
                .map_or(0, |p| p.first_block + p.units() as u64),
            rows: row_len.map_or(Rows::NONE, |row_len| Rows::new(row_len, len, columns)),
        };
        self.extend(&[part], len, part.bytes().len())
            .ok_or_else(too_large)
    }

    /// Adds the tensors of another layout, such as a [slice](Layout::slice). They pack to the same
    /// bytes here as there.
    ///
    /// # Errors
    /// If the size overflows, or only one of the two is for f64.
    pub fn append(&mut self, other: &Layout) -> Result<&mut Self> {
        if other.0.wide != self.0.wide {
            return Err(Error::Precision {
                layout: self.0.wide,
                values: other.0.wide,
            });
        }
        self.extend(other.parts(), other.len(), other.packed_len())
            .ok_or_else(|| Error::TooLarge {
                what: "the joined layout".to_owned(),
            })
    }

    /// Adds packed bytes that no call reads or writes, for collectives that want equal stripes.
    ///
    /// # Errors
    /// If `bytes` is not a multiple of 4, or the size overflows.
    pub fn pad(&mut self, bytes: usize) -> Result<&mut Self> {
        if !bytes.is_multiple_of(4) {
            return Err(Error::InvalidOption {
                reason: "padding must be a multiple of 4 bytes",
            });
        }
        self.extend(&[], 0, bytes).ok_or_else(|| Error::TooLarge {
            what: format!("padding of {bytes} bytes"),
        })
    }

    fn extend(&mut self, parts: &[Part], len: usize, packed_len: usize) -> Option<&mut Self> {
        let (offset, packed_offset) = (self.0.len, self.0.packed_len);
        let len = offset.checked_add(len).filter(|&len| len <= MOST_VALUES)?;
        let packed_len = packed_offset.checked_add(packed_len)?;
        isize::try_from(packed_len).ok()?;
        (self.0.len, self.0.packed_len) = (len, packed_len);
        self.0.parts.extend(parts.iter().map(|part| Part {
            offset: offset + part.offset,
            packed_offset: packed_offset + part.packed_offset,
            ..*part
        }));
        Some(self)
    }

    /// The layout so far.
    pub fn build(&self) -> Layout {
        Layout(Arc::new(self.0.clone()))
    }
}
