//! Naming a GPU.

use std::fmt;

use crate::Uuid;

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

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}
