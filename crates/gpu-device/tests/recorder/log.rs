//! What one thread has asked of the driver.

use std::cell::RefCell;

/// A driver call. Streams are given by their handles.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Call {
    Launch {
        stream: usize,
        kernel: String,
    },
    ToDevice {
        stream: usize,
        bytes: usize,
    },
    ToHost {
        stream: usize,
        bytes: usize,
    },
    /// A module was linked.
    Link,
    /// Device or pinned memory was allocated.
    Allocate,
    NewEvent,
    /// An event was recorded, or a stream was made to wait for one.
    UseEvent,
    /// The host waited for work that it did not know to have ended.
    Block,
}

thread_local!(static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) });

pub(super) fn note(call: Call) {
    // A thread's stream is dropped when the thread ends, perhaps after its list of calls.
    let _ = CALLS.try_with(|calls| calls.borrow_mut().push(call));
}

/// Runs `work`, and gives its result with the driver calls that it made on this thread.
pub(crate) fn calls_of<R>(work: impl FnOnce() -> R) -> (R, Log) {
    CALLS.take();
    let result = work();
    (result, Log(CALLS.take()))
}

#[derive(Debug)]
pub(crate) struct Log(pub(crate) Vec<Call>);

impl Log {
    pub(crate) fn count(&self, call: Call) -> usize {
        self.0.iter().filter(|&made| *made == call).count()
    }

    /// The names of the kernels that were launched, in order.
    pub(crate) fn kernels(&self) -> Vec<&str> {
        let names = self.0.iter().filter_map(|call| match call {
            Call::Launch { kernel, .. } => Some(kernel.as_str()),
            _ => None,
        });
        names.collect()
    }

    /// The launches, and the copies between the host and the GPU, in order.
    pub(crate) fn work(&self) -> Vec<Call> {
        use Call::{Launch, ToDevice, ToHost};
        let is_work =
            |call: &&Call| matches!(call, Launch { .. } | ToDevice { .. } | ToHost { .. });
        self.0.iter().filter(is_work).cloned().collect()
    }

    /// The bytes that were copied to the GPU, and to the host.
    pub(crate) fn copied(&self) -> [usize; 2] {
        self.0.iter().fold([0, 0], |[up, down], call| match call {
            Call::ToDevice { bytes, .. } => [up + bytes, down],
            Call::ToHost { bytes, .. } => [up, down + bytes],
            _ => [up, down],
        })
    }
}
