//! Asks NVML about the cards, which makes no CUDA context.

use gpu_device::{Capability, Library};
use nvml_wrapper::enum_wrappers::device::{Clock, ComputeMode, P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::compat;
use crate::gpu::{Condition, Load, MemorySource, MigInstance, Tenant};
use crate::{Error, Gpu, Result};

/// Starts NVML, or gives `None` where the driver should be asked instead.
pub(super) fn open() -> Result<Option<Nvml>> {
    use NvmlError::{
        DriverNotLoaded, FailedToLoadSymbol, LibRmVersionMismatch, LibloadingError,
        LibraryNotFound, NotSupported,
    };
    let library = match Library::Nvml.load() {
        Ok(library) => library,
        Err(error) => {
            tracing::debug!("{error}");
            return Ok(None);
        }
    };
    match Nvml::builder().lib_path(library.path().as_os_str()).init() {
        Ok(nvml) => Ok(Some(nvml)),
        Err(
            error @ (LibloadingError(_)
            | FailedToLoadSymbol(_)
            | LibraryNotFound
            | DriverNotLoaded
            | NotSupported),
        ) => {
            tracing::debug!("no NVML: {error}");
            Ok(None)
        }
        Err(LibRmVersionMismatch) => Err(Error::driver(
            "start NVML",
            "driver/library version mismatch: NVIDIA's kernel module and libraries are of different \
             versions, as after an upgrade; reboot, or reload the module",
        )),
        // Some containers and virtual machines let CUDA through and not NVML.
        Err(error) if super::driver::lists_a_device() => {
            tracing::warn!("NVML does not start, so load and processes are unknown: {error}");
            Ok(None)
        }
        Err(error) => Err(Error::driver("start NVML", error)),
    }
}

/// Every card, with its instances in the place of a card in MIG mode.
pub(super) fn enumerate(nvml: &Nvml) -> Result<Vec<Gpu>> {
    let count = nvml
        .device_count()
        .map_err(|error| Error::driver("count the GPUs", error))?;
    let mut gpus = Vec::new();
    for index in 0..count {
        let mut card = Gpu {
            index,
            ..Gpu::UNKNOWN
        };
        match describe(nvml, &mut card) {
            Ok(instances) if !instances.is_empty() => gpus.extend(instances),
            Ok(_) => gpus.push(card),
            Err(error) => gpus.push(Gpu {
                condition: failure(&error),
                ..card
            }),
        }
    }
    Ok(gpus)
}

/// Fills in `card` as far as it answers, and returns its MIG instances.
fn describe(nvml: &Nvml, card: &mut Gpu) -> Result<Vec<Gpu>, NvmlError> {
    let device = nvml.device_by_index(card.index)?;
    card.uuid = device.uuid()?;
    card.name = known(device.name())?.unwrap_or_default();
    card.pci_address = known(device.pci_info())?.map(|pci| (pci.domain, pci.bus, pci.device));
    card.capability = known(device.cuda_compute_capability())?.and_then(|version| {
        Some((
            version.major.try_into().ok()?,
            version.minor.try_into().ok()?,
        ))
    });
    card.clock_mhz = known(device.max_clock_info(Clock::SM))?.filter(|&mhz| mhz > 0);
    card.condition = match known(device.compute_mode())? {
        None | Some(ComputeMode::Default) => Condition::Shared,
        Some(ComputeMode::Prohibited) => Condition::Prohibited,
        Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread) => Condition::Exclusive,
    };
    card.is_numa_node = compat::is_numa_node(&device, &card.name);
    if known(device.mig_mode())?.is_some_and(|mode| mode.current == 1) {
        // NVML counts the slots for MIG instances, and any of those may be empty.
        let slots = 0..known(device.mig_device_count())?.unwrap_or(0);
        let instances = slots
            .filter_map(|slot| instance(&device, card, slot).ok())
            .collect();
        card.condition = Condition::Unpartitioned;
        return Ok(instances);
    }
    card.cores = known(device.num_cores())?.filter(|&cores| cores > 0);
    read_use(&device, card)?;
    Ok(Vec::new())
}

fn instance(parent: &Device<'_>, card: &Gpu, slot: u32) -> Result<Gpu, NvmlError> {
    let device = parent.mig_device_by_index(slot)?;
    let cores_each = (card.capability)
        .and_then(|(major, minor)| Capability::new(major, minor).cores_per_multiprocessor());
    let mut gpu = Gpu {
        uuid: device.uuid()?,
        name: known(device.name())?.unwrap_or_else(|| card.name.clone()),
        cores: known(device.attributes())?
            .and_then(|a| a.multiprocessor_count.checked_mul(cores_each?)),
        mig: Some(MigInstance {
            slot,
            parent_uuid: card.uuid.clone(),
            path: compat::mig_path(&device),
        }),
        ..card.clone()
    };
    read_use(&device, &mut gpu)?;
    Ok(gpu)
}

