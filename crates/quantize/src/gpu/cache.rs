//! Device memory that calls keep for the next one: tables of tensors, and scratch.
//!
//! Each allocation is made, used and freed on one stream, whose order alone keeps its uses apart.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytemuck::Zeroable;
use gpu_device::cudarc::driver::sys::CUstreamCaptureStatus;
use gpu_device::{CudaSlice, CudaStream, DevicePtr, During};

use super::arguments::{Entry, Table};
use super::call::Values;
use super::plan::Work;
use crate::layout::Parts;
use crate::{Error, Layout, Result};

/// Tables kept for one layout, which differ in their kernels, their stream or their tensors'
/// addresses.
const TABLES_FOR_A_LAYOUT: usize = 32;
const SCRATCH_BUFFERS: usize = 32;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this is `CU_STREAM_PER_THREAD`. That one handle means a different stream on each thread,
/// so memory that is kept for it could be used by two streams at once.
fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == 2
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    let status = stream
        .capture_status()
        .during("ask whether a graph is being captured", stream.context())?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

const NOT_WARMED_UP: Error = Error::InvalidOption {
    reason: "this call needs device memory of its own; run it once on this stream before capturing it in a CUDA graph",
};

pub(super) struct Allocation {
    memory: CudaSlice<u8>,
    pub(super) address: u64,
}

impl Allocation {
    fn new(memory: CudaSlice<u8>) -> Self {
        let address = memory.device_ptr(memory.stream()).0;
        Self { memory, address }
    }

    fn is_on(&self, stream: &CudaStream) -> bool {
        self.memory.stream().cu_stream() == stream.cu_stream()
    }
}

struct KeptTable {
    layout: Weak<Parts>,
    work: Work,
    element_size: usize,
    addresses: Vec<u64>,
    table: Table,
    entries: Arc<Allocation>,
}

#[derive(Default)]
pub(super) struct Cache {
    tables: Mutex<Vec<KeptTable>>,
    scratch: Mutex<Vec<Arc<Allocation>>>,
    /// What CUDA graphs use. Nothing tells when those end, so it is never freed.
    captured: Mutex<Vec<Arc<Allocation>>>,
}

impl Cache {
    fn keep_for_graphs(&self, memory: &Arc<Allocation>) {
        let mut captured = lock(&self.captured);
        if !captured.iter().any(|kept| Arc::ptr_eq(kept, memory)) {
            captured.push(memory.clone());
        }
    }

    /// The table of those tensors of a layout that `work` takes, and the memory of its entries.
    pub(super) fn table(
        &self,
        stream: &Arc<CudaStream>,
        layout: &Layout,
        values: Values<'_>,
        work: Work,
    ) -> Result<(Table, Option<Arc<Allocation>>)> {
        let (mut workers, run) = (0, work.run());
        let parts = layout.parts().iter().enumerate();
        let mut entries = parts.filter_map(|(tensor, part)| {
            let (own_workers, format) = work.share_of(part)?;
            let entry = Entry {
                first_worker: workers,
                address: values.address(tensor, part) - values.base(),
                offset: part.offset as u64,
                len: part.len as u64,
                packed_offset: part.packed_offset as u64,
                format,
            };
            workers += own_workers;
            Some(entry)
        });
        let Some(only) = entries.next() else {
            return Ok((Table::zeroed(), None));
        };
        let Some(second) = entries.next() else {
            return Ok((
                Table {
                    only,
                    entries: 0,
                    count: 1,
                    workers,
                    run,
                },
                None,
            ));
        };

        let mut tables = lock(&self.tables);
        let of_layout = |kept: &KeptTable| kept.layout.as_ptr() == Arc::as_ptr(&layout.0);
        let found = tables.iter().find(|kept| {
            of_layout(kept)
                && kept.entries.is_on(stream)
                && kept.work == work
                && (kept.element_size, &kept.addresses[..])
                    == (values.element_size(), values.list())
        });
        if is_capturing(stream)? {
            self.keep_for_graphs(&found.ok_or(NOT_WARMED_UP)?.entries);
        }
        if let Some(kept) = found {
            return Ok((kept.table, Some(kept.entries.clone())));
        }

        let list: Vec<Entry> = [only, second].into_iter().chain(entries).collect();
        let memory = stream.clone_htod(bytemuck::cast_slice::<_, u8>(&list));
        let entries = Arc::new(Allocation::new(
            memory.during("upload a list of tensors", stream.context())?,
        ));
        let table = Table {
            only,
            entries: entries.address,
            count: list.len() as u64,
            workers,
            run,
        };
        if is_per_thread(stream) {
            return Ok((table, Some(entries)));
        }
        let mut newer = tables.iter().filter(|kept| of_layout(kept)).count();
        tables.retain(|kept| {
            newer -= usize::from(of_layout(kept));
            kept.layout.strong_count() > 0 && !(of_layout(kept) && newer + 1 >= TABLES_FOR_A_LAYOUT)
        });
        tables.push(KeptTable {
            layout: Arc::downgrade(&layout.0),
            work,
            element_size: values.element_size(),
            addresses: values.list().to_vec(),
            table,
            entries: entries.clone(),
        });
        Ok((table, Some(entries)))
    }

    /// Lends `work` the address of `bytes` of scratch, for launches on `stream`.
    pub(super) fn with_scratch(
        &self,
        stream: &Arc<CudaStream>,
        bytes: usize,
        work: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let kept = {
            let mut free = lock(&self.scratch);
            free.iter()
                .rposition(|scratch| scratch.is_on(stream))
                .map(|i| free.remove(i))
        };
        let kept = kept.filter(|scratch| scratch.memory.len() >= bytes);
        if is_capturing(stream)? {
            self.keep_for_graphs(kept.as_ref().ok_or(NOT_WARMED_UP)?);
        }
        let scratch = match kept {
            Some(scratch) => scratch,
            // SAFETY: scratch is written before it is read, and never reaches the caller.
            None => Arc::new(Allocation::new(
                unsafe { stream.alloc(bytes) }.during("allocate scratch", stream.context())?,
            )),
        };
        let result = work(scratch.address);
        if is_per_thread(stream) {
            return result;
        }
        let mut free = lock(&self.scratch);
        if free.len() == SCRATCH_BUFFERS {
            free.remove(0);
        }
        free.push(scratch);
        result
    }
}
