//! The cases on the CPU. The ceiling is a plain loop that reads and writes the same bytes, on the
//! same threads.

use std::hint::black_box;
use std::ops::Range;

use anyhow::Result;
use gradwire::quantize::{Cpu, Decode, Encode, Factors, Layout, Residual};
use rayon::prelude::*;

use super::Section;
use super::case::{self, CNTK, COLUMNS_ROOM, Case, Operation, ROTATED, Rig, Time};
use crate::files::allocate;
use crate::{terminal, timing};

const RUNS: usize = 7;
const ROWS: usize = 2048;

pub(super) fn measure(cpu: &Cpu, len: usize) -> Result<Vec<Section>> {
    let mut rig = CpuRig {
        cpu: cpu.clone(),
        values: case::inputs(len)?,
        decoded: allocate(len)?,
        residual: allocate(len)?,
        packed: allocate(len + len / 4)?,
        levels: vec![0; COLUMNS_ROOM],
        table: vec![0.0; COLUMNS_ROOM],
    };
    let mut counts = vec![1, cpu.threads()];
    counts.dedup();
    let section = |threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()?;
        let shapes = ROTATED
            .into_iter()
            .chain(CNTK.map(|codec| (codec, Some(ROWS))));
        let cases = pool.install(|| {
            shapes
                .map(|(codec, rows)| case::measure(&mut rig, codec, len, rows))
                .collect::<Result<_>>()
        })?;
        let title = format!(
            "2^{} values on {}",
            len.ilog2(),
            terminal::counted(threads, "thread")
        );
        Ok(Section { title, cases })
    };
    counts.into_iter().map(section).collect()
}

struct CpuRig {
    cpu: Cpu,
    values: Vec<f32>,
    decoded: Vec<f32>,
    residual: Vec<f32>,
    packed: Vec<u8>,
    levels: Vec<u8>,
    table: Vec<f32>,
}

impl CpuRig {
    fn plain_loop(&mut self, operation: Operation, layout: &Layout) {
        const PIECES: usize = 128;
        let (len, packed_len) = (
            layout.len().div_ceil(PIECES),
            layout.packed_len().div_ceil(PIECES),
        );
        let pieces = (
            self.values.par_chunks(len),
            self.decoded.par_chunks_mut(len),
            self.residual.par_chunks_mut(len),
            self.packed.par_chunks_mut(packed_len),
        );
        pieces
            .into_par_iter()
            .for_each(|(values, decoded, residual, packed)| {
                let read = |bytes: &[u8]| {
                    f32::from(black_box(bytes.iter().fold(0, |all, byte| all ^ byte)))
                };
                match operation {
                    Operation::EncodeWithResidual => {
                        residual
                            .iter_mut()
                            .zip(values)
                            .for_each(|(residual, value)| *residual = value - *residual);
                        packed.fill(1);
                    }
                    Operation::Encode => packed.fill(read(bytemuck::cast_slice(values)) as u8),
                    Operation::Decode => decoded.fill(read(packed)),
                    Operation::DecodeAndAdd => {
                        let term = read(packed);
                        decoded.iter_mut().for_each(|value| *value += term);
                    }
                }
            });
    }
}

impl Rig for CpuRig {
    type Element = f32;

    fn clear_residual(&mut self) -> Result<()> {
        self.residual.fill(0.0);
        Ok(())
    }

    fn run(&mut self, operation: Operation, case: &Case) -> Result<()> {
        let Self {
            cpu,
            values,
            decoded,
            residual,
            packed,
            levels,
            table,
        } = self;
        let Case { layout, scales } = case;
        let (levels, table) = (
            &mut levels[..scales.levels_len()],
            &mut table[..scales.factors_len()],
        );
        if operation.encodes() {
            scales.measure(values, levels)?;
            scales.factors(levels, levels.len(), table)?;
        }
        let encode = Encode::new(layout).column_factors(Factors::Host(table));
        let decode = Decode::new(layout).column_factors(Factors::Host(table));
        let packed = &mut packed[..layout.packed_len()];
        // Whole rows may not fill the buffers.
        let len = layout.len();
        let (values, decoded, residual) =
            (&values[..len], &mut decoded[..len], &mut residual[..len]);
        Ok(match operation {
            Operation::EncodeWithResidual => {
                cpu.encode(encode, values, Residual::InPlace(residual), packed)
            }
            Operation::Encode => cpu.encode(encode, values, Residual::None, packed),
            Operation::Decode => cpu.decode(decode, packed, decoded),
            Operation::DecodeAndAdd => cpu.decode(decode.accumulate(true), packed, decoded),
        }?)
    }

    fn time(&mut self, operation: Operation, case: &Case) -> Result<Time> {
        let ceiling = timing::on_cpu(RUNS, || {
            self.plain_loop(operation, &case.layout);
            Ok(())
        })?;
        // The plain loop has overwritten the packed bytes and the residual.
        self.clear_residual()?;
        self.run(Operation::Encode, case)?;
        Ok(Time {
            taken: timing::on_cpu(RUNS, || self.run(operation, case))?,
            ceiling,
        })
    }

    fn read(&self, range: Range<usize>) -> Result<(Vec<f32>, Vec<f32>)> {
        Ok((
            self.decoded[range.clone()].to_vec(),
            self.residual[range].to_vec(),
        ))
    }
}
