//! Column scales: which matrices have them, and where their levels and factors lie.

use crate::codec::BLOCK;
use crate::operation::check_len;
use crate::reference::columns as definition;
use crate::{Element, Error, Result};

/// The rows of a matrix that are read to measure its columns.
pub(crate) const SAMPLED_ROWS: usize = 32;
/// Levels take half a byte a column, so with fewer rows they would add over 6% to `rot4`'s bytes.
const FEWEST_ROWS: usize = 16;
/// Keeps the sum of squared factors within 64 bits.
const MOST_INPUTS: usize = 1 << 16;

/// Scales for the columns of some matrices that lie in one buffer.
///
/// A rotation spreads a block's error evenly, so one strong column drowns the rest of its row. With
/// these scales, each column is divided by a power of two before it is packed, and multiplied by it
/// afterwards. They are no part of the packed bytes. Like the seed, they must be the same for the
/// encoder and the decoder. So the senders of a sum each measure their own values, exchange the
/// *levels* that they find, and make the same *factors* from those. Or each sends its own levels
/// along, for [`Decode::table_for_each`](crate::Decode::table_for_each).
///
/// ```
/// use quantize::{Codec, ColumnScales, Cpu, Decode, Encode, Factors, Layout, Residual};
///
/// // The first column is a thousand times the others.
/// let size = |at: usize| if at % 128 == 0 { 1000.0 } else { 1.0 };
/// let values = Vec::from_iter((0..64 * 128).map(|at| size(at) * (at as f32).sin()));
/// let mut scales = ColumnScales::default();
/// let columns = scales.add([64, 128], &[0]);
/// let mut builder = Layout::builder::<f32>();
/// let layout = builder.tensor_by_rows_and_columns(Codec::Rot4, &[64, 128], columns)?.build();
///
/// let (mut levels, mut table) = (vec![0; scales.levels_len()], vec![0.0; scales.factors_len()]);
/// scales.measure(&values, &mut levels)?;
/// scales.factors(&levels, levels.len(), &mut table)?;
/// let (cpu, factors) = (Cpu::new(), Factors::Host(&table));
/// let (mut packed, mut decoded) = (vec![0; layout.packed_len()], vec![0.0_f32; values.len()]);
/// cpu.encode(Encode::new(&layout).column_factors(factors), &values, Residual::None, &mut packed)?;
/// cpu.decode(Decode::new(&layout).column_factors(factors), &packed, &mut decoded)?;
/// assert!((1..128).all(|at| (decoded[at] - values[at]).abs() < 0.5));
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ColumnScales {
    pub(crate) matrices: Vec<Matrix>,
    values_len: usize,
    levels_len: usize,
    factors_len: usize,
}

/// One matrix of a [`ColumnScales`], for
/// [`tensor_by_rows_and_columns`](crate::LayoutBuilder::tensor_by_rows_and_columns).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    pub(crate) len: usize,
    pub(crate) first_factor: u32,
}

impl Columns {
    /// A matrix has so many reciprocals in the table, and then as many factors. Both repeat for a
    /// block past the last column, so that any block's are consecutive.
    pub(crate) fn entries(len: usize) -> usize {
        len.next_multiple_of(4) + BLOCK
    }
}

/// It is a kernel's parameter too; see `kernels/quantize/column_scales.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Matrix {
    start: u64,
    shard_stride: u64,
    shard_rows: u64,
    rows: u64,
    pub(crate) len: u32,
    first_level: u32,
    first_factor: u32,
    unused: u32,
}

impl Matrix {
    /// Where each sampled row starts. They are spread evenly over the matrix.
    fn sampled_rows(&self) -> impl Iterator<Item = usize> {
        let count = self.rows.min(SAMPLED_ROWS as u64);
        let rows = (0..count).map(move |index| index * self.rows / count);
        rows.map(|row| {
            let (shard, row) = (row / self.shard_rows, row % self.shard_rows);
            (self.start + shard * self.shard_stride + row * u64::from(self.len)) as usize
        })
    }

    fn levels(&self) -> std::ops::Range<usize> {
        let first = self.first_level as usize;
        first..first + self.len.next_multiple_of(8) as usize / 2
    }
}

