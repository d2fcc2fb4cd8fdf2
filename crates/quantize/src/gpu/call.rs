//! The launches of one checked call. Every address here is that of a live buffer which fits its
//! layout, and whose other uses are ordered with the stream.

use std::sync::Arc;

use gpu_device::cudarc::driver::result::memcpy_dtod_async;
use gpu_device::{CudaStream, During};
use ptx_jit::{Arg, LaunchConfig, args};

use super::Shared;
use super::arguments::{Inputs, Matrix, Residuals, SPLIT, SQUARES, TOTAL, Table};
use super::modules::Source;
use super::plan::{
    self, DECODE_RUN, ENCODE_RUN, Spans, TALL_SUMS_BYTES, TALL_THREADS, Tiles, WARP,
};
use crate::layout::Part;
use crate::reference::rot::mix64;
use crate::{Codec, Decode, ElementType, Encode, Layout, Result};

/// Warps in a thread block of the block kernels.
const WARPS: usize = 4;

/// Where a call's tensors are.
#[derive(Clone, Copy)]
pub(super) enum Values<'a> {
    Flat { base: u64, element_size: usize },
    List(&'a [u64]),
}

impl<'a> Values<'a> {
    pub(super) fn address(self, tensor: usize, part: &Part) -> u64 {
        match self {
            Self::Flat { base, element_size } => base + (part.offset * element_size) as u64,
            Self::List(addresses) => addresses[tensor],
        }
    }

    pub(super) fn base(self) -> u64 {
        if let Self::Flat { base, .. } = self {
            base
        } else {
            0
        }
    }

    pub(super) fn element_size(self) -> usize {
        if let Self::Flat { element_size, .. } = self {
            element_size
        } else {
            0
        }
    }

    pub(super) fn list(self) -> &'a [u64] {
        if let Self::List(addresses) = self {
            addresses
        } else {
            &[]
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) gpu: &'a Shared,
    pub(super) stream: &'a Arc<CudaStream>,
    pub(super) element: ElementType,
}

/// The tensors that use CNTK's codecs, which take launches of their own.
fn matrices(layout: &Layout) -> impl Iterator<Item = (usize, &Part)> {
    layout
        .parts()
        .iter()
        .enumerate()
        .filter(|(_, part)| !part.codec.family().has_blocks() && part.len > 0)
}

