//! The launches that measure columns, and make a table of factors from such measures.

use std::sync::Arc;

use bytemuck::Zeroable;
use gpu_device::{CudaStream, DevicePtr, DevicePtrMut};
use ptx_jit::{Arg, LaunchConfig, args};

use super::Gpu;
use super::modules::Source;
use super::plan;
use crate::columns::{Columns, Matrix, count_inputs};
use crate::{ColumnScales, Element, Result};

/// The columns that a thread block takes.
const SPAN: usize = 256;
/// The matrices in one launch. They travel as a parameter, which may have 4 KiB.
const MATRICES: usize = 64;

impl Gpu {
    /// Queues [`ColumnScales::measure`].
    ///
    /// # Errors
    /// If a buffer's length or context does not fit, or the driver fails.
    pub fn measure_columns<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        scales: &ColumnScales,
        values: &(impl DevicePtr<T> + ?Sized),
        levels: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<T>(stream)?;
        scales.check_measure(
            self.len("the input", values)?,
            self.len("the levels", levels)?,
        )?;
        let (values, _read) = values.device_ptr(stream);
        let (levels, _written) = levels.device_ptr_mut(stream);
        for_each_launch(
            scales,
            |len| len,
            2 * SPAN,
            |matrices, config| {
                let args = args![Arg::value(matrices), values, levels];
                call.launch(Source::ColumnScales, "measure_columns", config, args)
            },
        )
    }

    /// Queues [`ColumnScales::merge`].
    ///
    /// # Errors
    /// If a buffer's length or context does not fit, or the driver fails.
    pub fn merge_columns(
        &self,
        stream: &Arc<CudaStream>,
        inputs: &(impl DevicePtr<u8> + ?Sized),
        levels: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let (call, len) = (self.call::<f32>(stream)?, self.len("the levels", levels)?);
        let count = count_inputs(self.len("the measures", inputs)?, len)?;
        if len == 0 {
            return Ok(());
        }
        let (inputs, _read) = inputs.device_ptr(stream);
        let (levels, _written) = levels.device_ptr_mut(stream);
        let (config, len) = (plan::grid(len.div_ceil(SPAN), SPAN, 0)?, len as u64);
        let args = args![inputs, len, count, levels];
        call.launch(Source::ColumnScales, "merge_levels", config, args)
    }

    /// Queues [`ColumnScales::factors`].
    ///
    /// # Errors
    /// If a buffer's length or context does not fit, or the driver fails.
    pub fn column_factors(
        &self,
        stream: &Arc<CudaStream>,
        scales: &ColumnScales,
        inputs: &(impl DevicePtr<u8> + ?Sized),
        stride: usize,
        table: &mut (impl DevicePtrMut<f32> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<f32>(stream)?;
        let table_len = self.len("the column factors", table)?;
        let count = scales.check_factors(self.len("the measures", inputs)?, stride, table_len)?;
        let (inputs, _read) = inputs.device_ptr(stream);
        let (table, _written) = table.device_ptr_mut(stream);
        let stride = stride as u64;
        for_each_launch(scales, Columns::entries, SPAN, |matrices, config| {
            let args = args![Arg::value(matrices), inputs, stride, count, table];
            call.launch(Source::ColumnScales, "column_factors", config, args)
        })
    }
}

/// Each matrix gets a row of thread blocks, with enough of them for the `items` of the widest.
fn for_each_launch(
    scales: &ColumnScales,
    items: fn(usize) -> usize,
    threads: usize,
    launch: impl Fn(&[Matrix; MATRICES], LaunchConfig) -> Result<()>,
) -> Result<()> {
    scales.matrices.chunks(MATRICES).try_for_each(|some| {
        let mut matrices = [Matrix::zeroed(); MATRICES];
        matrices[..some.len()].copy_from_slice(some);
        let widest = some.iter().map(|matrix| matrix.len as usize).max();
        let mut config = plan::grid(items(widest.unwrap_or(0)).div_ceil(SPAN), threads, 0)?;
        config.grid_dim.1 = some.len() as u32;
        launch(&matrices, config)
    })
}
