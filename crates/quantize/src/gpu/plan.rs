//! Launch shapes. Those of CNTK's codecs do not depend on the number of columns, so that a
//! column is summed in the same order wherever it lies.

use ptx_jit::LaunchConfig;

use super::arguments::{Blocks, Columns, Format, Matrix, Table, Tiling};
use crate::codec::BLOCK;
use crate::layout::Part;
use crate::{Error, Layout, Result};

pub(super) const WARP: usize = 32;
pub(super) const TALL_THREADS: usize = 256;
pub(super) const TALL_SUMS_BYTES: usize = 24;

/// The largest tile that a decode uses. With larger ones, so few thread blocks fit a multiprocessor
/// that cutting the column into spans is faster.
pub(super) const DECODE_TILE_BYTES: usize = 72 << 10;

/// A one-dimensional launch.
pub(super) fn grid(blocks: usize, threads: usize, shared_bytes: usize) -> Result<LaunchConfig> {
    let blocks = i32::try_from(blocks).map_err(|_| Error::TooLarge {
        what: format!("a launch of {blocks} thread blocks"),
    })?;
    Ok(LaunchConfig {
        grid_dim: (blocks as u32, 1, 1),
        block_dim: (threads as u32, 1, 1),
        shared_mem_bytes: shared_bytes as u32,
    })
}

/// The most blocks that a warp takes. The kernels are bound by their instructions, and gain from
/// sharing their set-up.
pub(super) const LONGEST_RUN: u64 = 8;

/// The most blocks that a warp decodes. Its stores are faster when warps stay close together in
/// memory, so the wider the values, the shorter the run.
pub(super) fn decode_run(value_bytes: usize) -> u64 {
    LONGEST_RUN * 2 / value_bytes as u64
}

/// The warps that share each block of a sum of many inputs.
pub(super) struct Team {
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
}

impl Team {
    /// `None` unless the blocks are so few that a warp for each would leave most of the GPU idle.
    pub(super) fn new(layout: &Layout, inputs: u32, shared_limit: usize) -> Option<Self> {
        if inputs < 16 || layout.len() > 1 << 19 {
            return None;
        }
        let part = layout.parts().iter().find(|part| has_blocks(part))?;
        // A warp's slot holds its padded transpose, and then its decoded block.
        let slot = (BLOCK * part.word_bytes).max(4608);
        // Larger teams gain only while each has a multiprocessor to itself.
        let is_large = layout.len() <= 1 << 17 && part.word_bytes == 4;
        let warps = (shared_limit / slot).min(if is_large { 16 } else { 8 });
        (warps >= 8).then_some(Self {
            threads: warps * WARP,
            shared_bytes: warps * slot,
        })
    }
}

fn has_blocks(part: &Part) -> bool {
    part.codec.family().has_blocks() && part.len > 0
}

pub(super) fn has_columns(part: &Part) -> bool {
    !part.codec.family().has_blocks() && part.len > 0
}

/// Which tensors of a layout one launch takes, and how its workers share them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    /// Each warp takes `run` blocks of a rotated or exact tensor.
    Blocks { run: u64 },
    /// Each thread block takes a tile of a tensor whose columns are of this [`height_class`].
    Tiles { shared_limit: usize, class: usize },
}

impl Work {
    /// A warp takes several blocks, up to `most`, only in a layout so large that all
    /// multiprocessors stay busy with fewer warps.
    pub(super) fn blocks(layout: &Layout, most: u64) -> Self {
        let run = (layout.len() as u64 >> 23).clamp(1, most);
        Self::Blocks { run }
    }

    pub(super) fn run(self) -> u64 {
        match self {
            Self::Blocks { run } => run,
            Self::Tiles { .. } => 1,
        }
    }

    /// The workers that a tensor needs, and what they are told of it. `None` if it is not taken.
    pub(super) fn share_of(self, part: &Part) -> Option<(u64, Format)> {
        let (each, format) = match self {
            Self::Blocks { run } if has_blocks(part) => (run, bytemuck::cast(Blocks::new(part))),
            Self::Tiles {
                shared_limit,
                class,
            } if has_columns(part) && height_class(part) == class => {
                let (matrix, tiling) = (Matrix::new(part), Tiles::new(part, shared_limit)?.tiling);
                let columns = Columns {
                    matrix,
                    tiling,
                    unused: 0,
                };
                (tiling.columns.into(), bytemuck::cast(columns))
            }
            _ => return None,
        };
        Some(((part.units() as u64).div_ceil(each), format))
    }
}

/// The values in a tile, unless one column has more.
const TILE: usize = 8192;
const HEIGHT_CLASSES: usize = 4;

/// Every thread block of a launch gets the shared memory of its largest tile. So only tensors with
/// tiles of about one size share a launch, which those of up to `TILE` rows all have.
fn height_class(part: &Part) -> usize {
    let tiles = part.unit_len.div_ceil(TILE).next_power_of_two();
    (tiles.ilog2() as usize).min(HEIGHT_CLASSES - 1)
}

