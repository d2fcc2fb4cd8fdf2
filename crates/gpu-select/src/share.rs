//! Shares of a card's memory: what each sharer uses, and how much room they leave.

use std::cmp::Reverse;

use crate::gpu::Tenant;
use crate::lock::Claim;
use crate::process::{self, Process};
use crate::{Gpu, Holder};

/// A job's reservation of part of a GPU, made with [`Selector::memory`](crate::Selector::memory).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    holder: Holder,
    reserved_bytes: u64,
    used_bytes: Option<u64>,
}

impl Share {
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        Some(Self {
            holder: claim.holder(),
            reserved_bytes: claim.reserved_bytes()?,
            used_bytes: claim.used_bytes,
        })
    }

    /// Whose it is.
    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    /// The memory that the job asked for.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    /// The memory that its processes have allocated on this GPU, where that can be told.
    pub fn used_bytes(&self) -> Option<u64> {
        self.used_bytes
    }

    /// The larger of the reservation and the use.
    fn charge(&self) -> u64 {
        self.reserved_bytes.max(self.used_bytes.unwrap_or(0))
    }

    /// The part of the reservation that still shows as free memory on the card.
    fn unallocated(&self) -> u64 {
        (self.reserved_bytes).saturating_sub(self.used_bytes.unwrap_or(0))
    }
}

/// The memory that a newcomer can have beside `shares`. Inside a job that has only a share itself,
/// `allowance` is that share's size.
pub(crate) fn room(gpu: &Gpu, shares: &[Share], allowance: Option<u64>) -> Option<u64> {
    let less = |bytes: u64, part: fn(&Share) -> u64| {
        shares.iter().map(part).fold(bytes, u64::saturating_sub)
    };
    if let Some(allowance) = allowance {
        return Some(less(allowance, Share::charge));
    }
    // Free memory already leaves out all that is allocated, by sharers and by processes without a lock.
    let by_use = less(gpu.free_bytes?, Share::unallocated);
    let by_size = gpu.usable_bytes().map(|bytes| less(bytes, Share::charge));
    Some(by_use.min(by_size.unwrap_or(by_use)))
}

/// Fills in how much of `gpu`'s memory each of `shares` uses. A use that stays unknown counts as
/// zero. That share's memory may then be counted twice, as allocated and as reserved, but it is
/// never given to another job.
pub(crate) fn measure_use(gpu: &Gpu, shares: &mut [&mut Claim]) {
    shares.iter_mut().for_each(|share| share.used_bytes = None);
    let sizes = gpu.tenants.iter().map(|tenant| tenant.bytes);
    let sizes: Option<Vec<u64>> = sizes.collect();
    let Some(sizes) = sizes.filter(|_| gpu.processes.is_some() && !shares.is_empty()) else {
        return;
    };
    let mut untraced = Vec::new();
    for (&Tenant { pid, .. }, bytes) in gpu.tenants.iter().zip(sizes) {
        match Process::find(pid) {
            Some(process) => charge(shares, &shares_of(process, shares), bytes),
            None => untraced.push((pid, bytes)),
        }
    }
    let is_on_host = process::is_on_host();
    for share in shares.iter_mut() {
        if is_on_host && holder_is_in_sight(share) {
            share.used_bytes.get_or_insert(0);
        }
    }
    match_by_arrival(shares, untraced);
}

/// The shares of the nearest holder among `process` and its ancestors. A process whose launcher has
/// died has lost that ancestor, and is known by the lock file that it inherited.
fn shares_of(process: Process, shares: &[&mut Claim]) -> Vec<usize> {
    let lineage = process.lineage();
    let nearest = |owns: &dyn Fn(Process, &Claim) -> bool| {
        let owned_by = |&ancestor: &Process| {
            Vec::from_iter((0..shares.len()).filter(|&at| owns(ancestor, shares[at])))
        };
        lineage.iter().map(owned_by).find(|owned| !owned.is_empty())
    };
    let has_inherited = |ancestor: Process, share: &Claim| {
        !holder_is_in_sight(share) && share.file.is_some_and(|file| ancestor.has_open(file))
    };
    (nearest(&is_holder).or_else(|| nearest(&has_inherited))).unwrap_or_default()
}

fn is_holder(process: Process, share: &Claim) -> bool {
    share.record.as_ref().is_some_and(|record| {
        record.started == Some(process.started) && record.owner.pid == process.own_pid()
    })
}

fn holder_is_in_sight(share: &Claim) -> bool {
    share.record.as_ref().is_some_and(|record| {
        Process::find(record.owner.pid).is_some_and(|found| record.started == Some(found.started))
    })
}

/// Spreads the `bytes` that one holder uses over its shares, filling each up to its reservation.
/// Whatever is left over counts towards the last.
fn charge(shares: &mut [&mut Claim], owned: &[usize], mut bytes: u64) {
    for at in owned {
        let share = &mut shares[*at];
        let used = share.used_bytes.unwrap_or(0);
        let part = match share.reserved_bytes() {
            Some(reserved) if Some(at) != owned.last() => bytes.min(reserved.saturating_sub(used)),
            _ => bytes,
        };
        share.used_bytes = Some(used.saturating_add(part));
        bytes -= part;
    }
}

/// In a container NVML may give the host's process ids, which lead to no process here. A share of
/// unknown use then takes one such process that came to the card after the share was made.
/// Small shares choose first, since a wrong match then frees the least memory.
fn match_by_arrival(shares: &mut [&mut Claim], mut untraced: Vec<(u32, u64)>) {
    let mut unknown = Vec::from_iter(shares.iter_mut().filter(|share| share.used_bytes.is_none()));
    unknown.sort_by_key(|share| (share.reserved_bytes(), Reverse(earlier_pids(share).len())));
    for share in unknown {
        let is_later = |(pid, _): &(u32, u64)| !earlier_pids(share).contains(pid);
        if let Some(at) = untraced.iter().position(is_later) {
            share.used_bytes = Some(untraced.remove(at).1);
        }
    }
}

fn earlier_pids(share: &Claim) -> &[u32] {
    share.record.as_ref().map_or(&[], |record| &record.earlier)
}
