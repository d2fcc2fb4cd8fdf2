//! What is known about one GPU.

use crate::GpuId;

/// A display server alone stays under this load, in percent, and under this much memory.
const IDLE_LOAD: f64 = 10.0;
const IDLE_MEMORY: u64 = 1 << 30;

/// One GPU or MIG instance. A figure that the card does not report is `None`, never zero.
#[derive(Debug, Clone, PartialEq)]
pub struct Gpu {
    pub(crate) index: u32,
    pub(crate) mig: Option<MigInstance>,
    pub(crate) uuid: String,
    pub(crate) name: String,
    pub(crate) pci_address: Option<(u32, u32, u32)>,
    /// CUDA's index for it under `CUDA_DEVICE_ORDER=PCI_BUS_ID`, where that is certain.
    pub(crate) pci_index: Option<usize>,
    pub(crate) total_bytes: Option<u64>,
    pub(crate) free_bytes: Option<u64>,
    pub(crate) used_bytes: Option<u64>,
    pub(crate) load: Option<Load>,
    pub(crate) cores: Option<u32>,
    pub(crate) clock_mhz: Option<u32>,
    pub(crate) capability: Option<(u32, u32)>,
    pub(crate) processes: Option<u32>,
    pub(crate) tenants: Vec<Tenant>,
    pub(crate) memory_source: MemorySource,
    /// Whether Linux manages its memory, as on a GH200. Pages then stay allocated after their
    /// process has ended, or hold the file cache, until somebody needs them.
    pub(crate) is_numa_node: bool,
    pub(crate) condition: Condition,
}

/// A compute process on a card, as NVML lists it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Tenant {
    pub(crate) pid: u32,
    pub(crate) bytes: Option<u64>,
}

/// Who can tell how much of a card's memory is free.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum MemorySource {
    Nvml,
    /// The card has unified memory.
    System,
    Driver,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct MigInstance {
    pub(crate) slot: u32,
    pub(crate) parent_uuid: String,
    /// `GPU-INSTANCE/COMPUTE-INSTANCE`, the end of the older form of its name.
    pub(crate) path: Option<String>,
}

/// Whether a process can open the card.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Condition {
    Shared,
    Exclusive,
    Prohibited,
    /// MIG is on and the card has no instance.
    Unpartitioned,
    /// Kept from this process, as by a device cgroup. CUDA does not number such a card.
    Forbidden,
    Faulty(String),
}

/// Percentages of time in which the cores and the memory were at work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Load {
    mean_gpu: f64,
    mean_memory: f64,
    latest_gpu: f64,
    samples: u32,
}

impl Load {
    /// The most samples that the past may count for, so that a long average still follows a change.
    const LONGEST_PAST: u32 = 16;

    /// `earlier` with one more sample, which counts double, as in CNTK.
    pub(crate) fn averaged(earlier: Option<Self>, gpu: u32, memory: u32) -> Self {
        let (gpu, memory) = (f64::from(gpu.min(100)), f64::from(memory.min(100)));
        let Some(past) = earlier else {
            return Self {
                mean_gpu: gpu,
                mean_memory: memory,
                latest_gpu: gpu,
                samples: 1,
            };
        };
        let share = 2.0 / f64::from(past.samples + 2);
        Self {
            mean_gpu: past.mean_gpu + share * (gpu - past.mean_gpu),
            mean_memory: past.mean_memory + share * (memory - past.mean_memory),
            latest_gpu: gpu,
            samples: Self::LONGEST_PAST.min(past.samples + 1),
        }
    }
}

impl Gpu {
    pub(crate) const UNKNOWN: Self = Self {
        index: 0,
        mig: None,
        uuid: String::new(),
        name: String::new(),
        pci_address: None,
        pci_index: None,
        total_bytes: None,
        free_bytes: None,
        used_bytes: None,
        load: None,
        cores: None,
        clock_mhz: None,
        capability: None,
        processes: None,
        tenants: Vec::new(),
        memory_source: MemorySource::Driver,
        is_numa_node: false,
        condition: Condition::Shared,
    };

    /// Its number as `nvidia-smi` shows it: `2`, or `2:1` for a MIG instance. CUDA's index for it
    /// can differ, so open it by its [UUID](Self::uuid).
    pub fn id(&self) -> GpuId {
        match &self.mig {
            Some(mig) => GpuId::Mig(self.index as usize, mig.slot as usize),
            None => GpuId::SmiIndex(self.index as usize),
        }
    }

