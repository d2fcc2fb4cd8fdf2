//! Packing and unpacking one array.

use gradwire::quantize::{
    self, Codec, Cpu, Decode, DeviceResidual, Element, ElementType, Encode, Factors, Residual,
};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::memory::{Extent, check_apart, element_type, typed};
use crate::place::{On, Place};

/// The codec, type and shape of one array, or of a stretch of a bucket.
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Layout {
    pub(crate) layout: quantize::Layout,
    pub(crate) element: ElementType,
    /// The factors of its columns.
    pub(crate) table: Option<Extent>,
}

#[pymethods]
impl Layout {
    #[new]
    fn new(codec: &str, dtype: &str, shape: Vec<usize>) -> Result<Self> {
        let (codec, element) = (codec.parse()?, element_type(dtype)?);
        let layout = typed!(element, quantize::Layout::new(codec, &shape))?;
        Ok(Self {
            layout,
            element,
            table: None,
        })
    }

    #[getter]
    fn packed_bytes(&self) -> usize {
        self.layout.packed_len()
    }

    /// Whether `codec` can carry values of this layout's type whose largest magnitude is `largest`.
    fn carries(&self, codec: &str, largest: f64) -> Result<bool> {
        Ok(codec.parse::<Codec>()?.carries(self.element, largest))
    }

    /// The largest magnitude among values in host memory, or NaN if they hold one.
    fn largest(&self, py: Python<'_>, place: Place, values: Extent) -> Result<f64> {
        let On::Cpu(cpu) = place.on() else {
            return Err(Error::Refused("the values must be on the CPU".into()));
        };
        py.detach(|| typed!(self.element, largest(cpu, values)))
    }

    fn encode(
        &self,
        py: Python<'_>,
        place: Place,
        seed: u64,
        values: Extent,
        residual: Option<Extent>,
        packed: Extent,
    ) -> Result<()> {
        let (on, how) = (place.on(), Encode::new(&self.layout).seed(seed));
        py.detach(|| {
            typed!(
                self.element,
                encode(on, how, self.table, values, residual, packed)
            )
        })
    }

    fn decode(
        &self,
        py: Python<'_>,
        place: Place,
        seed: u64,
        packed: Extent,
        values: Extent,
    ) -> Result<()> {
        let (on, how) = (place.on(), Decode::new(&self.layout).seed(seed));
        py.detach(|| typed!(self.element, decode(on, how, self.table, packed, values)))
    }
}

fn largest<T: Element>(cpu: &Cpu, values: Extent) -> Result<f64> {
    // SAFETY: Python vouches for the extent, which holds plain numbers.
    Ok(cpu.largest::<T>(unsafe { values.read() }?))
}

fn encode<T: Element>(
    on: On<'_>,
    how: Encode<'_>,
    table: Option<Extent>,
    values: Extent,
    residual: Option<Extent>,
    packed: Extent,
) -> Result<()> {
    check_apart(values, packed, residual)?;
    // SAFETY: Python vouches for the extents, which are apart and hold plain numbers.
    unsafe {
        match on {
            On::Cpu(cpu) => {
                let residual = residual.map(|extent| extent.write()).transpose()?;
                let residual = residual.map_or(Residual::None, Residual::InPlace);
                let table = table.map(|table| table.read()).transpose()?;
                let how = table.map_or(how, |table| how.column_factors(Factors::Host(table)));
                cpu.encode::<T>(how, values.read()?, residual, packed.write()?)?;
            }
            On::Gpu(gpu, stream) => {
                let mut residual = residual.map(|extent| extent.on(&stream)).transpose()?;
                let residual = match &mut residual {
                    Some(residual) => DeviceResidual::InPlace(residual),
                    None => DeviceResidual::None,
                };
                let (values, mut packed) = (values.on(&stream)?, packed.on(&stream)?);
                let table = table.map(|table| table.on(&stream)).transpose()?;
                let how = table
                    .as_ref()
                    .map_or(how, |table| how.column_factors(Factors::Device(table)));
                gpu.encode::<T>(&stream, how, &values, residual, &mut packed)?;
            }
        }
    }
    Ok(())
}

fn decode<T: Element>(
    on: On<'_>,
    how: Decode<'_>,
    table: Option<Extent>,
    packed: Extent,
    values: Extent,
) -> Result<()> {
    check_apart(packed, values, None)?;
    // SAFETY: Python vouches for the extents, which are apart and hold plain numbers.
    unsafe {
        match on {
            On::Cpu(cpu) => {
                let table = table.map(|table| table.read()).transpose()?;
                let how = table.map_or(how, |table| how.column_factors(Factors::Host(table)));
                cpu.decode::<T>(how, packed.read()?, values.write()?)?;
            }
            On::Gpu(gpu, stream) => {
                let table = table.map(|table| table.on(&stream)).transpose()?;
                let how = table
                    .as_ref()
                    .map_or(how, |table| how.column_factors(Factors::Device(table)));
                gpu.decode::<T>(&stream, how, &packed.on(&stream)?, &mut values.on(&stream)?)?;
            }
        }
    }
    Ok(())
}
