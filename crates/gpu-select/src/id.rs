//! The ways to name a GPU.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Gpu};

/// A caller's name for a GPU. It parses from, and displays as, the forms given below.
///
/// ```
/// use gpu_select::GpuId;
///
/// assert_eq!("cuda:1".parse::<GpuId>()?, GpuId::Ordinal(1));
/// # Ok::<(), gpu_select::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuId {
    /// `2`: the number that `nvidia-smi` and `gpu-select list` show. It covers the card's MIG instances.
    Index(u32),
    /// `2:1`: a card's index and the slot of a MIG instance on it.
    Mig(u32, u32),
    /// `cuda:0`: the number that CUDA gives the device in this process, after `CUDA_VISIBLE_DEVICES`.
    Ordinal(usize),
    /// `GPU-8d3c…` or `MIG-…`: a UUID or a unique start of one, in either letter case.
    Uuid(String),
}

impl From<&Gpu> for GpuId {
    fn from(gpu: &Gpu) -> Self {
        Self::Uuid(gpu.uuid.clone())
    }
}

impl From<gpu_device::Uuid> for GpuId {
    fn from(uuid: gpu_device::Uuid) -> Self {
        Self::Uuid(uuid.to_string())
    }
}

impl FromStr for GpuId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let lower = text.to_ascii_lowercase();
        let id = match lower.split_once([':', '-']) {
            None => lower.parse().ok().map(Self::Index),
            Some(("cuda", ordinal)) => ordinal.parse().ok().map(Self::Ordinal),
            Some(("gpu" | "mig", rest)) if !rest.is_empty() => Some(Self::Uuid(text.to_owned())),
            Some(_) => lower
                .split_once(':')
                .and_then(|(index, slot)| Some(Self::Mig(index.parse().ok()?, slot.parse().ok()?))),
        };
        id.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} names no GPU: give an index (2), a MIG instance (2:1), \
                 a CUDA ordinal (cuda:0) or a UUID (GPU-8d3c)"
            ))
        })
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{index}"),
            Self::Mig(index, slot) => write!(f, "{index}:{slot}"),
            Self::Ordinal(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Uuid(uuid) => write!(f, "{}", uuid.escape_debug()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back() {
        for text in ["2", "2:1", "cuda:0", "GPU-8d3c", "mig-AB"] {
            assert_eq!(text.parse::<GpuId>().unwrap().to_string(), text);
        }
        assert_eq!(" CUDA:3 ".parse::<GpuId>().unwrap(), GpuId::Ordinal(3));
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "-1", "0-3", "GPU-", "cuda:", "1:2:3", "first"] {
            assert!(text.parse::<GpuId>().is_err(), "{text}");
        }
    }
}
