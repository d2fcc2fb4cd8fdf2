//! Decides which GPUs a request may have, as pure functions of the cards, their locks and the queue.

mod fairness;
mod needs;

use crate::gpu::Condition;
use crate::lock::{Claim, SHARE_SLOTS, Waiter};
use crate::{Count, Gpu, Rejection, Share, share};
use fairness::{Vacancy, serve_earlier_waiters};
pub(crate) use needs::Needs;

/// What the lock folder says about one card.
#[derive(Debug, Clone, Default)]
pub(crate) struct CardState {
    pub(crate) claims: Vec<Claim>,
    /// Why its lock file cannot be used.
    pub(crate) fault: Option<String>,
}

impl CardState {
    /// The claims that were made inside `job`, or on the host if that is `None`.
    pub(crate) fn claims_in(&self, job: Option<&str>) -> impl Iterator<Item = &Claim> {
        self.claims
            .iter()
            .filter(move |claim| claim.within() == job)
    }

    pub(crate) fn shares_in(&self, job: Option<&str>) -> Vec<Share> {
        self.claims_in(job).filter_map(Share::of).collect()
    }

    fn claim_of(&self, job: &str) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.is_of_job(job))
    }

    /// The claim that keeps sharers off the card. Inside a job no claim does that.
    fn whole_holder(&self, job: Option<&str>) -> Option<&Claim> {
        let mut claims = self.claims_in(None).filter(|_| job.is_none());
        claims.find(|claim| claim.reserved_bytes().is_none())
    }
}

/// What a caller asks for, with GPUs given by their positions in the machine's list.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) count: Count,
    pub(crate) visible: Option<Vec<usize>>,
    /// A GPU must be in each of these lists.
    pub(crate) only: Vec<Vec<usize>>,
    pub(crate) excluded: Vec<usize>,
    pub(crate) needs: Needs,
    /// The tokens of the `gpu-select run` jobs that the caller is inside, innermost first.
    pub(crate) jobs: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) wanted: usize,
    /// One entry for each GPU of the machine.
    pub(crate) rejections: Vec<Option<Rejection>>,
    /// For each GPU, how many the caller would share it with, counting earlier waiters.
    pub(crate) sharers: Vec<usize>,
    /// The token of the enclosing job, if the choice is among that job's GPUs.
    pub(crate) job: Option<String>,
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
        let job = self.enclosing_job(states);
        let reject = |(at, gpu): (usize, &Gpu)| {
            let state = &states[at];
            (self.lasting_rejection(at, gpu, state))
                .or_else(|| self.rejection_by_locks(gpu, state, job))
                .or_else(|| {
                    let (shares, room) = (state.shares_in(job), self.room(gpu, state, job));
                    let unmet = self.needs.unmet(gpu, &shares, room);
                    unmet.filter(|_| self.can_wait_in(job))
                })
        };
        let mut verdict = Verdict {
            wanted: 0,
            rejections: gpus.iter().enumerate().map(reject).collect(),
            sharers: Vec::new(),
            job: job.map(str::to_owned),
        };
        keep_one_kind(&mut verdict, gpus, self.count);
        verdict.wanted = match self.count {
            Count::Exactly(count) => count,
            Count::All => verdict.suitable().len().max(1),
        };

        let vacancy = |(gpu, state): (&Gpu, &CardState)| {
            let is_open = state.fault.is_none() && state.whole_holder(job).is_none();
            is_open.then(|| Vacancy {
                sharers: state.claims_in(job).count(),
                room: self.room(gpu, state, job).unwrap_or(0),
            })
        };
        let mut vacancies = Vec::from_iter(gpus.iter().zip(states).map(vacancy));
        if self.can_wait_in(job) {
            let ahead = ahead.filter(|waiter| waiter.within() == job);
            let rejections = &mut verdict.rejections;
            serve_earlier_waiters(gpus, self.needs, &mut vacancies, rejections, ahead);
        }
        let sharers = |left: Option<Vacancy>| left.map_or(0, |vacancy| vacancy.sharers);
        verdict.sharers = vacancies.into_iter().map(sharers).collect();
        verdict
    }

    /// The GPUs that no lock and no lasting property rules out, so that only their current memory,
    /// load or processes decide.
    pub(crate) fn decided_by_use(&self, gpus: &[Gpu], states: &[CardState]) -> Vec<usize> {
        let job = self.enclosing_job(states);
        let is_open = |&at: &usize| {
            let (gpu, state) = (&gpus[at], &states[at]);
            self.can_wait_in(job)
                && self.lasting_rejection(at, gpu, state).is_none()
                && self.rejection_by_locks(gpu, state, job).is_none()
        };
        (0..gpus.len()).filter(is_open).collect()
    }

    /// The innermost of the caller's jobs that still holds a GPU that the caller sees.
    fn enclosing_job(&self, states: &[CardState]) -> Option<&str> {
        let holds = |job: &&str| {
            (0..states.len()).any(|at| self.sees(at) && states[at].claim_of(job).is_some())
        };
        self.jobs.iter().map(String::as_str).find(holds)
    }

    /// Whether the request may wait. A request for whole cards inside a job may not: whatever is
    /// using those cards belongs to the same job, and ranks that waited for each other would never
    /// start.
    fn can_wait_in(&self, job: Option<&str>) -> bool {
        job.is_none() || self.needs.share.is_some()
    }

    /// The size of the enclosing job's share, which a share inside it must fit in.
    fn allowance(&self, state: &CardState) -> Option<u64> {
        let claims = self.jobs.iter().filter_map(|job| state.claim_of(job));
        let smallest = claims.filter_map(Claim::reserved_bytes).min();
        smallest.filter(|_| self.needs.share.is_some())
    }

    fn room(&self, gpu: &Gpu, state: &CardState, job: Option<&str>) -> Option<u64> {
        if self.needs.share.is_some() && state.claims.len() >= SHARE_SLOTS.into() {
            return Some(0);
        }
        share::room(gpu, &state.shares_in(job), self.allowance(state))
    }

    fn rejection_by_locks(
        &self,
        gpu: &Gpu,
        state: &CardState,
        job: Option<&str>,
    ) -> Option<Rejection> {
        if job.is_some_and(|job| state.claim_of(job).is_none()) {
            return Some(Rejection::OutsideJob);
        }
        if let Some(reason) = state.fault.clone() {
            return Some(Rejection::BadLockFile { reason });
        }
        // Exclusive mode admits one process, so such a card cannot be shared.
        let can_share = self.needs.share.is_some() && gpu.condition != Condition::Exclusive;
        let obstacle = if can_share {
            state.whole_holder(job)
        } else {
            state.claims_in(job).find(|_| self.can_wait_in(job))
        };
        obstacle.map(|claim| Rejection::Locked(claim.holder()))
    }

    fn sees(&self, at: usize) -> bool {
        self.visible
            .as_ref()
            .is_none_or(|visible| visible.contains(&at))
    }

    fn lasting_rejection(&self, at: usize, gpu: &Gpu, state: &CardState) -> Option<Rejection> {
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
            Condition::Shared | Condition::Exclusive => {
                return self.needs.never_met(gpu, self.allowance(state));
            }
        })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::record::Ticket;

    /// What a newcomer can have of four cards, behind waiters given as (count, cards it can use).
    fn left_over(locked: &[usize], waiters: &[(usize, &[usize])]) -> Vec<usize> {
        let gpus: Vec<_> = (0..4).map(|index| Gpu::idle(index, 8, 100)).collect();
        let mut states = vec![CardState::default(); 4];
        for &at in locked {
            states[at].claims.push(Claim::default());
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
