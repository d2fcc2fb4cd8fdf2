//! The ways to name a GPU.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Gpu, Result};

/// A caller's name for a GPU. It parses from, and displays as, the forms given below.
///
/// `nvidia-smi` and CUDA can number the same cards differently, so no integer converts to it.
///
/// ```
/// use gpu_select::GpuId;
///
/// assert_eq!("1".parse::<GpuId>()?, GpuId::SmiIndex(1));
/// assert_eq!("cuda:1".parse::<GpuId>()?, GpuId::CudaIndex(1));
/// # Ok::<(), gpu_select::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GpuId {
    /// `2`: the number that `nvidia-smi` and `gpu-select list` show. It covers the card's MIG instances.
    SmiIndex(usize),
    /// `2:1`: that number, and the slot of a MIG instance on the card.
    Mig(usize, usize),
    /// `cuda:0`: CUDA's index in this process, after `CUDA_VISIBLE_DEVICES`.
    CudaIndex(usize),
    /// `GPU-8d3c…` or `MIG-…`: a UUID or a unique start of one, in either letter case.
    Uuid(String),
}

impl From<&Gpu> for GpuId {
    fn from(gpu: &Gpu) -> Self {
        // A card that does not answer has no UUID.
        match gpu.uuid() {
            "" => gpu.id(),
            uuid => Self::Uuid(uuid.to_owned()),
        }
    }
}

impl From<&GpuId> for GpuId {
    fn from(id: &GpuId) -> Self {
        id.clone()
    }
}

/// Whether `text` starts as a UUID does.
pub(crate) fn is_uuid(text: &str) -> bool {
    text.split_once('-').is_some_and(|(kind, rest)| {
        ["GPU", "MIG"]
            .iter()
            .any(|known| kind.eq_ignore_ascii_case(known))
            && !rest.is_empty()
    })
}

impl FromStr for GpuId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let id = match text.to_ascii_lowercase().split_once(':') {
            _ if is_uuid(text) => Some(Self::Uuid(text.to_owned())),
            None => text.parse().ok().map(Self::SmiIndex),
            Some(("cuda", index)) => index.parse().ok().map(Self::CudaIndex),
            Some((card, slot)) => {
                (card.parse().ok().zip(slot.parse().ok())).map(|(card, slot)| Self::Mig(card, slot))
            }
        };
        id.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} names no GPU: give its number in nvidia-smi (2), a MIG instance (2:1), \
                 CUDA's index (cuda:0) or a UUID (GPU-8d3c)"
            ))
        })
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::SmiIndex(card) => card.to_string(),
            Self::Mig(card, slot) => format!("{card}:{slot}"),
            Self::CudaIndex(index) => format!("cuda:{index}"),
            Self::Uuid(uuid) => uuid.escape_debug().to_string(),
        })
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
        assert_eq!(" CUDA:3 ".parse::<GpuId>().unwrap(), GpuId::CudaIndex(3));
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "", "-1", "0-3", "GPU-", "cuda:", "1:2:3", "first", "gpu:0", "cuda-0",
        ] {
            assert!(text.parse::<GpuId>().is_err(), "{text}");
        }
    }
}