pub(super) struct TileLaunch {
    pub(super) work: Work,
    threads: usize,
    shared_bytes: usize,
}

impl TileLaunch {
    pub(super) fn config(&self, table: &Table) -> Result<LaunchConfig> {
        grid(table.workers as usize, self.threads, self.shared_bytes)
    }
}

/// The launches that take all columns of up to `shared_limit` bytes. More threads than a tile needs
/// do not change the order of its sums.
pub(super) fn tile_launches(
    layout: &Layout,
    shared_limit: usize,
) -> impl Iterator<Item = TileLaunch> {
    let mut launches: [_; HEIGHT_CLASSES] = std::array::from_fn(|class| TileLaunch {
        work: Work::Tiles {
            shared_limit,
            class,
        },
        threads: 0,
        shared_bytes: 0,
    });
    for part in layout.parts().iter().filter(|part| has_columns(part)) {
        if let Some(tiles) = Tiles::new(part, shared_limit) {
            let launch = &mut launches[height_class(part)];
            launch.threads = launch.threads.max(tiles.threads);
            launch.shared_bytes = launch.shared_bytes.max(tiles.shared_bytes);
        }
    }
    launches.into_iter().filter(|launch| launch.threads > 0)
}

/// Whole columns in shared memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    tiling: Tiling,
    threads: usize,
    shared_bytes: usize,
}

impl Tiles {
    /// `None` if a column takes more than `shared_limit` bytes.
    pub(super) fn new(part: &Part, shared_limit: usize) -> Option<Self> {
        let rows = part.unit_len;
        // These sizes are tuned on an H100. With smaller tiles, or under 28 values for each thread,
        // the threads spend their time waiting at the barriers.
        let columns = (TILE / rows).clamp(1, 256);
        let threads = (columns * rows)
            .div_ceil(56)
            .next_power_of_two()
            .clamp(columns.next_power_of_two().max(128), 512);
        // Shared memory holds the columns' levels, then their partial sums, then the values. The
        // last two terms leave room to align the values, and to round them up to groups of four.
        let slots = 4 * (columns + columns.max(WARP)) + columns * rows + WARP + 4;
        let shared_bytes = slots * part.word_bytes;
        let team = (threads / columns.next_power_of_two()).max(8.min(rows.next_power_of_two()));
        let tiling = Tiling {
            columns: columns as u32,
            team: team as u32,
            words_reciprocal: (1_u64 << 32).div_ceil(part.words() as u64) as u32,
        };
        (shared_bytes <= shared_limit).then_some(Self {
            tiling,
            threads,
            shared_bytes,
        })
    }
}

/// A tall column's words, shared out among thread blocks.
pub(super) struct Spans {
    /// Thread blocks for each column.
    pub(super) count: u32,
    pub(super) config: LaunchConfig,
}

impl Spans {
    /// The spans of an encode, in which each thread takes as many values as a word has bits.
    pub(super) fn encoding(part: &Part) -> Result<Self> {
        Self::new(part, part.words().div_ceil(TALL_THREADS * part.bits()), 0)
    }

    /// The spans of a decode, in which each thread writes 128 bytes of values. A span may start up
    /// to `MARGIN` words early, so both the count and the shared memory allow for that.
    pub(super) fn decoding(part: &Part) -> Result<Self> {
        const MARGIN: usize = 32;
        let words = TALL_THREADS * 128 / part.word_bytes * part.bits() / (8 * part.word_bytes);
        let count = (part.words() + MARGIN - 1).div_ceil(words);
        Self::new(part, count, (MARGIN + words) * part.word_bytes)
    }

    fn new(part: &Part, count: usize, shared_bytes: usize) -> Result<Self> {
        let config = grid(count * part.units(), TALL_THREADS, shared_bytes)?;
        Ok(Self {
            count: count as u32,
            config,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codec;

    #[test]
    fn every_tiling_keeps_the_promises_that_the_kernels_rely_on() {
        for rows in (1..5000).chain((5000..60_000).step_by(97)) {
            for codec in [Codec::Cntk1, Codec::Cntk8, Codec::Cntk32] {
                let part = Layout::new::<f32>(codec, &[1000, rows]).unwrap().parts()[0];
                let Some(Tiles {
                    tiling, threads, ..
                }) = Tiles::new(&part, 227 << 10)
                else {
                    assert!(rows > 57_000);
                    continue;
                };
                let (columns, team) = (tiling.columns as usize, tiling.team as usize);
                assert!(columns <= threads && team.is_power_of_two() && team <= threads);
                assert!(columns * team.div_ceil(WARP) <= columns.max(WARP));
                // Kernels find a word's column by multiplying with the reciprocal. If that is wrong
                // anywhere, it is wrong for the last word of a column.
                for column in 0..columns as u64 {
                    let last = (column + 1) * part.words() as u64 - 1;
                    let quotient = (last * u64::from(tiling.words_reciprocal)) >> 32;
                    assert!(
                        part.words() == 1 || quotient == column,
                        "{rows} rows of {codec}"
                    );
                }
            }
        }
    }
}
