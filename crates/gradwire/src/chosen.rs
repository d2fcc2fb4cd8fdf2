//! The device that a request ended with.

use std::fmt;

use gpu_device::Device;
use gpu_select::Selection;

use crate::Skipped;

/// A GPU that is locked, open and checked, or the CPU. The lock lasts until this is dropped, and
/// only Linux has one.
///
/// It displays as `CPU`, or as a GPU's name and CUDA's index for it.
#[derive(Debug)]
#[must_use = "dropping it releases the GPU's lock"]
pub struct ChosenDevice {
    /// The device is dropped before the selection, so the context is closed before the lock is
    /// released. Otherwise the next holder could not open a GPU in exclusive mode.
    gpu: Option<(Device, Selection)>,
    reason: String,
    skipped: Vec<Skipped>,
}

impl ChosenDevice {
    pub(crate) fn on_cpu(reason: impl fmt::Display, skipped: Vec<Skipped>) -> Self {
        Self {
            gpu: None,
            reason: format!("{}{reason}", Skipped::list(&skipped)),
            skipped,
        }
    }

    pub(crate) fn on_gpu(device: Device, selection: Selection, skipped: Vec<Skipped>) -> Self {
        Self {
            reason: format!("{}{}", Skipped::list(&skipped), selection.reason()),
            gpu: Some((device, selection)),
            skipped,
        }
    }

    /// The open GPU, or `None` for the CPU. A clone of it does not keep the lock.
    pub fn gpu(&self) -> Option<&Device> {
        self.gpu.as_ref().map(|(device, _)| device)
    }

    /// The GPU's lock, and its figures at the time when it was chosen.
    pub fn selection(&self) -> Option<&Selection> {
        self.gpu.as_ref().map(|(_, selection)| selection)
    }

    /// One line on why this device was chosen.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The GPUs that were tried first, and did not work.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }
}

impl fmt::Display for ChosenDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu().map(Device::info) {
            Some(info) => write!(f, "{} (cuda:{})", info.name(), info.index()),
            None => f.write_str("CPU"),
        }
    }
}