impl Call<'_> {
    pub(super) fn encode(
        self,
        how: Encode<'_>,
        values: Values<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        self.aligned(packed, how.layout.packed_len(), true, |packed| {
            // With a residual the kernel is limited by memory bandwidth. Giving a warp several
            // blocks then saves nothing, and leaves fewer warps to hide the memory's latency.
            let run = if residuals.is_some() { 1 } else { ENCODE_RUN };
            let (table, _entries) = self.gpu.cache.table(self.stream, how.layout, values, run)?;
            let name = if residuals.is_some() {
                "encode_blocks_residual"
            } else {
                "encode_blocks"
            };
            let args = args![
                Arg::value(&table),
                values.base(),
                Arg::value(&residuals),
                mix64(how.seed),
                packed
            ];
            self.launch_blocks(Source::BlockEncode, name, &table, args)?;
            matrices(how.layout).try_for_each(|(tensor, part)| {
                self.encode_matrix(part, values.address(tensor, part), residuals, packed)
            })
        })
    }

    pub(super) fn decode(self, how: Decode<'_>, packed: u64, values: Values<'_>) -> Result<()> {
        self.aligned(
            packed,
            how.inputs * how.layout.packed_len(),
            false,
            |packed| {
                let inputs = Inputs::new(how, packed);
                let (table, _entries) =
                    self.gpu
                        .cache
                        .table(self.stream, how.layout, values, DECODE_RUN)?;
                let name = if how.inputs > 1 || how.accumulate {
                    "sum_blocks"
                } else {
                    "decode_blocks"
                };
                let args = args![Arg::value(&table), Arg::value(&inputs), values.base()];
                self.launch_blocks(Source::BlockDecode, name, &table, args)?;
                matrices(how.layout).try_for_each(|(tensor, part)| {
                    self.decode_matrix(part, inputs, values.address(tensor, part))
                })
            },
        )
    }

    pub(super) fn recode(
        self,
        from: Decode<'_>,
        inputs: u64,
        to: Encode<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        self.aligned(
            inputs,
            from.inputs * from.layout.packed_len(),
            false,
            |inputs| {
                let inputs = Inputs::new(from, inputs);
                self.aligned(packed, to.layout.packed_len(), true, |packed| {
                    let nowhere = Values::Flat {
                        base: 0,
                        element_size: self.element.size(),
                    };
                    let (old, _old_entries) =
                        self.gpu
                            .cache
                            .table(self.stream, from.layout, nowhere, DECODE_RUN)?;
                    let (new, _new_entries) =
                        self.gpu
                            .cache
                            .table(self.stream, to.layout, nowhere, DECODE_RUN)?;
                    let name = if residuals.is_some() {
                        "recode_blocks_residual"
                    } else {
                        "recode_blocks"
                    };
                    let args = args![
                        Arg::value(&old),
                        Arg::value(&inputs),
                        Arg::value(&new),
                        Arg::value(&residuals),
                        mix64(to.seed),
                        packed
                    ];
                    self.launch_blocks(Source::BlockRecode, name, &old, args)?;
                    matrices(from.layout).try_for_each(|(tensor, part)| {
                        self.recode_matrix(
                            part,
                            inputs,
                            &to.layout.parts()[tensor],
                            residuals,
                            packed,
                        )
                    })
                })
            },
        )
    }

    fn encode_matrix(
        self,
        part: &Part,
        values: u64,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let (matrix, residuals) = (Matrix::new(part), residuals.of_part(part));
        let packed = packed + part.packed_offset as u64;
        if let Some(tiles) = Tiles::new(part, self.gpu.shared_limit) {
            let args = args![
                Arg::value(&matrix),
                Arg::value(&tiles.tiling),
                values,
                Arg::value(&residuals),
                packed
            ];
            return self.launch(
                Source::TileEncode,
                "encode_tiles",
                tiles.config(part)?,
                args,
            );
        }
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

    fn decode_matrix(self, part: &Part, inputs: Inputs, values: u64) -> Result<()> {
        let (matrix, inputs) = (Matrix::new(part), inputs.of_part(part));
        if let Some(tiles) = Tiles::new(part, plan::DECODE_TILE_BYTES.min(self.gpu.shared_limit)) {
            let name = if inputs.count > 1 {
                "sum_tiles"
            } else {
                "decode_tiles"
            };
            let args = args![
                Arg::value(&matrix),
                Arg::value(&tiles.tiling),
                Arg::value(&inputs),
                values
            ];
            return self.launch(Source::TileDecode, name, tiles.config(part)?, args);
        }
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

    fn recode_matrix(
        self,
        from: &Part,
        inputs: Inputs,
        to: &Part,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let [Some(old), Some(new)] = [from, to].map(|part| Tiles::new(part, self.gpu.shared_limit))
        else {
            // A tall column is read two or three times, and decoding every input that often would
            // cost more than keeping their sum.
            return self
                .gpu
                .cache
                .with_scratch(self.stream, from.len * from.word_bytes, |sum| {
                    self.decode_matrix(from, inputs, sum)?;
                    self.encode_matrix(to, sum, residuals, packed)
                });
        };
        let (matrices, inputs, residuals) = (
            [from, to].map(Matrix::new),
            inputs.of_part(from),
            residuals.of_part(to),
        );
        let args = args![
            Arg::value(&matrices[0]),
            Arg::value(&old.tiling),
            Arg::value(&inputs),
            Arg::value(&matrices[1]),
            Arg::value(&new.tiling),
            Arg::value(&residuals),
            packed + to.packed_offset as u64,
        ];
        self.launch(Source::TileRecode, "recode_tiles", new.config(to)?, args)
    }

    fn launch_blocks<'a>(
        self,
        source: Source,
        name: &str,
        table: &Table,
        args: impl AsMut<[Arg<'a>]>,
    ) -> Result<()> {
        match (table.warps as usize).div_ceil(WARPS) {
            0 => Ok(()),
            blocks => self.launch(source, name, plan::grid(blocks, WARPS * WARP, 0)?, args),
        }
    }

    fn launch<'a>(
        self,
        source: Source,
        name: &str,
        config: LaunchConfig,
        args: impl AsMut<[Arg<'a>]>,
    ) -> Result<()> {
        let kernel = self
            .gpu
            .modules
            .kernel(&self.gpu.context, source, self.element, name)?;
        if config.shared_mem_bytes > kernel.max_dynamic_shared_bytes() {
            kernel.allow_dynamic_shared_memory(self.gpu.shared_limit as u32)?;
        }
        // SAFETY: the kernels stay inside the layouts that describe their buffers; see above.
        Ok(unsafe { kernel.launch(self.stream, config, args) }?)
    }

    /// Gives `work` an address for the packed bytes that is a multiple of 4, since kernels read and
    /// write them as words. A buffer at any other address is copied through scratch.
    fn aligned(
        self,
        packed: u64,
        len: usize,
        written: bool,
        work: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if packed.is_multiple_of(4) || len == 0 {
            return work(packed);
        }
        let copy = |to, from| {
            // SAFETY: both hold `len` bytes, and their uses are ordered with the stream.
            unsafe { memcpy_dtod_async(to, from, len, self.stream.cu_stream()) }
                .during("align a packed buffer", &self.gpu.context)
        };
        self.gpu.cache.with_scratch(self.stream, len, |scratch| {
            copy(scratch, packed)?;
            work(scratch)?;
            Ok(if written {
                copy(packed, scratch)
            } else {
                Ok(())
            }?)
        })
    }
}
