//! Asks the CUDA driver about the cards, where NVML cannot answer.

use std::ffi::{c_int, c_void};

use gpu_device::{ComputeMode, DeviceInfo, Library};

use super::system;
use crate::gpu::{Condition, MigInstance};
use crate::{Error, Gpu, Result};

/// What `cuInit` returns when `CUDA_VISIBLE_DEVICES` names a device twice.
const INVALID_DEVICE: u32 = 101;
const OUT_OF_MEMORY: c_int = 2;
/// The card is in exclusive mode, and another process has it open.
const DEVICE_UNAVAILABLE: c_int = 46;
/// The attribute that says whether a card uses the system's memory.
const INTEGRATED: c_int = 18;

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

/// The free memory of a card. The driver tells it only to a context, which is made for the moment.
pub(super) fn free_bytes(uuid: &str) -> Option<u64> {
    type Context = *mut c_void;
    let devices = gpu_device::devices().ok()?;
    let info = devices
        .iter()
        .find(|info| info.uuid().to_string() == uuid)?;
    let driver = Library::Driver.load().ok()?;
    macro_rules! function {
        ($name:literal, $($parameter:ty),*) => {
            driver.symbol::<unsafe extern "C" fn($($parameter),*) -> c_int>($name).ok()?
        };
    }
    // SAFETY: the signatures are those of `cuda.h`, and each pointer is to a local of that type.
    // The context is popped and released again, so this thread's own context stays current.
    unsafe {
        let get = function!("cuDeviceGet", *mut c_int, c_int);
        let attribute = function!("cuDeviceGetAttribute", *mut c_int, c_int, c_int);
        let (mut device, mut is_integrated) = (0, 0);
        if get(&mut device, info.index() as c_int) != 0 {
            return None;
        }
        // An integrated card shares the system's memory, and the driver counts the file cache as
        // used. The system's own figure of available memory is the right one.
        if attribute(&mut is_integrated, INTEGRATED, device) == 0 && is_integrated != 0 {
            return system::total_and_available().map(|(_, available)| available);
        }

        let retain = function!("cuDevicePrimaryCtxRetain", *mut Context, c_int);
        let release = function!("cuDevicePrimaryCtxRelease_v2", c_int);
        let push = function!("cuCtxPushCurrent_v2", Context);
        let pop = function!("cuCtxPopCurrent_v2", *mut Context);
        let memory = function!("cuMemGetInfo_v2", *mut usize, *mut usize);
        let (mut context, mut free, mut total) = (std::ptr::null_mut(), 0, 0);
        match retain(&mut context, device) {
            0 => {}
            OUT_OF_MEMORY | DEVICE_UNAVAILABLE => return Some(0),
            _ => return None,
        }
        let mut status = push(context);
        if status == 0 {
            status = memory(&mut free, &mut total);
            pop(&mut context);
        }
        release(device);
        (status == 0).then_some(free as u64)
    }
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
