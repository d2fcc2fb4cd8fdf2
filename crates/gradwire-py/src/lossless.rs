//! The lossless codec, and the checksum that goes with it.

use std::sync::Arc;

use gradwire::gpu_device::CudaStream;
use gradwire::quantize::{self, Gpu, Lossless, ValueType};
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

fn wrong_device() -> Error {
    Error::Refused("this call of the lossless codec is for another kind of device".into())
}

/// See [`quantize::Cpu::encode_lossless`].
#[pyfunction]
pub(crate) fn encode_lossless<'py>(
    py: Python<'py>,
    place: Place,
    dtype: &str,
    values: Extent,
    base: Option<Extent>,
) -> Result<Bound<'py, PyBytes>> {
    let On::Cpu(cpu) = place.on() else {
        return Err(wrong_device());
    };
    // SAFETY: Python vouches for the extents, which are only read.
    let (values, base) = unsafe { (values.read()?, base.map(|base| base.read()).transpose()?) };
    let packed = py.detach(|| cpu.encode_lossless(value_type(dtype), values, base))?;
    Ok(PyBytes::new(py, &packed))
}

/// For a tensor of so many bytes, [`Gpu::lossless_plan_len`], and its packed size if it equals its base.
#[pyfunction]
pub(crate) fn lossless_sizes(dtype: &str, bytes: usize) -> (usize, usize) {
    let kind = value_type(dtype);
    (
        Gpu::lossless_plan_len(kind, bytes),
        4 * bytes.div_ceil(kind.block_bytes()),
    )
}

/// See [`Gpu::plan_lossless`].
#[pyfunction]
pub(crate) fn plan_lossless(
    place: Place,
    dtype: &str,
    values: Extent,
    base: Option<Extent>,
    plan: Extent,
) -> Result<()> {
    on_gpu(&place, dtype, values, base, |gpu, stream, tensor| {
        // SAFETY: Python vouches for the plan, which it has made for this call.
        Ok(gpu.plan_lossless(stream, tensor, &mut unsafe { plan.on(stream) }?)?)
    })
}

/// See [`Gpu::encode_lossless`].
#[pyfunction]
pub(crate) fn write_lossless(
    place: Place,
    dtype: &str,
    values: Extent,
    base: Option<Extent>,
    plan: Extent,
    packed: Extent,
) -> Result<()> {
    on_gpu(&place, dtype, values, base, |gpu, stream, tensor| {
        // SAFETY: Python vouches for both, and has made `packed` for this call.
        let (plan, mut packed) = unsafe { (plan.on(stream)?, packed.on(stream)?) };
        Ok(gpu.encode_lossless(stream, tensor, &plan, &mut packed)?)
    })
}

fn on_gpu(
    place: &Place,
    dtype: &str,
    values: Extent,
    base: Option<Extent>,
    work: impl FnOnce(&Gpu, &Arc<CudaStream>, Lossless<'_>) -> Result<()>,
) -> Result<()> {
    let On::Gpu(gpu, stream) = place.on() else {
        return Err(wrong_device());
    };
    // SAFETY: Python vouches for the extents, which are only read.
    let (values, base) = unsafe { (values.on(&stream)?, base.map(|base| base.on(&stream))) };
    let (tensor, base) = (Lossless::new(value_type(dtype), &values), base.transpose()?);
    work(
        gpu,
        &stream,
        base.as_ref().map_or(tensor, |base| tensor.base(base)),
    )
}

/// Decodes, or applies changes if `values` hold a base. A GPU needs `refused`; see
/// [`Gpu::decode_lossless`].
#[pyfunction]
pub(crate) fn decode_lossless(
    py: Python<'_>,
    place: Place,
    dtype: &str,
    packed: Extent,
    values: Extent,
    has_base: bool,
    refused: Option<Extent>,
) -> Result<()> {
    check_apart(packed, values, refused)?;
    let kind = value_type(dtype);
    let outcome: quantize::Result<()> = match (place.on(), refused) {
        (On::Cpu(cpu), None) => {
            // SAFETY: Python vouches for the extents, which are apart.
            let (packed, values) = unsafe { (packed.read()?, values.write()?) };
            py.detach(|| match has_base {
                true => cpu.apply_lossless(kind, packed, values),
                false => cpu.decode_lossless(kind, packed, values),
            })
        }
        (On::Gpu(gpu, on), Some(refused)) => {
            // SAFETY: as above.
            let (packed, mut values, mut refused) =
                unsafe { (packed.on(&on)?, values.on(&on)?, refused.on(&on)?) };
            match has_base {
                true => gpu.apply_lossless(&on, kind, &packed, &mut values, &mut refused),
                false => gpu.decode_lossless(&on, kind, &packed, &mut values, &mut refused),
            }
        }
        _ => return Err(wrong_device()),
    };
    Ok(outcome?)
}

/// The 64-bit XXH3 hash of host memory, as packed files have it.
#[pyfunction]
pub(crate) fn checksum(py: Python<'_>, bytes: Extent) -> Result<u64> {
    // SAFETY: Python vouches for the extent, which is only read.
    let bytes = unsafe { bytes.read() }?;
    Ok(py.detach(|| xxhash_rust::xxh3::xxh3_64(bytes)))
}