/// Updates the figures that change.
pub(super) fn requery(nvml: &Nvml, gpu: &mut Gpu) {
    if !gpu.answers() || gpu.condition == Condition::Unpartitioned {
        return;
    }
    let result = nvml.device_by_index(gpu.index).and_then(|card| {
        let Some(mig) = &gpu.mig else {
            return read_use(&card, gpu);
        };
        let device = card.mig_device_by_index(mig.slot)?;
        // If the card has been partitioned anew, this slot holds another instance with another
        // UUID.
        if device.uuid()? == gpu.uuid {
            read_use(&device, gpu)
        } else {
            Err(NvmlError::NotFound)
        }
    });
    if let Err(error) = result {
        gpu.condition = failure(&error);
    }
}

/// Reads the card's current use. A figure whose query fails keeps its last value, so that one
/// failed query neither ends a long wait nor makes a full card look free.
fn read_use(device: &Device<'_>, gpu: &mut Gpu) -> Result<(), NvmlError> {
    read_memory(device, gpu)?;
    if let Some(now) = known(device.utilization_rates())? {
        gpu.load = Some(Load::averaged(gpu.load, now.gpu, now.memory));
    }
    let Some(tenants) = known(compat::tenants(device))? else {
        return Ok(());
    };
    let others = tenants
        .iter()
        .filter(|tenant| tenant.pid != std::process::id());
    gpu.processes = Some(others.count() as u32);
    gpu.tenants = tenants;
    // A sharer may allocate or free between the query of free memory and that of the processes. The
    // same bytes could then count as the sharer's and as free, and be given to another job. So free
    // memory is read again, and the lower figure is kept.
    if !gpu.tenants.is_empty() {
        let before = (gpu.free_bytes, gpu.used_bytes);
        read_memory(device, gpu)?;
        if before.0.is_some() && before.0 < gpu.free_bytes {
            (gpu.free_bytes, gpu.used_bytes) = before;
        }
    }
    gpu.free_leftover_pages();
    // A card in exclusive mode admits one process. If that is an MPS server, other jobs can still
    // use the card through it.
    let is_mps_server = |tenant: &Tenant| {
        let name = device.nvml().sys_process_name(tenant.pid, 256);
        name.is_ok_and(|name| name.ends_with("nvidia-cuda-mps-server"))
    };
    if gpu.condition == Condition::Exclusive && gpu.tenants.iter().any(is_mps_server) {
        gpu.condition = Condition::Shared;
    }
    Ok(())
}

fn read_memory(device: &Device<'_>, gpu: &mut Gpu) -> Result<(), NvmlError> {
    match compat::memory(device) {
        Ok(memory) if memory.total > 0 => {
            gpu.memory_source = MemorySource::Nvml;
            gpu.total_bytes = Some(memory.total);
            gpu.free_bytes = Some(memory.free);
            gpu.used_bytes = Some(memory.used);
        }
        // These are NVML's answers for a card that has no memory of its own, such as the GB10.
        Ok(_) | Err(NvmlError::NotSupported) if gpu.memory_source != MemorySource::Nvml => {
            gpu.memory_source = MemorySource::System;
        }
        failed => _ = known(failed)?,
    }
    Ok(())
}

/// How well two cards are joined, from 1 for NVLink to 0 for different CPU sockets or unknown.
pub(super) fn closeness(nvml: &Nvml, a: &Gpu, b: &Gpu) -> f64 {
    let (Ok(a), Ok(b)) = (nvml.device_by_index(a.index), nvml.device_by_index(b.index)) else {
        return 0.0;
    };
    if matches!(
        a.p2p_status(&b, P2pCapabilitiesIndex::NvLink),
        Ok(P2pStatus::Ok)
    ) {
        return 1.0;
    }
    closeness_over_pci(&a, b)
}

/// NVML knows the PCI tree only on Linux.
#[cfg(not(target_os = "linux"))]
fn closeness_over_pci(_: &Device<'_>, _: Device<'_>) -> f64 {
    0.0
}

#[cfg(target_os = "linux")]
fn closeness_over_pci(a: &Device<'_>, b: Device<'_>) -> f64 {
    use nvml_wrapper::enum_wrappers::device::TopologyLevel;
    match a.topology_common_ancestor(b) {
        Ok(TopologyLevel::Internal) => 0.5,
        Ok(TopologyLevel::Single) => 0.4,
        Ok(TopologyLevel::Multiple) => 0.3,
        Ok(TopologyLevel::HostBridge) => 0.2,
        Ok(TopologyLevel::Node) => 0.1,
        Ok(TopologyLevel::System) | Err(_) => 0.0,
    }
}

/// A query that fails leaves its figure unknown, unless it says that the card itself has failed.
fn known<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        result => Ok(result.ok()),
    }
}

fn failure(error: &NvmlError) -> Condition {
    match error {
        NvmlError::NoPermission => Condition::Forbidden,
        NvmlError::GpuLost => Condition::Faulty("it has fallen off the bus".into()),
        _ => Condition::Faulty(error.to_string()),
    }
}
