//! Decides which GPUs a request may have, as pure functions of the cards, their locks and the queue.

use crate::gpu::Condition;
use crate::lock::{CardState, Waiter};
use crate::{Count, Gpu, Rejection};

/// What a caller asks for, with GPUs given by their positions in the machine's list.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) count: Count,
    pub(crate) visible: Option<Vec<usize>>,
    /// A GPU must be in each of these lists.
    pub(crate) only: Vec<Vec<usize>>,
    pub(crate) excluded: Vec<usize>,
    pub(crate) needs: Needs,
    /// The token of the `gpu-select run` job that the caller is inside.
    pub(crate) job: Option<String>,
}

/// What each GPU must offer.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) free_bytes: u64,
    pub(crate) capability: (u32, u32),
    pub(crate) idle: bool,
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) wanted: usize,
    /// One entry for each GPU of the machine.
    pub(crate) rejections: Vec<Option<Rejection>>,
    /// The enclosing job holds the locks already.
    pub(crate) inherited: bool,
}

impl Verdict {
    /// The GPUs that can be had now.
    pub(crate) fn available(&self) -> Vec<usize> {
        self.positions(|why| why.is_none())
    }

    /// The GPUs that can be had now or later.
    pub(crate) fn suitable(&self) -> Vec<usize> {
        self.positions(|why| why.is_none_or(Rejection::is_temporary))
    }

    pub(crate) fn is_met(&self) -> bool {
        self.available().len() >= self.wanted
    }

    fn positions(&self, keep: impl Fn(Option<&Rejection>) -> bool) -> Vec<usize> {
        (0..self.rejections.len())
            .filter(|&at| keep(self.rejections[at].as_ref()))
            .collect()
    }
}

impl Request {
    /// Judges every GPU. `ahead` yields the earlier waiters in order, and is read only as far as needed.
    pub(crate) fn judge(
        &self,
        gpus: &[Gpu],
        states: &[CardState],
        ahead: impl Iterator<Item = Waiter>,
    ) -> Verdict {
        let is_own = |at: usize| {
            self.job
                .as_deref()
                .is_some_and(|job| states[at].is_held_by(job))
        };
        let inherited = (0..gpus.len()).any(|at| is_own(at) && self.sees(at));
        let reject = |(at, gpu)| {
            self.lasting_rejection(at, gpu)
                .or_else(|| match &states[at] {
                    // Whatever fills the job's own cards is the job itself, so it must not wait for that.
                    _ if inherited => (!is_own(at)).then_some(Rejection::OutsideJob),
                    CardState::Free => self.needs.unmet_for_now(gpu),
                    CardState::Held { holder, .. } => Some(Rejection::Locked(holder.clone())),
                    CardState::Unusable(reason) => Some(Rejection::BadLockFile {
                        reason: reason.clone(),
                    }),
                })
        };
        let rejections = gpus.iter().enumerate().map(reject).collect();
        let mut verdict = Verdict {
            wanted: 0,
            rejections,
            inherited,
        };
        keep_one_kind(&mut verdict, gpus, self.count);
        verdict.wanted = match self.count {
            Count::Exactly(count) => count,
            Count::All => verdict.suitable().len().max(1),
        };
        if !inherited {
            reserve(&mut verdict, gpus, states, ahead);
        }
        verdict
    }

    fn sees(&self, at: usize) -> bool {
        self.visible
            .as_ref()
            .is_none_or(|visible| visible.contains(&at))
    }

    fn lasting_rejection(&self, at: usize, gpu: &Gpu) -> Option<Rejection> {
        let asked_for = self.only.iter().all(|list| list.contains(&at));
        Some(match &gpu.condition {
            _ if !asked_for => Rejection::NotAskedFor,
            _ if self.excluded.contains(&at) => Rejection::Excluded,
            Condition::Faulty(reason) => Rejection::Faulty {
                reason: reason.clone(),
            },
            Condition::Forbidden => Rejection::Forbidden,
            _ if !self.sees(at) => Rejection::Hidden,
            Condition::Prohibited => Rejection::Prohibited,
            Condition::Unpartitioned => Rejection::Unpartitioned,
            Condition::Shared | Condition::Exclusive => return self.needs.never_met(gpu),
        })
    }
}

impl Needs {
    fn never_met(&self, gpu: &Gpu) -> Option<Rejection> {
        if let Some(capability) = gpu.capability.filter(|&has| has < self.capability) {
            return Some(Rejection::TooOld {
                capability,
                needed: self.capability,
            });
        }
        if let Some(usable_bytes) = gpu.usable_bytes().filter(|&bytes| bytes < self.free_bytes) {
            return Some(Rejection::TooSmall {
                usable_bytes,
                needed_bytes: self.free_bytes,
            });
        }
        (self.idle && gpu.processes.is_none()).then_some(Rejection::IdlenessUnknown)
    }

