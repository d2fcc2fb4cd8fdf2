//! A look at the machine that takes nothing.

use crate::judge::{CardState, Verdict};
use crate::lock::{Claim, Queue};
use crate::scene::Scene;
use crate::{Gpu, Holder, Rejection, Result, Score, Selector, Share, Waiter};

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

/// The GPUs, their holders and the queue, from [`Selector::survey`].
#[derive(Debug)]
pub struct Survey {
    scene: Scene,
    candidates: Vec<Candidate>,
    queue: Vec<Waiter>,
}

impl Survey {
    pub(crate) fn take(selector: &Selector) -> Result<Self> {
        let mut survey = Self {
            scene: Scene::new(selector)?,
            candidates: vec![],
            queue: vec![],
        };
        survey.judge()?;
        Ok(survey)
    }

    /// Every GPU and MIG instance, in the order of `nvidia-smi`.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// Those who wait, first come first.
    pub fn queue(&self) -> &[Waiter] {
        &self.queue
    }

    /// Looks again. Loads are averaged with the earlier looks, and all else is replaced.
    ///
    /// # Errors
    ///
    /// [`Error::LockDir`](crate::Error::LockDir) if the lock folder cannot be read.
    pub fn requery(&mut self) -> Result<()> {
        (0..self.candidates.len()).for_each(|at| self.scene.requery(at));
        self.judge()
    }

    fn judge(&mut self) -> Result<()> {
        self.scene.follow_folder(false)?;
        self.scene.read_locks();
        self.queue = match &self.scene.folder {
            Some(folder) => Queue::scan(folder, None)?.waiters(folder).collect(),
            None => Vec::new(),
        };
        let verdict = self.scene.judge(self.queue.iter().cloned());
        self.candidates = self.scene.candidates(&verdict);
        Ok(())
    }
}
