//! The GPUs of this machine, and which of them CUDA would show to this process.

mod compat;
mod driver;
mod nvml;
mod system;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;

use crate::gpu::{Condition, MemorySource};
use crate::id::is_uuid;
use crate::text::counted;
use crate::{Error, Gpu, GpuId, Result, visible};

/// NVML renews its load figures six times a second at most.
const SAMPLE_PERIOD: Duration = Duration::from_millis(170);

fn visible_setting() -> Option<String> {
    std::env::var_os("CUDA_VISIBLE_DEVICES").map(|value| value.to_string_lossy().into_owned())
}

pub(crate) fn all_hidden() -> Error {
    let value = visible_setting().unwrap_or_default();
    Error::no_gpu(format!(
        "CUDA_VISIBLE_DEVICES is {value:?}, which leaves none visible"
    ))
}

#[derive(Debug)]
pub(crate) struct Machine {
    /// Without NVML, `gpus` comes from the driver, and so has only the visible cards, in CUDA's order.
    nvml: Option<Box<Nvml>>,
    gpus: Vec<Gpu>,
    links: HashMap<(usize, usize), f64>,
}

impl Machine {
    pub(crate) fn open() -> Result<Self> {
        let nvml = nvml::open()?.map(Box::new);
        let gpus = match &nvml {
            Some(nvml) => nvml::enumerate(nvml)?,
            None => {
                driver::enumerate()?.ok_or_else(|| Error::no_gpu("no NVIDIA driver was found"))?
            }
        };
        let is_partial = nvml.is_none() && visible_setting().is_some();
        if gpus.is_empty() {
            return Err(if is_partial {
                all_hidden()
            } else {
                Error::no_gpu("the NVIDIA driver lists none")
            });
        }
        let mut machine = Self {
            nvml,
            gpus,
            links: HashMap::new(),
        };
        if !is_partial && !machine.gpus.iter().any(Gpu::is_in_mig_mode) {
            // The driver may or may not count a failed card, so later cards have no certain index.
            let first_fault = machine
                .gpus
                .iter()
                .position(is_faulty)
                .unwrap_or(usize::MAX);
            for (index, at) in machine.pci_order().into_iter().enumerate() {
                machine.gpus[at].pci_index = (at < first_fault).then_some(index);
            }
        }
        Ok(machine)
    }

    pub(crate) fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The positions that `CUDA_VISIBLE_DEVICES` leaves, or `None` if it hides nothing.
    pub(crate) fn visible(&self) -> Result<Option<Vec<usize>>> {
        let Some(value) = visible_setting().filter(|_| self.nvml.is_some()) else {
            return Ok(None);
        };
        if visible::is_numbered(&value) {
            return self.cuda_order().map(Some);
        }
        Ok(Some(visible::parse(&value, &self.gpus, &[])))
    }

    /// The positions that `id` names, of which there is one at least.
    pub(crate) fn find(&self, id: &GpuId) -> Result<Vec<usize>> {
        let all = 0..self.gpus.len();
        let mut hint = "`gpu-select list` shows them".to_owned();
        let found = match id {
            GpuId::SmiIndex(card) => all
                .filter(|&at| self.gpus[at].index as usize == *card)
                .collect(),
            GpuId::Mig(..) => all.filter(|&at| self.gpus[at].id() == *id).collect(),
            GpuId::CudaIndex(index) => {
                let order = self.cuda_order()?;
                hint = format!(
                    "CUDA shows {} to this process, and counts from 0 after CUDA_VISIBLE_DEVICES",
                    counted(order.len(), "GPU")
                );
                Vec::from_iter(order.get(*index).copied())
            }
            GpuId::Uuid(prefix) if is_uuid(prefix) => visible::with_uuid_prefix(prefix, &self.gpus),
            GpuId::Uuid(_) => Vec::new(),
        };
        if found.is_empty() {
            return Err(Error::invalid(format!("{id} names no single GPU: {hint}")));
        }
        Ok(found)
    }

    /// The position of each of this process's CUDA devices. Starting the driver takes ten times as
    /// long as starting NVML, so it is asked only where the order cannot be told without it.
    fn cuda_order(&self) -> Result<Vec<usize>> {
        if self.nvml.is_none() {
            return Ok((0..self.gpus.len()).collect());
        }
        let setting = visible_setting();
        let is_numbered = setting.as_deref().is_none_or(visible::is_numbered);
        let is_certain = !self.gpus.iter().any(Gpu::is_in_mig_mode)
            && (!is_numbered || self.driver_follows_pci_order());
        if !is_certain && let Some(devices) = driver::enumerate()? {
            let position = |device: &Gpu| self.gpus.iter().position(|gpu| gpu.uuid == device.uuid);
            return Ok(devices.iter().filter_map(position).collect());
        }
        let order = self.pci_order();
        Ok(setting
            .map(|value| visible::parse(&value, &self.gpus, &order))
            .unwrap_or(order))
    }

    /// The driver puts the fastest card first unless told otherwise, and equal cards in PCI order.
    fn driver_follows_pci_order(&self) -> bool {
        let mut models = (self.gpus.iter().filter(|gpu| gpu.answers()))
            .map(|gpu| (&gpu.name, gpu.cores, gpu.clock_mhz));
        let first = models.next();
        let is_told =
            std::env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
        !self.gpus.iter().any(is_faulty) && (is_told || models.all(|model| Some(model) == first))
    }

    fn pci_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.gpus.len())
            .filter(|&at| self.gpus[at].answers())
            .collect();
        if order.iter().all(|&at| self.gpus[at].pci_address.is_some()) {
            order.sort_by_key(|&at| self.gpus[at].pci_address);
        }
        order
    }

    pub(crate) fn requery(&mut self, at: usize) {
        if let Some(nvml) = &self.nvml {
            nvml::requery(nvml, &mut self.gpus[at]);
        }
    }

    /// Finds the free memory of a card for which NVML does not report it.
    pub(crate) fn seek_free_memory(&mut self, at: usize) {
        let gpu = &mut self.gpus[at];
        match gpu.memory_source {
            MemorySource::Nvml => {}
            MemorySource::System => {
                (gpu.total_bytes, gpu.free_bytes) = system::total_and_available().unzip();
            }
            MemorySource::Driver => {
                gpu.free_bytes = driver::free_bytes(&gpu.uuid).or(gpu.free_bytes);
            }
        }
    }

    pub(crate) fn sample_for(&mut self, duration: Duration) {
        let started = Instant::now();
        while let Some(left) = duration
            .checked_sub(started.elapsed())
            .filter(|left| !left.is_zero())
        {
            std::thread::sleep(left.min(SAMPLE_PERIOD));
            (0..self.gpus.len()).for_each(|at| self.requery(at));
        }
    }

    /// Asks how each pair of these GPUs is joined, unless that is known.
    pub(crate) fn learn_links(&mut self, positions: &[usize]) {
        let Some(nvml) = &self.nvml else { return };
        for &a in positions {
            for &b in positions.iter().filter(|&&b| b > a) {
                let ask = || nvml::closeness(nvml, &self.gpus[a], &self.gpus[b]);
                self.links.entry((a, b)).or_insert_with(ask);
            }
        }
    }

    pub(crate) fn closeness(&self, a: usize, b: usize) -> f64 {
        self.links
            .get(&(a.min(b), a.max(b)))
            .copied()
            .unwrap_or(0.0)
    }
}

fn is_faulty(gpu: &Gpu) -> bool {
    matches!(gpu.condition, Condition::Faulty(_))
}
