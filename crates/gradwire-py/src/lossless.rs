//! The lossless codec, and the checksum that goes with it. Both work on host memory.

use gradwire::quantize::{Cpu, ValueType};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Error, Result};
use crate::memory::{Extent, check_apart};
use crate::place::{On, Place};

/// How the codec reads the type that NumPy and PyTorch call `name`.
fn value_type(name: &str) -> ValueType {
    match name {
        "float32" => ValueType::F32,
        "bfloat16" => ValueType::Bf16,
        "float16" => ValueType::F16,
        _ if name.starts_with("float8_e4m3") => ValueType::F8E4M3,
        _ if name.starts_with("float8_e5m2") => ValueType::F8E5M2,
        _ => ValueType::Bytes,
    }
}

fn cpu(place: &Place) -> Result<&Cpu> {
    match place.on() {
        On::Cpu(cpu) => Ok(cpu),
        On::Gpu(..) => Err(Error::Refused("the lossless codec runs on the CPU".into())),
    }
}

/// See [`Cpu::encode_lossless`].
#[pyfunction]
pub(crate) fn encode_lossless<'py>(
    py: Python<'py>,
    place: Place,
    dtype: &str,
    values: Extent,
    base: Option<Extent>,
) -> Result<Bound<'py, PyBytes>> {
    // SAFETY: Python vouches for the extents, which are only read.
    let (values, base) = unsafe { (values.read()?, base.map(|base| base.read()).transpose()?) };
    let cpu = cpu(&place)?;
    let packed = py.detach(|| cpu.encode_lossless(value_type(dtype), values, base))?;
    Ok(PyBytes::new(py, &packed))
}

/// See [`Cpu::decode_lossless`], or [`Cpu::apply_lossless`] if `values` hold a base.
#[pyfunction]
pub(crate) fn decode_lossless(
    py: Python<'_>,
    place: Place,
    dtype: &str,
    packed: Extent,
    values: Extent,
    has_base: bool,
) -> Result<()> {
    check_apart(packed, values, None)?;
    // SAFETY: Python vouches for the extents, which are apart.
    let (packed, values) = unsafe { (packed.read()?, values.write()?) };
    let (cpu, kind) = (cpu(&place)?, value_type(dtype));
    Ok(py.detach(|| match has_base {
        true => cpu.apply_lossless(kind, packed, values),
        false => cpu.decode_lossless(kind, packed, values),
    })?)
}

/// The 64-bit XXH3 hash, as packed files have it.
#[pyfunction]
pub(crate) fn checksum(py: Python<'_>, bytes: Extent) -> Result<u64> {
    // SAFETY: Python vouches for the extent, which is only read.
    let bytes = unsafe { bytes.read() }?;
    Ok(py.detach(|| xxhash_rust::xxh3::xxh3_64(bytes)))
}
