//! Device and pinned memory, with the checks on each use of it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::timeline::Clock;

/// The driver's alignment. As much lies unused after each allocation, so that an overrun meets no other.
const ALIGNMENT: usize = 256;

/// Allocations by their addresses. None is given back, so no address has two meanings.
#[derive(Default)]
pub(super) struct Allocations(BTreeMap<usize, Allocation>);

struct Allocation {
    len: usize,
    freed: bool,
    uses: Vec<Use>,
}

struct Use {
    job: String,
    stream: usize,
    /// The jobs that its stream ran before it.
    index: u64,
    bytes: Range<usize>,
    writes: bool,
}

impl Allocations {
    /// Each allocation starts with bytes of its own, so a result that depends on them never repeats.
    pub(super) fn allocate(&mut self, len: usize) -> usize {
        let memory = vec![self.0.len() as u8 | 1; len + 2 * ALIGNMENT].leak();
        let address = (memory.as_mut_ptr().expose_provenance()).next_multiple_of(ALIGNMENT);
        let (freed, uses) = (false, Vec::new());
        self.0.insert(address, Allocation { len, freed, uses });
        address
    }

    /// Whether the driver gave this address, which tells pinned host memory from ordinary memory.
    pub(super) fn hold(&self, address: usize) -> bool {
        let nearest = self.0.range(..=address).next_back();
        nearest.is_some_and(|(start, allocation)| address <= start + allocation.len)
    }

    /// `stream` is `None` for the host. `after` is the work that the job is ordered after.
    pub(super) fn access<'a>(
        &'a mut self,
        job: &'a str,
        stream: Option<usize>,
        after: &'a Clock,
    ) -> Access<'a> {
        Access {
            allocations: self,
            job,
            stream,
            after,
        }
    }
}

/// One job's way to memory. Each method panics if the use breaks a rule.
pub(crate) struct Access<'a> {
    allocations: &'a mut Allocations,
    job: &'a str,
    stream: Option<usize>,
    after: &'a Clock,
}

impl Access<'_> {
    pub(crate) fn read(&mut self, address: usize, len: usize) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        self.check(address, len, false);
        // SAFETY: the check found the bytes inside an allocation, and allocations are leaked.
        unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec()
    }

    pub(crate) fn write(&mut self, address: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.check(address, bytes.len(), true);
            // SAFETY: as in `read`.
            unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        }
    }

    /// Counts as a write of a whole allocation, as making it on a stream and freeing it do.
    pub(super) fn claim(&mut self, address: usize) {
        self.check(address, self.allocations.0[&address].len, true);
    }

    pub(super) fn free(&mut self, address: usize) {
        self.claim(address);
        self.allocations.0.get_mut(&address).unwrap().freed = true;
    }

    fn check(&mut self, address: usize, len: usize, writes: bool) {
        let job = self.job;
        let Some((start, allocation)) = self.allocations.0.range_mut(..=address).next_back() else {
            panic!("{job} leaves its allocation: none holds {address:#x}");
        };
        let (bytes, size) = (address - start..address - start + len, allocation.len);
        assert!(
            bytes.end <= size,
            "{job} leaves its allocation: it uses bytes {bytes:?} of {size}"
        );
        assert!(!allocation.freed, "{job} uses memory that was freed");
        for earlier in &allocation.uses {
            let overlaps = earlier.bytes.start < bytes.end && bytes.start < earlier.bytes.end;
            let is_ordered = earlier.index < self.after.jobs_of(earlier.stream)
                || self.stream == Some(earlier.stream);
            assert!(
                !overlaps || is_ordered || !(writes || earlier.writes),
                "{job} races with {} for bytes {bytes:?} of {size}",
                earlier.job
            );
        }
        let Some(stream) = self.stream else { return };
        // Whatever would race with a use that this one covers races with this one too.
        allocation.uses.retain(|earlier| {
            let inside = bytes.start <= earlier.bytes.start && earlier.bytes.end <= bytes.end;
            !(inside && (writes || (earlier.stream == stream && !earlier.writes)))
        });
        allocation.uses.push(Use {
            job: job.to_owned(),
            stream,
            index: self.after.jobs_of(stream),
            bytes,
            writes,
        });
    }
}
