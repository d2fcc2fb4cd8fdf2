//! Reading a GPU's index or UUID from text.

use std::str::FromStr;

use crate::{DeviceId, Error, Result, Uuid};

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::InvalidId {
            text: text.into(),
            expected: "a GPU's UUID, as `nvidia-smi -L` shows it",
        };
        let lower = text.trim().to_ascii_lowercase();
        let instance = lower.strip_prefix("mig-");
        let digits = instance.or(lower.strip_prefix("gpu-")).unwrap_or(&lower);
        let grouped = digits.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        if !grouped || digits.contains('+') {
            return Err(invalid());
        }
        let value = u128::from_str_radix(&digits.replace('-', ""), 16).map_err(|_| invalid())?;
        let mut uuid = Self::from_bytes(value.to_be_bytes());
        uuid.mig = instance.is_some();
        Ok(uuid)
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
