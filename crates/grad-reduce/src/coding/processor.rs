//! Runs a [`Coding`] on a CPU or a GPU.

use quantize::{
    ColumnScales, Cpu, Decode, Element, ElementType, Encode, Factors, Layout, bf16, f16,
};

use super::{Action, Buffers, Coding, RawBytes, Rows, Seed, Terms};
use crate::{Error, Result, Round};

/// What runs the arithmetic of a schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Processor {
    /// The CPU, on host memory.
    Cpu(Cpu),
    /// A stream of a GPU, on device memory. A step returns once it is queued.
    #[cfg(feature = "cuda")]
    Gpu(quantize::Gpu, std::sync::Arc<gpu_device::CudaStream>),
}

/// The numbers that change from call to call while the codings stay the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalars {
    pub(crate) round: Round,
    /// What the sum over ranks is multiplied by.
    pub(crate) factor: f64,
}

/// All that the codec's calls take besides their layouts and their values.
struct Options<'a> {
    scalars: Scalars,
    factors: Option<Factors<'a>>,
}

impl<'a> Options<'a> {
    fn encode(&self, layout: &'a Layout, seed: Seed) -> Encode<'a> {
        let how = Encode::new(layout).seed(seed.of(self.scalars.round));
        self.factors.map_or(how, |table| how.column_factors(table))
    }

    fn decode(&self, layout: &'a Layout, terms: Terms) -> Decode<'a> {
        let Scalars { round, factor } = self.scalars;
        let sum = Decode::new(layout)
            .inputs(terms.count)
            .table_for_each(terms.table_for_each)
            .seed(terms.seed.of(round));
        let how = sum.factor(if terms.scaled { factor } else { 1.0 });
        self.factors.map_or(how, |table| how.column_factors(table))
    }
}

impl Processor {
    /// # Safety
    /// The buffers must be memory of this processor that nothing else uses until the work is done.
    /// Only the input and the output may overlap, and only if no coding goes from one to the other.
    pub(crate) unsafe fn run(
        &self,
        coding: &Coding,
        scalars: Scalars,
        buffers: &Buffers,
    ) -> Result<()> {
        let residual = coding.residual.as_ref().map(|region| buffers.find(region));
        let table = coding.columns.as_ref().map(|region| buffers.find(region));
        let operands = Operands {
            from: buffers.find(&coding.from)?,
            to: buffers.find(&coding.to)?,
            residual: residual.transpose()?,
            table: table.transpose()?,
            steps: Some(buffers.steps).filter(|steps| steps.len() > 0),
        };
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match self {
                Self::Cpu(cpu) => {
                    super::cpu::Call::new(cpu, operands)?.run(&coding.action, scalars)
                }
                #[cfg(feature = "cuda")]
                Self::Gpu(gpu, stream) => {
                    super::gpu::Call::new(gpu, stream, operands)?.run(&coding.action, scalars)
                }
            }
        }
    }
}

/// The memory of one coding. No coding writes the table that it reads.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub(super) from: RawBytes,
    pub(super) to: RawBytes,
    pub(super) residual: Option<RawBytes>,
    pub(super) table: Option<RawBytes>,
    pub(super) steps: Option<RawBytes>,
}

/// What one kind of processor does with the [`Operands`] of a coding.
pub(super) trait Arithmetic {
    fn table(&self) -> Option<Factors<'_>>;
    fn copy(&self, rows: Rows) -> Result<()>;
    fn measure<T: Element>(&self, scales: &ColumnScales) -> Result<()>;
    fn merge(&self) -> Result<()>;
    fn factors(&self, scales: &ColumnScales, stride: usize) -> Result<()>;
    fn encode<T: Element>(&self, how: Encode<'_>) -> Result<()>;
    fn decode<T: Element>(&self, how: Decode<'_>) -> Result<()>;
    fn recode<T: Element>(&self, sum: Decode<'_>, how: Encode<'_>) -> Result<()>;

    fn run(&self, action: &Action, scalars: Scalars) -> Result<()> {
        let options = Options {
            scalars,
            factors: self.table(),
        };
        macro_rules! typed {
            ($element:expr, $method:ident($($argument:expr),*)) => {
                match $element {
                    ElementType::F16 => self.$method::<f16>($($argument),*),
                    ElementType::Bf16 => self.$method::<bf16>($($argument),*),
                    ElementType::F32 => self.$method::<f32>($($argument),*),
                    ElementType::F64 => self.$method::<f64>($($argument),*),
                    other => Err(Error::engine("reduce values of a new type", other.name())),
                }
            };
        }
        match action {
            Action::Copy(rows) => self.copy(*rows),
            Action::Measure(element, scales) => typed!(element, measure(scales)),
            Action::Merge => self.merge(),
            Action::Factors(scales, stride) => self.factors(scales, *stride),
            Action::Encode(element, layout, seed) => {
                typed!(element, encode(options.encode(layout, *seed)))
            }
            Action::Decode(element, layout, terms) => {
                typed!(element, decode(options.decode(layout, *terms)))
            }
            Action::Recode(element, old, terms, new) => {
                let (from, to) = (
                    options.decode(old, *terms),
                    options.encode(new, Seed::Gather),
                );
                typed!(element, recode(from, to))
            }
        }
    }
}
