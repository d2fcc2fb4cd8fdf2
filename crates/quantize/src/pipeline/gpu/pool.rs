//! Events and staging buffers, kept from one call for the next.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_device::{
    Allocator, CudaContext, CudaEvent, CudaStream, DeviceBuffer, DevicePtr, DeviceSlice, During,
};

use crate::Result;

/// How many staging buffers of one size detached calls may hold. After that a new call waits, on
/// the GPU, for the oldest of them. This bounds the memory however far ahead the host runs, and
/// still lets copies and kernels overlap.
const DETACHED_DEPTH: usize = 4;

/// Device memory that stands in for a pinned buffer.
#[derive(Debug)]
pub(super) struct Staging {
    memory: DeviceBuffer<u8>,
    pub(super) address: u64,
    /// If the last call that used this buffer was detached, the event that marks that call's end.
    busy_until: Option<Arc<CudaEvent>>,
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The memory is freed on the stream that allocated it, but a detached call may still be
        // using it on other streams. So that stream waits for the call, or failing that the host
        // does.
        if let Some(end) = &self.busy_until
            && self.memory.stream().wait(end).is_err()
        {
            let _ = super::wait::synchronize(end);
        }
    }
}

#[derive(Debug, Default)]
struct Spare {
    events: Vec<Arc<CudaEvent>>,
    /// Oldest first.
    staging: Vec<Staging>,
}

impl Spare {
    fn keep_event(&mut self, event: Arc<CudaEvent>) {
        // An event that is still some staging buffer's `busy_until` cannot be reused, because
        // recording it again would change what that buffer waits for.
        if Arc::strong_count(&event) == 1 {
            self.events.push(event);
        }
    }

    fn choose(&self, bytes: usize) -> Option<usize> {
        let sizes = self.staging.iter().map(|staging| Candidate {
            len: staging.memory.len(),
            busy: staging.busy_until.as_deref(),
        });
        choose(sizes, bytes, CudaEvent::is_complete)
    }
}

struct Candidate<E> {
    len: usize,
    busy: Option<E>,
}

/// The buffer to reuse: the smallest idle one that fits, or else the oldest that fits if it has
/// become idle or if enough others are queued behind it.
fn choose<E>(
    spare: impl Iterator<Item = Candidate<E>> + Clone,
    bytes: usize,
    has_ended: impl FnOnce(E) -> bool,
) -> Option<usize> {
    let mut fitting = spare.enumerate().filter(|(_, spare)| spare.len >= bytes);
    let idle = fitting.clone().filter(|(_, spare)| spare.busy.is_none());
    if let Some((index, _)) = idle.min_by_key(|(_, spare)| spare.len) {
        return Some(index);
    }
    let (index, oldest) = fitting.next()?;
    (1 + fitting.count() >= DETACHED_DEPTH || oldest.busy.is_none_or(has_ended)).then_some(index)
}

#[derive(Debug)]
pub(super) struct Pool {
    allocator: Allocator,
    spare: Mutex<Spare>,
}

impl Pool {
    pub(super) fn new(allocator: &Allocator) -> Self {
        Self {
            allocator: allocator.clone(),
            spare: Mutex::default(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Spare> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn event(&self, context: &Arc<CudaContext>) -> Result<Arc<CudaEvent>> {
        let spare = self.lock().events.pop();
        match spare {
            Some(event) => Ok(event),
            None => Ok(Arc::new(
                context.new_event(None).during("create an event", context)?,
            )),
        }
    }

    /// At least `bytes` of device memory, which work queued on `stream` from now on may use.
    pub(super) fn staging(&self, stream: &Arc<CudaStream>, bytes: usize) -> Result<Staging> {
        let mut spare = self.lock();
        if let Some(index) = spare.choose(bytes) {
            if let Some(end) = &spare.staging[index].busy_until {
                stream
                    .wait(end)
                    .during("wait for a staging buffer", stream.context())?;
            }
            let mut staging = spare.staging.remove(index);
            if let Some(end) = staging.busy_until.take() {
                spare.keep_event(end);
            }
            return Ok(staging);
        }
        // The new buffer replaces one that is too small, so that growing sizes do not pile up.
        let outgrown = spare.staging.iter().position(|s| s.memory.len() < bytes);
        let outgrown = outgrown.map(|index| spare.staging.remove(index));
        drop(spare);
        drop(outgrown);

        // SAFETY: a call fills the bytes that it uses before it reads them.
        let allocate = || unsafe { self.allocator.uninit::<u8>(stream, bytes) };
        let memory = allocate().or_else(|error| match error {
            gpu_device::Error::OutOfMemory { .. } => {
                self.trim();
                allocate()
            }
            other => Err(other),
        })?;
        let address = memory.device_ptr(stream).0;
        Ok(Staging {
            memory,
            address,
            busy_until: None,
        })
    }

    /// Takes back a call's staging buffers and events. `busy_until` marks the end of a detached
    /// call, and is `None` for a call that is known to have ended.
    pub(super) fn put_back(
        &self,
        staging: impl Iterator<Item = Staging>,
        busy_until: Option<Arc<CudaEvent>>,
        events: impl Iterator<Item = Arc<CudaEvent>>,
    ) {
        let mut spare = self.lock();
        for mut staging in staging {
            staging.busy_until = busy_until.clone();
            spare.staging.push(staging);
        }
        drop(busy_until);
        events.for_each(|event| spare.keep_event(event));
    }

    pub(super) fn trim(&self) {
        let freed = std::mem::take(&mut self.lock().staging);
        drop(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Option<bool> = None;
    const ENDED: Option<bool> = Some(true);
    const BUSY: Option<bool> = Some(false);

    fn chosen(spare: &[(usize, Option<bool>)], bytes: usize) -> Option<usize> {
        let spare = spare.iter().map(|&(len, busy)| Candidate { len, busy });
        choose(spare, bytes, |ended| ended)
    }

    #[test]
    fn the_smallest_idle_buffer_that_fits_is_reused() {
        let spare = [(900, IDLE), (50, IDLE), (100, BUSY), (200, IDLE)];
        assert_eq!(chosen(&spare, 100), Some(3));
        assert_eq!(chosen(&spare, 901), None);
    }

    #[test]
    fn a_busy_buffer_is_reused_once_it_has_ended_or_enough_are_queued() {
        assert_eq!(chosen(&[(8, ENDED), (8, BUSY)], 8), Some(0));
        let mut spare = vec![(4, BUSY), (8, BUSY), (8, BUSY), (8, BUSY)];
        assert_eq!(chosen(&spare, 8), None);
        spare.push((8, BUSY));
        assert_eq!(chosen(&spare, 8), Some(1));
    }
}
