//! Naming a GPU.

use std::fmt;
use std::str::FromStr;

use crate::{DeviceInfo, Error, Result, Uuid, driver};

/// Which GPU to open. It converts from an index or a [`Uuid`], and parses from either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// CUDA's index in this process.
    Index(usize),
    /// The GPU's own identity.
    Uuid(Uuid),
}

impl From<usize> for DeviceId {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl From<Uuid> for DeviceId {
    fn from(uuid: Uuid) -> Self {
        Self::Uuid(uuid)
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let index = text.trim().parse().map(Self::Index);
        index
            .or_else(|_| text.parse().map(Self::Uuid))
            .map_err(|_| Error::InvalidId {
                text: text.into(),
                expected: "a GPU's index or UUID, as `nvidia-smi -L` shows it",
            })
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

impl DeviceId {
    pub(crate) fn find(self) -> Result<DeviceInfo> {
        let visible = driver::device_count()?;
        let missing = Error::NoSuchDevice {
            wanted: self,
            visible,
        };
        match self {
            Self::Index(index) if index < visible => DeviceInfo::query(index),
            Self::Index(_) => Err(missing),
            // A broken GPU must not hide a sound one.
            Self::Uuid(uuid) => (0..visible)
                .filter_map(|index| DeviceInfo::query(index).ok())
                .find(|info| info.uuid() == uuid)
                .ok_or(missing),
        }
    }
}
