//! Asks the CUDA driver about the cards. It knows nothing of their use, and makes no context here.

use gpu_device::{ComputeMode, DeviceInfo};

use crate::gpu::{Condition, MigInstance};
use crate::{Error, Gpu, Result};

/// What `cuInit` returns when `CUDA_VISIBLE_DEVICES` names a device twice.
const INVALID_DEVICE: u32 = 101;

/// The devices that this process sees, in CUDA's order, or `None` if there is no driver.
pub(super) fn enumerate() -> Result<Option<Vec<Gpu>>> {
    use gpu_device::Error::{LibraryNotFound, StubDriver};
    match gpu_device::devices() {
        Ok(devices) => Ok(Some(devices.iter().map(describe).collect())),
        Err(error @ (LibraryNotFound { .. } | StubDriver { .. })) => {
            tracing::debug!("{error}");
            Ok(None)
        }
        Err(error)
            if error
                .driver_failure()
                .is_some_and(|failure| failure.code() == INVALID_DEVICE) =>
        {
            Ok(Some(Vec::new()))
        }
        Err(error) => Err(Error::driver("list CUDA's devices", error)),
    }
}

pub(super) fn lists_a_device() -> bool {
    gpu_device::devices().is_ok_and(|devices| !devices.is_empty())
}

fn describe(device: &DeviceInfo) -> Gpu {
    let mut address = device
        .pci_bus_id()
        .split([':', '.'])
        .map(|hex| u32::from_str_radix(hex, 16).ok());
    let mut next = || address.next().flatten();
    Gpu {
        index: device.index() as u32,
        mig: device.uuid().is_mig().then(MigInstance::default),
        uuid: device.uuid().to_string(),
        name: device.name().to_owned(),
        pci_address: next().and_then(|domain| Some((domain, next()?, next()?))),
        total_bytes: Some(device.total_bytes()),
        cores: device.cores(),
        clock_mhz: Some(device.clock_mhz()).filter(|&mhz| mhz > 0),
        capability: Some((device.capability().major(), device.capability().minor())),
        condition: match device.compute_mode() {
            ComputeMode::Prohibited => Condition::Prohibited,
            ComputeMode::Exclusive => Condition::Exclusive,
            _ => Condition::Shared,
        },
        ..Gpu::UNKNOWN
    }
}
