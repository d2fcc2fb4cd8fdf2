//! The ways to say which device is wanted.

use std::fmt;
use std::str::FromStr;

use gpu_select::GpuId;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{ChosenDevice, DeviceRequest, Error, Result};

/// Which device to use. It parses from our words, Kaldi's and CNTK's, in any letter case.
///
/// Serde reads the same words, and the numbers and booleans that YAML and TOML make of `0` and `yes`.
///
/// ```
/// use gradwire::DeviceChoice;
///
/// assert_eq!("Optional".parse::<DeviceChoice>()?, DeviceChoice::Auto);
/// assert_eq!(serde_json::from_str::<DeviceChoice>("1")?, DeviceChoice::Index(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// `auto` or `optional`: the best free GPU that works, or else the CPU.
    #[default]
    Auto,
    /// `cpu`, `no` or `-1`: the CPU. No library of NVIDIA's is loaded.
    Cpu,
    /// `gpu`, `cuda` or `yes`: the best free GPU that works, or else an error.
    Gpu,
    /// `wait`: like [`Gpu`](Self::Gpu), and queues while all are busy.
    Wait,
    /// `0` or `cuda:0`: the GPU that CUDA and PyTorch give this index, after `CUDA_VISIBLE_DEVICES`.
    /// `nvidia-smi` may number it differently, so it displays as `cuda:0`.
    Index(usize),
    /// `GPU-8d3c…` or `MIG-…`: the GPU with this UUID, or with a UUID that starts so.
    Uuid(String),
}

impl DeviceChoice {
    /// Selects, locks, opens and checks the device.
    ///
    /// # Errors
    ///
    /// Those of [`DeviceRequest::open`].
    pub fn open(&self) -> Result<ChosenDevice> {
        DeviceRequest::new(self.clone()).open()
    }

    /// The one GPU that it names.
    pub(crate) fn id(&self) -> Option<GpuId> {
        match self {
            Self::Index(index) => Some(GpuId::CudaIndex(*index)),
            Self::Uuid(uuid) => Some(GpuId::Uuid(uuid.clone())),
            Self::Auto | Self::Cpu | Self::Gpu | Self::Wait => None,
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.trim().to_ascii_lowercase().as_str() {
            "auto" | "optional" => Self::Auto,
            "cpu" | "no" | "-1" => Self::Cpu,
            "gpu" | "cuda" | "yes" => Self::Gpu,
            "wait" => Self::Wait,
            _ => match text.parse() {
                // gpu-select takes a bare number as `nvidia-smi`'s. Here it is CUDA's index, as in
                // PyTorch.
                Ok(GpuId::SmiIndex(index) | GpuId::CudaIndex(index)) => Self::Index(index),
                Ok(GpuId::Uuid(uuid)) => Self::Uuid(uuid),
                _ => return Err(Error::UnknownDevice { text: text.into() }),
            },
        })
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Gpu => f.pad("gpu"),
            Self::Wait => f.pad("wait"),
            Self::Index(index) => f.pad(&format!("cuda:{index}")),
            Self::Uuid(uuid) => f.pad(uuid),
        }
    }
}

impl Serialize for DeviceChoice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for DeviceChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Binary formats do not record what kind of value comes next.
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(Visitor)
        } else {
            deserializer.deserialize_str(Visitor)
        }
    }
}

struct Visitor;

impl de::Visitor<'_> for Visitor {
    type Value = DeviceChoice;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("auto, cpu, gpu, wait, or a GPU's CUDA index or UUID")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<DeviceChoice, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_bool<E: de::Error>(self, use_gpu: bool) -> Result<DeviceChoice, E> {
        self.visit_str(if use_gpu { "yes" } else { "no" })
    }

    fn visit_i64<E: de::Error>(self, index: i64) -> Result<DeviceChoice, E> {
        self.visit_str(&index.to_string())
    }

    fn visit_u64<E: de::Error>(self, index: u64) -> Result<DeviceChoice, E> {
        self.visit_str(&index.to_string())
    }
}