impl ColumnScales {
    /// Adds a row-major matrix that is cut into shards of this shape, which start at these values of
    /// the buffer. A whole matrix is one shard. Only shards at equal distances from the first are read.
    ///
    /// Returns `None`, and adds nothing, for a matrix of one column or of under 16 rows, or once the
    /// table would have 2^32 factors.
    pub fn add(&mut self, [shard_rows, len]: [usize; 2], starts: &[usize]) -> Option<Columns> {
        let start = *starts.first()?;
        let stride = starts.get(1).map_or(0, |next| next.saturating_sub(start));
        let is_next = |pair: &&[usize]| pair[1].checked_sub(pair[0]) == Some(stride);
        let shards = 1 + starts.windows(2).take_while(is_next).count();
        let rows = shard_rows.checked_mul(shards)?;
        let end = starts[shards - 1].checked_add(shard_rows.checked_mul(len)?)?;
        let columns = u32::try_from(len).ok().filter(|&len| len > 1)?;
        let factors_len = self.factors_len + 2 * Columns::entries(len);
        if rows < FEWEST_ROWS || u32::try_from(factors_len).is_err() {
            return None;
        }
        let matrix = Matrix {
            start: start as u64,
            shard_stride: stride as u64,
            shard_rows: shard_rows as u64,
            rows: rows as u64,
            len: columns,
            first_level: self.levels_len as u32,
            first_factor: self.factors_len as u32,
            unused: 0,
        };
        self.matrices.push(matrix);
        (self.values_len, self.levels_len) = (self.values_len.max(end), matrix.levels().end);
        self.factors_len = factors_len;
        let first_factor = matrix.first_factor;
        Some(Columns { len, first_factor })
    }

    /// The bytes of one measure: half a byte a column. It is a multiple of 4.
    pub fn levels_len(&self) -> usize {
        self.levels_len
    }

    /// The length of the table of factors.
    pub fn factors_len(&self) -> usize {
        self.factors_len
    }

    /// Gives each column a level, from up to 32 rows of its matrix. Every device finds the same.
    ///
    /// # Errors
    /// If the values end before a matrix does, or the length of `levels` does not fit.
    pub fn measure<T: Element>(&self, values: &[T], levels: &mut [u8]) -> Result<()> {
        self.check_measure(values.len(), levels.len())?;
        for matrix in &self.matrices {
            let row = |start: usize| &values[start..][..matrix.len as usize];
            let rows = Vec::from_iter(matrix.sampled_rows().map(row));
            definition::measure(&rows, &mut levels[matrix.levels()]);
        }
        Ok(())
    }

    /// Merges measures, which follow each other in `inputs`, into one. Each byte depends only on that
    /// byte of every input, so any stretch of the measures can be merged by itself.
    ///
    /// # Errors
    /// If `inputs` is not 1 to 65,536 times as long as `levels`.
    pub fn merge(inputs: &[u8], levels: &mut [u8]) -> Result<()> {
        let stride = levels.len();
        count_inputs(inputs.len(), stride)?;
        for (index, both) in levels.iter_mut().enumerate() {
            let level = |column| definition::merged_level(inputs, stride, column);
            *both = level(2 * index) | level(2 * index + 1) << 4;
        }
        Ok(())
    }

    /// Merges measures as [`merge`](Self::merge) does, and writes the table that they stand for. They
    /// are `stride` bytes apart, which is [`levels_len`](Self::levels_len) or more.
    ///
    /// # Errors
    /// If `inputs` are not 1 to 65,536 such measures, or the table's length does not fit.
    pub fn factors(&self, inputs: &[u8], stride: usize, table: &mut [f32]) -> Result<()> {
        self.check_factors(inputs.len(), stride, table.len())?;
        for matrix in &self.matrices {
            let (len, first) = (matrix.len as usize, 2 * matrix.first_level as usize);
            let level = |column| definition::merged_level(inputs, stride, first + column);
            let own = Vec::from_iter((0..len).map(level).map(definition::factor));
            let entries = Columns::entries(len);
            let (reciprocals, rest) = table[matrix.first_factor as usize..].split_at_mut(entries);
            for ((reciprocal, factor), &own) in
                (reciprocals.iter_mut().zip(rest)).zip(own.iter().cycle())
            {
                (*reciprocal, *factor) = (own.recip(), own);
            }
        }
        Ok(())
    }

    pub(crate) fn check_measure(&self, values: usize, levels: usize) -> Result<()> {
        check_len("the input", self.values_len, values.min(self.values_len))?;
        check_len("the levels", self.levels_len, levels)
    }

    /// Returns the number of inputs.
    pub(crate) fn check_factors(&self, inputs: usize, stride: usize, table: usize) -> Result<u32> {
        check_len("a measure", self.levels_len, stride.min(self.levels_len))?;
        check_len("the column factors", self.factors_len, table)?;
        count_inputs(inputs, stride)
    }
}

pub(crate) fn count_inputs(bytes: usize, stride: usize) -> Result<u32> {
    let count = bytes.checked_div(stride).unwrap_or(1).max(1);
    check_len("the measures", count * stride, bytes)?;
    if count > MOST_INPUTS {
        return Err(Error::InvalidOption {
            reason: "at most 65,536 measures of columns can be merged at once",
        });
    }
    Ok(count as u32)
}