    /// `GPU-…` or `MIG-…`, by which to open it. Empty only for a rejected card that does not answer.
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// All its memory.
    pub fn total_bytes(&self) -> Option<u64> {
        self.total_bytes
    }

    /// The memory that nobody has allocated. Where NVML does not report it, it is known only
    /// to a request that asks for memory.
    pub fn free_bytes(&self) -> Option<u64> {
        self.free_bytes
    }

    /// The percentage of time in which a kernel ran, averaged over the queries so far.
    pub fn load(&self) -> Option<f64> {
        self.load.map(|load| load.mean_gpu)
    }

    /// The percentage of time in which memory was read or written, averaged like [`Gpu::load`].
    pub fn memory_load(&self) -> Option<f64> {
        self.load.map(|load| load.mean_memory)
    }

    /// The f32 operations a second of all cores at the highest clock.
    pub fn peak_flops(&self) -> Option<f64> {
        Some(2e6 * f64::from(self.cores?) * f64::from(self.clock_mhz?))
    }

    /// The compute capability, major and minor.
    pub fn capability(&self) -> Option<(u32, u32)> {
        self.capability
    }

    /// How many compute processes other than this one the driver lists on it.
    pub fn processes(&self) -> Option<u32> {
        self.processes
    }

    /// Like [`Gpu::processes`], but a card that shows use has a job even if none is listed,
    /// as happens in a container.
    pub(crate) fn other_jobs(&self) -> Option<u32> {
        let filled = self.used_bytes.is_some_and(|used| used > IDLE_MEMORY);
        self.processes
            .max((self.is_working() || filled).then_some(1))
    }

    fn is_working(&self) -> bool {
        self.load.is_some_and(|load| load.latest_gpu > IDLE_LOAD)
    }

    /// Counts the memory of a NUMA node as free unless a process has it. That cannot be told if a
    /// process's use is unknown, or if the card works for one that is not listed, as in a container.
    pub(crate) fn free_leftover_pages(&mut self) {
        let is_complete = !(self.tenants.is_empty() && self.is_working());
        let held: Option<u64> = self.tenants.iter().map(|tenant| tenant.bytes).sum();
        if self.is_numa_node
            && is_complete
            && let (Some(held), Some(used), Some(free)) = (held, self.used_bytes, self.free_bytes)
        {
            let leftover = used.saturating_sub(held);
            self.used_bytes = Some(used - leftover);
            self.free_bytes = Some(free.saturating_add(leftover));
        }
    }

    /// The most that can ever be free: its memory, less what the driver keeps for itself.
    pub(crate) fn usable_bytes(&self) -> Option<u64> {
        let usable = self.free_bytes.zip(self.used_bytes);
        usable
            .map(|(free, used)| free.saturating_add(used))
            .or(self.total_bytes)
    }

    /// Whether a CUDA driver would count it among its devices.
    pub(crate) fn answers(&self) -> bool {
        !matches!(self.condition, Condition::Forbidden | Condition::Faulty(_))
    }

    pub(crate) fn is_in_mig_mode(&self) -> bool {
        self.mig.is_some() || self.condition == Condition::Unpartitioned
    }
}

#[cfg(test)]
impl Gpu {
    /// An idle, empty card with a UUID that starts with its index.
    pub(crate) fn idle(index: u32, gib: u64, cores: u32) -> Self {
        Self {
            index,
            uuid: format!("GPU-{index:02x}abcdef-0000-0000-0000-000000000000"),
            total_bytes: Some(gib << 30),
            free_bytes: Some(gib << 30),
            used_bytes: Some(0),
            load: Some(Load::averaged(None, 0, 0)),
            cores: Some(cores),
            clock_mhz: Some(1500),
            processes: Some(0),
            ..Self::UNKNOWN
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_sample_counts_double() {
        let load = Load::averaged(Some(Load::averaged(None, 90, 30)), 0, 60);
        assert_eq!(
            (load.mean_gpu, load.mean_memory, load.latest_gpu),
            (30.0, 50.0, 0.0)
        );
    }

    #[test]
    fn a_long_average_follows_a_change() {
        let samples = std::iter::repeat_n(100, 10_000).chain(std::iter::repeat_n(0, 40));
        let load = samples.fold(None, |past, gpu| Some(Load::averaged(past, gpu, 0)));
        assert!(load.unwrap().mean_gpu < 1.0);
    }
}