    fn unmet_for_now(&self, gpu: &Gpu) -> Option<Rejection> {
        if gpu.condition == Condition::Exclusive && gpu.processes > Some(0) {
            return Some(Rejection::InExclusiveUse);
        }
        if let Some(free_bytes) = gpu.free_bytes.filter(|&free| free < self.free_bytes) {
            return Some(Rejection::LowMemory {
                free_bytes,
                needed_bytes: self.free_bytes,
            });
        }
        (self.idle && gpu.other_jobs() > Some(0)).then_some(Rejection::NotIdle)
    }

    /// Whether the verdict on `gpu` can change while its lock does not.
    pub(crate) fn depend_on_use_of(&self, gpu: &Gpu) -> bool {
        self.idle || self.free_bytes > 0 || gpu.condition == Condition::Exclusive
    }
}

/// A request for several gets whole cards if there are enough, and else MIG instances.
fn keep_one_kind(verdict: &mut Verdict, gpus: &[Gpu], count: Count) {
    let least = match count {
        Count::Exactly(1) => return,
        Count::Exactly(count) => count,
        Count::All => 1,
    };
    let (instances, whole): (Vec<_>, Vec<_>) = verdict
        .suitable()
        .into_iter()
        .partition(|&at| gpus[at].mig.is_some());
    let use_instances = whole.len() < least && instances.len() >= least;
    for at in if use_instances { whole } else { instances } {
        verdict.rejections[at] = Some(Rejection::OtherKind);
    }
}

/// Sets aside for each earlier waiter as many unlocked cards as it wants, from those it can use.
/// A waiter for four thus gathers cards as they come free, and what nobody ahead needs is left.
fn reserve(
    verdict: &mut Verdict,
    gpus: &[Gpu],
    states: &[CardState],
    mut ahead: impl Iterator<Item = Waiter>,
) {
    let mut unclaimed: Vec<usize> = (0..gpus.len())
        .filter(|&at| matches!(states[at], CardState::Free))
        .collect();
    while verdict.rejections.iter().any(Option::is_none)
        && let Some(waiter) = ahead.next()
    {
        let mut missing = waiter.wanted();
        for uuid in waiter.claims() {
            if missing > 0
                && let Some(found) = unclaimed.iter().position(|&at| gpus[at].uuid == *uuid)
            {
                verdict.rejections[unclaimed.remove(found)]
                    .get_or_insert_with(|| Rejection::Reserved(waiter.holder().clone()));
                missing -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Holder;
    use crate::lock::record::Ticket;

    /// What a newcomer can have of four cards, behind waiters given as (count, cards it can use).
    fn left_over(locked: &[usize], waiters: &[(usize, &[usize])]) -> Vec<usize> {
        let gpus: Vec<_> = (0..4).map(|index| Gpu::idle(index, 8, 100)).collect();
        let mut states = vec![CardState::Free; 4];
        for &at in locked {
            states[at] = CardState::Held {
                holder: Holder::UNKNOWN,
                job: None,
            };
        }
        let ahead = waiters.iter().map(|&(wanted, cards)| {
            let cards = cards.iter().map(|&at| gpus[at].uuid.clone()).collect();
            Waiter::new(
                Ticket {
                    wanted,
                    cards,
                    ..Ticket::default()
                },
                false,
            )
        });
        Request::default().judge(&gpus, &states, ahead).available()
    }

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
            needs.never_met(&gpu),
            Some(Rejection::TooSmall {
                usable_bytes: 79 << 30,
                needed_bytes: 80 << 30
            })
        );
    }

    #[test]
    fn a_waiter_for_four_gathers_the_free_cards() {
        assert_eq!(left_over(&[2], &[(4, &[0, 1, 2, 3])]), [0; 0]);
    }

    #[test]
    fn waiters_keep_only_as_many_as_they_want() {
        assert_eq!(
            left_over(&[], &[(1, &[3, 2, 1, 0]), (2, &[3, 2, 1, 0])]),
            [0]
        );
    }

    #[test]
    fn a_waiter_keeps_no_card_that_it_cannot_use() {
        assert_eq!(left_over(&[0], &[(2, &[0, 1])]), [2, 3]);
    }

    #[test]
    fn a_waiter_that_locks_alone_cannot_satisfy_keeps_nothing() {
        assert_eq!(left_over(&[], &[(4, &[0, 1, 2])]), [0, 1, 2, 3]);
    }
}
