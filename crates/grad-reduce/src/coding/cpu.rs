//! The arithmetic of a coding on a CPU.

use quantize::{ColumnScales, Cpu, Decode, Element, Encode, Factors, HostResidual, Residual};

use super::processor::{Arithmetic, Operands};
use super::{RawBytes, Rows};
use crate::{Error, Result};

pub(super) struct Call<'a> {
    cpu: &'a Cpu,
    from: RawBytes,
    to: RawBytes,
    residual: Option<RawBytes>,
    table: Option<&'a [f32]>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The operands must be host memory, apart from each other, and this call's alone. Any bits are
    /// valid numbers, so the methods need nothing more.
    pub(super) unsafe fn new(cpu: &'a Cpu, operands: Operands) -> Result<Self> {
        if operands.steps.is_some() {
            return Err(Error::engine("add steps to a round", "that needs a GPU"));
        }
        // SAFETY: the caller vouches for the table.
        let table = operands.table.map(|table| unsafe { table.read() });
        Ok(Self {
            cpu,
            from: operands.from,
            to: operands.to,
            residual: operands.residual,
            table: table.transpose()?,
        })
    }

    /// # Safety
    /// Only one such slice may be alive.
    unsafe fn residual<F>(&self) -> Result<HostResidual<'_, F>> {
        Ok(match self.residual {
            // SAFETY: see `new`.
            Some(residual) => Residual::InPlace(unsafe { residual.write()? }),
            None => Residual::None,
        })
    }
}

impl Arithmetic for Call<'_> {
    fn table(&self) -> Option<Factors<'_>> {
        self.table.map(Factors::Host)
    }

    fn copy(&self, rows: Rows) -> Result<()> {
        // SAFETY: see `new`.
        let (from, to) = unsafe { (self.from.read::<u8>()?, self.to.write::<u8>()?) };
        let written = to.chunks_mut(rows.pitches[1]);
        for (from, to) in from.chunks(rows.pitches[0]).zip(written) {
            to[..rows.len].copy_from_slice(&from[..rows.len]);
        }
        Ok(())
    }

    fn measure<T: Element>(&self, scales: &ColumnScales) -> Result<()> {
        let levels = self.to.part(0..scales.levels_len())?;
        // SAFETY: see `new`.
        Ok(unsafe { scales.measure::<T>(self.from.read()?, levels.write()?) }?)
    }

    fn merge(&self) -> Result<()> {
        // SAFETY: see `new`.
        Ok(unsafe { ColumnScales::merge(self.from.read()?, self.to.write()?) }?)
    }

    fn factors(&self, scales: &ColumnScales, stride: usize) -> Result<()> {
        // SAFETY: see `new`.
        Ok(unsafe { scales.factors(self.from.read()?, stride, self.to.write()?) }?)
    }

    fn encode<T: Element>(&self, how: Encode<'_>) -> Result<()> {
        // SAFETY: see `new`.
        let (from, residual, to) =
            unsafe { (self.from.read()?, self.residual()?, self.to.write()?) };
        Ok(self.cpu.encode::<T>(how, from, residual, to)?)
    }

    fn decode<T: Element>(&self, how: Decode<'_>) -> Result<()> {
        // SAFETY: see `new`.
        let (from, to) = unsafe { (self.from.read()?, self.to.write()?) };
        Ok(self.cpu.decode::<T>(how, from, to)?)
    }

    fn recode<T: Element>(&self, sum: Decode<'_>, how: Encode<'_>) -> Result<()> {
        // SAFETY: see `new`.
        let (from, residual, to) =
            unsafe { (self.from.read()?, self.residual()?, self.to.write()?) };
        Ok(self.cpu.recode::<T::Wide>(sum, from, how, residual, to)?)
    }
}
