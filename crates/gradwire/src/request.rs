//! Selects, locks, opens and checks a GPU, and goes on to the next when one fails.

use std::time::{Duration, Instant};

use gpu_device::{Device, DeviceId, DeviceOptions};
use gpu_select::{ErrorKind, Gpu, Selection, Selector, Shortage, Wait};

use crate::{ChosenDevice, DeviceChoice, Error, Result, Skipped};

/// How often a waiter tries a GPU again that looks free and refuses to open.
const RETRY: Duration = Duration::from_millis(500);

/// A [`DeviceChoice`] with further conditions.
///
/// ```no_run
/// use std::time::Duration;
/// use gradwire::gpu_select::{Selector, Wait};
/// use gradwire::{DeviceChoice, DeviceRequest, gpu_device::Device};
///
/// let device = DeviceRequest::new(DeviceChoice::Gpu)
///     .wait(Wait::For(Duration::from_secs(600)))
///     .selector(Selector::new().min_free(20 << 30))
///     .options(Device::options().tensor_cores(true))
///     .open()?;
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceRequest {
    choice: DeviceChoice,
    wait: Wait,
    selector: Selector,
    options: DeviceOptions,
}

impl Default for DeviceRequest {
    fn default() -> Self {
        Self::new(DeviceChoice::default())
    }
}

impl DeviceRequest {
    /// A request with no further conditions. It locks the GPU where the system has
    /// [the locks](Selector::CAN_LOCK).
    pub fn new(choice: DeviceChoice) -> Self {
        let wait = match choice {
            DeviceChoice::Wait => Wait::Forever,
            _ => Wait::Never,
        };
        Self {
            choice,
            wait,
            selector: Selector::new().lock(Selector::CAN_LOCK),
            options: DeviceOptions::default(),
        }
    }

    /// How long to queue while the GPUs are busy. After that, [`DeviceChoice::Auto`] takes the CPU.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// How GPUs are filtered, ranked and locked. A GPU that the choice names must pass these filters too.
    /// The count is always 1, and the wait is that of [`wait`](Self::wait).
    pub fn selector(self, selector: Selector) -> Self {
        Self { selector, ..self }
    }

    /// How the GPU is opened.
    pub fn options(self, options: DeviceOptions) -> Self {
        Self { options, ..self }
    }

    /// Selects and locks the best GPU, opens it and checks its health. If that fails, it releases
    /// that GPU and takes the next.
    ///
    /// # Errors
    ///
    /// [`Error::NoUsableGpu`] if a GPU was asked for and none can be had. [`DeviceChoice::Auto`] takes the
    /// CPU instead, and fails only if its selector is invalid, as when it names a GPU that does not exist.
    pub fn open(&self) -> Result<ChosenDevice> {
        self.open_with_progress(|shortage| tracing::info!("waiting: {shortage}"))
    }

    /// Like [`open`](Self::open), and calls `waiting` when a wait starts and when its cause changes.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_with_progress(&self, mut waiting: impl FnMut(&Shortage)) -> Result<ChosenDevice> {
        if self.choice == DeviceChoice::Cpu {
            return Ok(ChosenDevice::on_cpu("asked for", Vec::new()));
        }
        let mut skipped = Vec::new();
        match self.first_that_works(&mut skipped, &mut waiting) {
            Ok((device, selection)) => Ok(ChosenDevice::on_gpu(device, selection, skipped)),
            Err(cause)
                if self.choice == DeviceChoice::Auto && cause.kind() != ErrorKind::Invalid =>
            {
                tracing::info!("using the CPU: {cause}");
                Ok(ChosenDevice::on_cpu(cause, skipped))
            }
            Err(cause) => Err(Error::NoUsableGpu { cause, skipped }),
        }
    }

    fn first_that_works(
        &self,
        skipped: &mut Vec<Skipped>,
        waiting: &mut dyn FnMut(&Shortage),
    ) -> gpu_select::Result<(Device, Selection)> {
        let started = Instant::now();
        let wait_left = || match self.wait {
            Wait::For(limit) => limit
                .checked_sub(started.elapsed())
                .map_or(Wait::Never, Wait::For),
            other => other,
        };
        let is_busy = |gpu: &Skipped| gpu.kind() == ErrorKind::Busy;
        let mut announced = false;
        loop {
            // A GPU that refused to open is excluded from the selection, so a wait in the queue
            // would never try it again. While there is such a GPU, this loop does the waiting.
            let polls = skipped.iter().any(is_busy);
            let wait = if polls { Wait::Never } else { wait_left() };
            let selector = self.selector_without(skipped).wait(wait);
            match selector.select_with_progress(&mut *waiting) {
                Ok(selection) => match self.open_and_check(selection.gpu()) {
                    Ok(device) => return Ok((device, selection)),
                    Err(error) => {
                        let gpu = selection.gpu().clone();
                        tracing::warn!("skipping {}: {error}", gpu.uuid());
                        skipped.push(Skipped { gpu, error });
                    }
                },
                Err(
                    gpu_select::Error::Busy(shortage) | gpu_select::Error::Unsuitable(shortage),
                ) if polls && wait_left() != Wait::Never => {
                    if !std::mem::replace(&mut announced, true) {
                        waiting(&shortage);
                    }
                    std::thread::sleep(match wait_left() {
                        Wait::For(left) => left.min(RETRY),
                        _ => RETRY,
                    });
                    skipped.retain(|gpu| !is_busy(gpu));
                }
                Err(cause) => return Err(cause),
            }
        }
    }

    fn selector_without(&self, skipped: &[Skipped]) -> Selector {
        let selector = self.selector.clone().count(1);
        let selector = selector.exclude(skipped.iter().map(Skipped::gpu));
        match self.choice.id() {
            Some(id) => selector.only([id]),
            None => selector,
        }
    }

    fn open_and_check(&self, gpu: &Gpu) -> gpu_device::Result<Device> {
        let device = self.options.open(gpu.uuid().parse::<DeviceId>()?)?;
        device.check_health()?;
        Ok(device)
    }
}
