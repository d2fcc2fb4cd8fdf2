//! The `--device` option, and the device that it opens.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use gradwire::gpu_device::{CudaStream, Device};
use gradwire::quantize::{Cpu, Gpu};
use gradwire::{ChosenDevice, DeviceChoice, DeviceRequest};
use serde_json::{Value, json};

use crate::terminal;

#[derive(Debug, clap::Args)]
pub(crate) struct DeviceArg {
    /// auto, cpu, gpu, wait (queue for a GPU), a GPU's UUID, or its index as CUDA and PyTorch count
    #[arg(long, value_name = "D", default_value_t, allow_negative_numbers = true)]
    device: DeviceChoice,
}

impl DeviceArg {
    pub(crate) fn open(&self) -> Result<Engine> {
        let chosen = DeviceRequest::new(self.device.clone())
            .open_with_progress(|shortage| terminal::say(format_args!("waiting: {shortage}")))?;
        let backend = match chosen.gpu() {
            None => Backend::Cpu(Cpu::new()),
            Some(device) => Backend::Gpu(OnGpu {
                codecs: Gpu::new(device.context())?,
                stream: device.stream()?,
                device: device.clone(),
            }),
        };
        Ok(Engine { backend, chosen })
    }
}

/// The codecs on the chosen device. It displays as one line: the device, and why it was chosen.
#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) backend: Backend,
    chosen: ChosenDevice,
}

#[derive(Debug)]
pub(crate) enum Backend {
    Cpu(Cpu),
    Gpu(OnGpu),
}

#[derive(Debug)]
pub(crate) struct OnGpu {
    pub(crate) codecs: Gpu,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) device: Device,
}

impl Engine {
    pub(crate) fn name(&self) -> String {
        match &self.backend {
            Backend::Cpu(cpu) => {
                let threads = terminal::counted(cpu.threads(), "thread");
                format!("CPU ({}, {threads})", cpu.instruction_set())
            }
            Backend::Gpu(_) => self.chosen.to_string(),
        }
    }

    pub(crate) fn to_json(&self) -> Value {
        let uuid = self.chosen.gpu().map(|gpu| gpu.info().uuid().to_string());
        json!({
            "kind": if uuid.is_some() { "gpu" } else { "cpu" },
            "name": self.name(),
            "uuid": uuid,
            "reason": self.chosen.reason(),
        })
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.chosen.reason())
    }
}
