//! A GPU with a request's verdict on it.

use crate::judge::{CardState, Verdict};
use crate::lock::Claim;
use crate::{Gpu, Holder, Rejection, Score, Selector, Share};

/// One GPU as a request sees it.
#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    gpu: Gpu,
    score: Option<Score>,
    holder: Option<Holder>,
    shares: Vec<Share>,
    rejection: Option<Rejection>,
}

impl Candidate {
    /// The GPU's own figures.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Its score, unless it can never serve the request.
    pub fn score(&self) -> Option<&Score> {
        self.score.as_ref()
    }

    /// Who holds its lock: the holder of the whole card, or else one of its sharers.
    pub fn holder(&self) -> Option<&Holder> {
        self.holder.as_ref()
    }

    /// The jobs that share it.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// Why it cannot be had now.
    pub fn rejection(&self) -> Option<&Rejection> {
        self.rejection.as_ref()
    }

    pub(crate) fn score_value(&self) -> f64 {
        self.score().map_or(0.0, Score::value)
    }

    /// Every GPU, with the suitable ones scored against each other.
    pub(crate) fn all(
        selector: &Selector,
        gpus: &[Gpu],
        states: &[CardState],
        verdict: &Verdict,
    ) -> Vec<Self> {
        let suitable = verdict.suitable();
        let rivals: Vec<&Gpu> = suitable.iter().map(|&at| &gpus[at]).collect();
        let score = |gpu| selector.policy.score(&selector.preferences, gpu, &rivals);
        (gpus.iter().enumerate())
            .map(|(at, gpu)| Self {
                gpu: gpu.clone(),
                score: suitable.contains(&at).then(|| score(gpu)),
                holder: states[at].claims_in(None).next().map(Claim::holder),
                shares: states[at].shares_in(None),
                rejection: verdict.rejections[at].clone(),
            })
            .collect()
    }
}
