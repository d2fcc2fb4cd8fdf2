//! What can be known about a GPU without a context.

use std::fmt;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use crate::failure::without_context;
use crate::{Capability, ComputeMode, DeviceId, Error, Library, Result, Uuid, driver};

/// Lists the GPUs that CUDA shows to this process, in CUDA's order, without making a context.
///
/// The list is empty if there is a driver but no visible GPU. This starts the driver, after which
/// `CUDA_VISIBLE_DEVICES` is fixed and a forked child cannot use CUDA.
///
/// # Errors
///
/// Those of [`Library::load`] if there is no driver, or the driver's own.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    (0..driver::device_count()?)
        .map(DeviceInfo::query)
        .collect()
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

/// The fixed facts about one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    index: usize,
    name: String,
    uuid: Uuid,
    pci_bus_id: String,
    capability: Capability,
    multiprocessors: u32,
    clock_mhz: u32,
    total_bytes: u64,
    compute_mode: ComputeMode,
    f64_slowdown: u32,
}

impl DeviceInfo {
    /// The driver must have been started.
    pub(crate) fn query(index: usize) -> Result<Self> {
        let failed = |error: DriverError| without_context(error, &format!("query GPU {index}"));
        let device = result::device::get(index as i32).map_err(failed)?;
        let attribute = |attribute| {
            // SAFETY: `device` came from `cuDeviceGet`.
            let value = unsafe { result::device::get_attribute(device, attribute) };
            value.map(i32::unsigned_abs).map_err(failed)
        };
        let read_uuid = |symbol| -> Result<Uuid> {
            type GetUuid = unsafe extern "C" fn(*mut [u8; 16], CUdevice) -> CUresult;
            let mut bytes = [0; 16];
            // SAFETY: both versions of the call have this signature, and write 16 bytes.
            let status =
                unsafe { Library::Driver.load()?.symbol::<GetUuid>(symbol)?(&mut bytes, device) };
            status.result().map_err(failed)?;
            Ok(Uuid::from_bytes(bytes))
        };
        // Under MIG the newer call names the instance, and the older one its card.
        let mut uuid = read_uuid("cuDeviceGetUuid_v2")?;
        uuid.mig = read_uuid("cuDeviceGetUuid").is_ok_and(|card| card != uuid);

        Ok(Self {
            index,
            name: result::device::get_name(device).map_err(failed)?,
            uuid,
            pci_bus_id: format!(
                "{:08X}:{:02X}:{:02X}.0",
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ),
            capability: Capability::new(
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clock_mhz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000,
            // SAFETY: `device` came from `cuDeviceGet`.
            total_bytes: unsafe { result::device::total_mem(device) }.map_err(failed)? as u64,
            compute_mode: match attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? {
                0 => ComputeMode::Shared,
                2 => ComputeMode::Prohibited,
                _ => ComputeMode::Exclusive,
            },
            f64_slowdown: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO,
            )?,
        })
    }

    /// CUDA's index for it in this process, which need not be `nvidia-smi`'s.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its identity across processes.
    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    /// Its PCI address as `nvidia-smi` and NVML write it, such as `00000000:3B:00.0`.
    pub fn pci_bus_id(&self) -> &str {
        &self.pci_bus_id
    }

    /// Its compute capability.
    pub fn capability(&self) -> Capability {
        self.capability
    }

    /// The number of streaming multiprocessors.
    pub fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    /// The number of CUDA cores, or `None` for an architecture that is not known here.
    pub fn cores(&self) -> Option<u32> {
        self.capability
            .cores_per_multiprocessor()?
            .checked_mul(self.multiprocessors)
    }

    /// The peak clock of the cores, in MHz.
    pub fn clock_mhz(&self) -> u32 {
        self.clock_mhz
    }

    /// Its memory, in bytes.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Who may make a context on it.
    pub fn compute_mode(&self) -> ComputeMode {
        self.compute_mode
    }

    /// Whether it computes in f64. See [`f64_slowdown`](Self::f64_slowdown) for how well.
    pub fn supports_f64(&self) -> bool {
        self.capability >= Capability::new(1, 3)
    }

    /// How many times slower f64 is than f32: 2 on most data-centre cards, 32 or 64 on others.
    pub fn f64_slowdown(&self) -> u32 {
        self.f64_slowdown
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            index,
            name,
            capability,
            total_bytes,
            ..
        } = self;
        write!(
            f,
            "GPU {index}: {name}, capability {capability}, {} MiB",
            total_bytes >> 20
        )
    }
}
