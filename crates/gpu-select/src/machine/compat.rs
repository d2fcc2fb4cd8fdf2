//! NVML queries that nvml-wrapper lacks, or makes only through the newest symbols.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlMemory_t, nvmlProcessInfo_v1_t, nvmlReturn_t};

use crate::gpu::Tenant;

/// How often to ask again for a process list that grew between being counted and being read.
const LIST_ATTEMPTS: usize = 4;
/// What NVML gives for the memory of a process where it cannot tell, as under WSL.
const NOT_AVAILABLE: u64 = u64::MAX;

fn is_missing<T>(result: &Result<T, NvmlError>) -> bool {
    matches!(
        result,
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
    )
}

pub(super) fn memory(device: &Device<'_>) -> Result<nvmlMemory_t, NvmlError> {
    let newest = device.memory_info();
    if !is_missing(&newest) {
        return newest.map(|m| nvmlMemory_t {
            total: m.total,
            free: m.free,
            used: m.used,
        });
    }
    let query = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut memory = nvmlMemory_t {
        total: 0,
        free: 0,
        used: 0,
    };
    // SAFETY: the handle is valid while `device` borrows NVML, and the call fills one `nvmlMemory_t`.
    nvml_try(unsafe { query(device.handle(), &mut memory) })?;
    Ok(memory)
}

pub(super) fn tenants(device: &Device<'_>) -> Result<Vec<Tenant>, NvmlError> {
    for _ in 0..LIST_ATTEMPTS {
        match list_processes(device) {
            Err(NvmlError::InsufficientSize(_)) => {}
            result => return result,
        }
    }
    // A list that keeps outgrowing its buffer is not empty, so a made-up process stands for it.
    Ok(vec![Tenant {
        pid: 0,
        bytes: None,
    }])
}

fn list_processes(device: &Device<'_>) -> Result<Vec<Tenant>, NvmlError> {
    let mut listed = device.running_compute_processes();
    if is_missing(&listed) {
        listed = device.running_compute_processes_v2();
    }
    if !is_missing(&listed) {
        let tenants = listed?.into_iter().map(|process| Tenant {
            pid: process.pid,
            bytes: match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            },
        });
        return Ok(tenants.collect());
    }
    let query = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceGetComputeRunningProcesses
            .as_ref(),
    )?;
    let mut processes = vec![
        nvmlProcessInfo_v1_t {
            pid: 0,
            usedGpuMemory: 0
        };
        1024
    ];
    let mut count = processes.len() as u32;
    // SAFETY: the handle is valid while `device` borrows NVML, and the call writes at most `count` entries.
    nvml_try(unsafe { query(device.handle(), &mut count, processes.as_mut_ptr()) })?;
    Ok(processes
        .iter()
        .take(count as usize)
        .map(|process| Tenant {
            pid: process.pid,
            bytes: Some(process.usedGpuMemory).filter(|&bytes| bytes != NOT_AVAILABLE),
        })
        .collect())
}

/// Only such a card has a node's number. Where NVML is too old for that query, the name tells.
pub(super) fn is_numa_node(device: &Device<'_>, name: &str) -> bool {
    let node = device.numa_node_id();
    node.is_ok()
        || (is_missing(&node) && ["GH200", "GB200"].iter().any(|model| name.contains(model)))
}

/// `GPU-INSTANCE/COMPUTE-INSTANCE` of a MIG device.
pub(super) fn mig_path(device: &Device<'_>) -> Option<String> {
    let id = |query: &unsafe extern "C" fn(nvmlDevice_t, *mut u32) -> nvmlReturn_t| {
        let mut id = 0;
        // SAFETY: the handle is valid while `device` borrows NVML, and both queries write one integer.
        nvml_try(unsafe { query(device.handle(), &mut id) })
            .ok()
            .map(|()| id)
    };
    let library = device.nvml().lib();
    let gpu_instance = id(library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?)?;
    let compute_instance = id(library.nvmlDeviceGetComputeInstanceId.as_ref().ok()?)?;
    Some(format!("{gpu_instance}/{compute_instance}"))
}
