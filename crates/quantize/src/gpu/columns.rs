//! The launches for a call's tensors with CNTK's codecs. Columns that fit in shared memory share
//! launches of the tile kernels. A tensor with taller ones has launches of its own.

use ptx_jit::{Arg, args};

use super::arguments::{Inputs, Matrix, Residuals, SPLIT, SQUARES, TOTAL};
use super::call::{Call, Values};
use super::modules::Source;
use super::plan::{self, Spans, TALL_SUMS_BYTES, TALL_THREADS, Tiles, tile_launches};
use crate::layout::Part;
use crate::{Codec, Layout, Result};

/// The tensors whose columns take more than `shared_limit` bytes.
fn tall(layout: &Layout, shared_limit: usize) -> impl Iterator<Item = (usize, &Part)> {
    let parts = layout.parts().iter().enumerate();
    parts.filter(move |(_, part)| {
        plan::has_columns(part) && Tiles::new(part, shared_limit).is_none()
    })
}

impl Call<'_> {
    pub(super) fn encode_columns(
        self,
        layout: &Layout,
        values: Values<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        for tiles in tile_launches(layout, self.gpu.shared_limit) {
            let (table, _entries) = self.table(layout, values, tiles.work)?;
            let args = args![
                Arg::value(&table),
                values.base(),
                Arg::value(&residuals),
                packed
            ];
            let config = tiles.config(&table)?;
            self.launch(Source::TileEncode, "encode_tiles", config, args)?;
        }
        tall(layout, self.gpu.shared_limit).try_for_each(|(tensor, part)| {
            self.encode_tall(part, values.address(tensor, part), residuals, packed)
        })
    }

    pub(super) fn decode_columns(
        self,
        layout: &Layout,
        inputs: Inputs,
        values: Values<'_>,
    ) -> Result<()> {
        let shared_limit = plan::DECODE_TILE_BYTES.min(self.gpu.shared_limit);
        let name = if inputs.count > 1 {
            "sum_tiles"
        } else {
            "decode_tiles"
        };
        for tiles in tile_launches(layout, shared_limit) {
            let (table, _entries) = self.table(layout, values, tiles.work)?;
            let args = args![Arg::value(&table), Arg::value(&inputs), values.base()];
            self.launch(Source::TileDecode, name, tiles.config(&table)?, args)?;
        }
        tall(layout, shared_limit).try_for_each(|(tensor, part)| {
            self.decode_tall(part, inputs, values.address(tensor, part))
        })
    }

    pub(super) fn recode_columns(
        self,
        from: &Layout,
        inputs: Inputs,
        to: &Layout,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        for tiles in tile_launches(from, self.gpu.shared_limit) {
            let (old, _old_entries) = self.table(from, self.flat(0), tiles.work)?;
            let (new, _new_entries) = self.table(to, self.flat(0), tiles.work)?;
            let args = args![
                Arg::value(&old),
                Arg::value(&inputs),
                Arg::value(&new),
                Arg::value(&residuals),
                packed
            ];
            let config = tiles.config(&old)?;
            self.launch(Source::TileRecode, "recode_tiles", config, args)?;
        }
        // A tall column is read two or three times, and decoding every input that often would cost
        // more than keeping their sum.
        tall(from, self.gpu.shared_limit).try_for_each(|(tensor, part)| {
            let bytes = part.len * part.word_bytes;
            self.gpu.cache.with_scratch(self.stream, bytes, |sum| {
                self.decode_tall(part, inputs, sum)?;
                self.encode_tall(&to.parts()[tensor], sum, residuals, packed)
            })
        })
    }

    fn encode_tall(
        self,
        part: &Part,
        values: u64,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let (matrix, residuals) = (Matrix::new(part), residuals.of_part(part));
        let packed = packed + part.packed_offset as u64;
        let Spans {
            count: spans,
            config: each_span,
        } = Spans::encoding(part)?;
        let each_column = plan::grid(part.units(), TALL_THREADS, 0)?;
        let blocks = spans as usize * part.units();
        let measures: &[u32] = match part.codec {
            Codec::Cntk1 => &[SPLIT],
            Codec::Cntk1Mean => &[TOTAL, SPLIT],
            _ => &[SQUARES],
        };
        self.gpu
            .cache
            .with_scratch(self.stream, blocks * TALL_SUMS_BYTES, |partial| {
                measures.iter().try_for_each(|&measure| {
                    let args = args![
                        Arg::value(&matrix),
                        spans,
                        measure,
                        values,
                        Arg::value(&residuals),
                        packed,
                        partial
                    ];
                    self.launch(Source::TallEncode, "measure_spans", each_span, args)?;
                    let args = args![Arg::value(&matrix), spans, measure, partial, packed];
                    self.launch(Source::TallEncode, "bound_columns", each_column, args)
                })
            })?;
        let args = args![
            Arg::value(&matrix),
            spans,
            values,
            Arg::value(&residuals),
            packed
        ];
        self.launch(Source::TallEncode, "encode_spans", each_span, args)
    }

    fn decode_tall(self, part: &Part, inputs: Inputs, values: u64) -> Result<()> {
        let (matrix, inputs) = (Matrix::new(part), inputs.of_part(part));
        let name = match (inputs.count, inputs.accumulate) {
            (1, 0) => "decode_spans",
            (1, _) => "accumulate_spans",
            _ => "sum_spans",
        };
        let spans = Spans::decoding(part)?;
        let args = args![
            Arg::value(&matrix),
            spans.count,
            Arg::value(&inputs),
            values
        ];
        self.launch(Source::TallDecode, name, spans.config, args)
    }
}
