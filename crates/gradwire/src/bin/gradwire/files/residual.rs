//! Residual files, which `docs/file-formats.md` defines.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;

use super::{Checksum, Format, Metadata, Tensor, TensorFile, Tensors};

const VERSION: &str = "1";
const VERSION_KEY: &str = "gradwire.residual.version";
const CHECKSUMS_KEY: &str = "gradwire.residual.checksums";

pub(crate) type Checksums = BTreeMap<String, Checksum>;

/// The tensors of the residual for this input.
pub(crate) fn tensors_for(input: &Tensors) -> Result<Tensors> {
    let wide = |(name, tensor): (&String, &Tensor)| {
        let dtype = match tensor.dtype() {
            Dtype::F16 | Dtype::BF16 => Dtype::F32,
            other => other,
        };
        Ok((name.clone(), Tensor::new(dtype, tensor.shape())?))
    };
    input.iter().map(wide).collect()
}

/// Checks that `file` is a residual of the `expected` tensors, and returns the checksums that it
/// has. A file that a user made has none, and may leave out the tensors that pass through.
pub(crate) fn check(file: &TensorFile, expected: &Tensors) -> Result<Checksums> {
    ensure!(
        file.format == Format::Safetensors,
        "it is not a safetensors file"
    );
    let version = file.value(VERSION_KEY).unwrap_or(VERSION);
    ensure!(
        version == VERSION,
        "it has version {version:?} of the residual format, and this gradwire reads version {VERSION}"
    );
    for (name, expected) in expected
        .iter()
        .filter(|(_, tensor)| tensor.element().is_some())
    {
        let found = file
            .tensors
            .get(name)
            .with_context(|| format!("it lacks the input's tensor {name:?}"))?;
        let (shape, needed) = (found.shape(), expected.shape());
        ensure!(
            shape == needed,
            "tensor {name:?} has shape {shape:?}, and the input's has {needed:?}"
        );
        let (dtype, needed) = (found.dtype(), expected.dtype());
        ensure!(
            dtype == needed,
            "tensor {name:?} has type {dtype}, and the input needs {needed}"
        );
    }
    for name in file.tensors.keys() {
        ensure!(
            expected.contains_key(name),
            "its tensor {name:?} is not in the input"
        );
    }
    serde_json::from_str(file.value(CHECKSUMS_KEY).unwrap_or("{}"))
        .context("it is corrupt: its list of checksums is invalid")
}

/// Whether `pack` wrote this file as a residual.
pub(crate) fn is_ours(file: &TensorFile) -> bool {
    file.value(VERSION_KEY).is_some()
}

/// The metadata of a residual. Its length does not depend on how many `checksums` are known yet.
pub(crate) fn metadata(tensors: &Tensors, checksums: &Checksums) -> Result<Metadata> {
    let encoded = tensors
        .iter()
        .filter(|(_, tensor)| tensor.element().is_some());
    let checksums: BTreeMap<_, _> = encoded
        .map(|(name, _)| (name, checksums.get(name).copied().unwrap_or_default()))
        .collect();
    Ok(Metadata::from([
        (VERSION_KEY.into(), VERSION.into()),
        (CHECKSUMS_KEY.into(), serde_json::to_string(&checksums)?),
    ]))
}
