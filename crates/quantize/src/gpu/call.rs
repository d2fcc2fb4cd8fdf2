//! The launches of one checked call. Every address here is that of a live buffer which fits its
//! layout, and whose other uses are ordered with the stream.

use std::sync::Arc;

use gpu_device::cudarc::driver::result::memcpy_dtod_async;
use gpu_device::{CudaStream, During};
use ptx_jit::{Arg, LaunchConfig};

use super::arguments::{Context, Inputs, Residuals, Table};
use super::cache::Allocation;
use super::modules::Source;
use super::plan::Work;
use super::{Shared, Uses};
use crate::layout::Part;
use crate::operation::{Extras, check_len};
use crate::{Decode, ElementType, Encode, Error, Factors, Layout, Result};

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

impl<'c> Call<'c> {
    pub(super) fn encode(
        self,
        how: Encode<'_>,
        values: Values<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let (context, _uses) = self.context(how.seed, how.extras)?;
        self.aligned(packed, how.layout.packed_len(), true, |packed| {
            self.encode_blocks((how.layout, context), values, residuals, packed)?;
            self.encode_columns(how.layout, values, residuals, packed)
        })
    }

    pub(super) fn decode(self, how: Decode<'_>, packed: u64, values: Values<'_>) -> Result<()> {
        let len = how.inputs * how.layout.packed_len();
        let (context, _uses) = self.context(how.seed, how.extras)?;
        self.aligned(packed, len, false, |packed| {
            let inputs = Inputs::new(how, context, packed);
            self.decode_blocks(how.layout, inputs, values)?;
            self.decode_columns(how.layout, inputs, values)
        })
    }

    pub(super) fn recode(
        self,
        from: Decode<'_>,
        inputs: u64,
        to: Encode<'_>,
        residuals: Residuals,
        packed: u64,
    ) -> Result<()> {
        let len = from.inputs * from.layout.packed_len();
        let (old, _old_uses) = self.context(from.seed, from.extras)?;
        let (new, _new_uses) = self.context(to.seed, to.extras)?;
        self.aligned(inputs, len, false, |inputs| {
            let inputs = Inputs::new(from, old, inputs);
            self.aligned(packed, to.layout.packed_len(), true, |packed| {
                self.recode_blocks(from.layout, inputs, (to.layout, new), residuals, packed)?;
                self.recode_columns(from.layout, inputs, to.layout, residuals, packed)
            })
        })
    }

    /// Checks a call's further buffers, and orders the stream after their earlier uses.
    fn context<'a>(self, seed: u64, extras: Extras<'a>) -> Result<(Context, Uses<'a, 2>)>
    where
        'c: 'a,
    {
        let table = match extras.factors {
            None => None,
            Some(Factors::Device(table)) => Some(table),
            Some(Factors::Host(_)) => {
                return Err(Error::InvalidOption {
                    reason: "a GPU cannot read column factors that are on the host",
                });
            }
        };
        if let Some(table) = table {
            self.gpu
                .check_context("the column factors", table.stream())?;
        }
        if let Some(steps) = extras.steps {
            self.gpu.check_context("the steps", steps.stream())?;
            check_len("the steps", 1, steps.len())?;
        }
        let (table, table_use) = table.map(|table| table.device_ptr(self.stream)).unzip();
        let (steps, steps_use) = extras
            .steps
            .map(|steps| steps.device_ptr(self.stream))
            .unzip();
        let context = Context::new(seed, steps.unwrap_or(0), table.unwrap_or(0));
        Ok((context, [table_use, steps_use]))
    }

    /// The call's values, back to back from `base`.
    pub(super) fn flat(self, base: u64) -> Values<'static> {
        let element_size = self.element.size();
        Values::Flat { base, element_size }
    }

    /// With the table comes the memory of its entries, which must be kept until the launch is queued.
    pub(super) fn table(
        self,
        layout: &Layout,
        values: Values<'_>,
        work: Work,
    ) -> Result<(Table, Option<Arc<Allocation>>)> {
        self.gpu.cache.table(self.stream, layout, values, work)
    }

    pub(super) fn launch<'a>(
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
