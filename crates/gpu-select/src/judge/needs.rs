//! The filters that each GPU of a request must pass. A figure that is unknown passes none.

use crate::gpu::Condition;
use crate::{Gpu, Rejection, Share};

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) free_bytes: u64,
    /// The memory to reserve, or `None` to take the whole card.
    pub(crate) share: Option<u64>,
    pub(crate) capability: (u32, u32),
    pub(crate) idle: bool,
}

impl Needs {
    /// The memory that must be neither in use nor reserved.
    pub(crate) fn room(&self) -> u64 {
        self.free_bytes.max(self.share.unwrap_or(0))
    }

    /// Why waiting for `gpu` is pointless. `allowance` is the share of the enclosing job.
    pub(super) fn never_met(&self, gpu: &Gpu, allowance: Option<u64>) -> Option<Rejection> {
        match gpu.capability {
            Some(capability) if capability < self.capability => {
                return Some(Rejection::TooOld {
                    capability,
                    needed: self.capability,
                });
            }
            None if self.capability > (0, 0) => return Some(Rejection::CapabilityUnknown),
            _ => {}
        }
        let usable = allowance.or(gpu.usable_bytes());
        if let Some(usable_bytes) = usable.filter(|&bytes| bytes < self.room()) {
            return Some(Rejection::TooSmall {
                usable_bytes,
                needed_bytes: self.room(),
            });
        }
        (self.idle && gpu.processes.is_none()).then_some(Rejection::IdlenessUnknown)
    }

    /// Why a card that no lock rules out will not do, given its `shares` and the `room` they leave.
    pub(super) fn unmet(
        &self,
        gpu: &Gpu,
        shares: &[Share],
        room: Option<u64>,
    ) -> Option<Rejection> {
        if gpu.condition == Condition::Exclusive && gpu.processes > Some(0) {
            return Some(Rejection::InExclusiveUse);
        }
        let needed_bytes = self.room();
        match room {
            None if needed_bytes > 0 => Some(Rejection::MemoryUnknown),
            Some(room) if room < needed_bytes && could_make_room(gpu, shares, needed_bytes) => {
                Some(Rejection::NoRoom {
                    room_bytes: room,
                    needed_bytes,
                })
            }
            Some(room) if room < needed_bytes => Some(Rejection::LowMemory {
                free_bytes: room,
                needed_bytes,
            }),
            _ => (self.idle && gpu.other_jobs() > Some(0)).then_some(Rejection::NotIdle),
        }
    }
}

/// Whether the card might have `needed_bytes` free once all its `shares` have ended. If not, a
/// process without a lock is holding the memory.
fn could_make_room(gpu: &Gpu, shares: &[Share], needed_bytes: u64) -> bool {
    let mut figures = shares.iter().map(Share::used_bytes).chain([gpu.free_bytes]);
    let free_then = figures.try_fold(0, |sum: u64, bytes| Some(sum.saturating_add(bytes?)));
    !shares.is_empty() && free_then.is_none_or(|free| free >= needed_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_the_driver_keeps_is_not_waited_for() {
        let gpu = Gpu {
            free_bytes: Some(79 << 30),
            ..Gpu::idle(0, 80, 100)
        };
        let needs = Needs {
            free_bytes: 80 << 30,
            ..Needs::default()
        };
        assert_eq!(
            needs.never_met(&gpu, None),
            Some(Rejection::TooSmall {
                usable_bytes: 79 << 30,
                needed_bytes: 80 << 30
            })
        );
    }
}
