//! The median time of repeated work. A first run, which links kernels and touches pages, is not counted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gradwire::gpu_device::cudarc::driver::sys::CUevent_flags;
use gradwire::gpu_device::{CudaStream, During};

/// Times `runs` calls of `work` by the clock.
pub(crate) fn on_cpu(runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    work()?;
    let timed = |_| {
        let started = Instant::now();
        work().map(|()| started.elapsed())
    };
    median((0..runs).map(timed))
}

/// Times what `runs` calls of `work` queue on `stream`, by events. All are queued before the first
/// is waited for, so the host's time to launch them is hidden unless it is the longer.
pub(crate) fn on_gpu(
    stream: &Arc<CudaStream>,
    runs: usize,
    mut work: impl FnMut() -> Result<()>,
) -> Result<Duration> {
    let context = stream.context();
    let mut ends = Vec::new();
    for _ in 0..=runs {
        work()?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        ends.push(end.during("record an event", context)?);
    }
    median(ends.windows(2).map(|pair| {
        let elapsed = pair[0].elapsed_ms(&pair[1]);
        let milliseconds = elapsed.during("time work on the GPU", context)?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3)?)
    }))
}

fn median(times: impl Iterator<Item = Result<Duration>>) -> Result<Duration> {
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort();
    times
        .get(times.len() / 2)
        .copied()
        .context("nothing was timed")
}
