//! A look at the machine that takes nothing.

use crate::judge::{Request, Verdict};
use crate::lock::{self, CardState, Folder, Queue};
use crate::machine::Machine;
use crate::{Gpu, Holder, Rejection, Result, Score, Selector, Waiter};

/// One GPU as a request sees it.
#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    gpu: Gpu,
    score: Option<Score>,
    holder: Option<Holder>,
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

    /// Who holds its lock.
    pub fn holder(&self) -> Option<&Holder> {
        self.holder.as_ref()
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
                holder: states[at].holder().cloned(),
                rejection: verdict.rejections[at].clone(),
            })
            .collect()
    }
}

/// The GPUs, their holders and the queue, from [`Selector::survey`].
#[derive(Debug)]
pub struct Survey {
    selector: Selector,
    machine: Machine,
    request: Request,
    candidates: Vec<Candidate>,
    queue: Vec<Waiter>,
}

impl Survey {
    pub(crate) fn take(selector: Selector) -> Result<Self> {
        let (machine, request) = selector.open()?;
        let mut survey = Self {
            selector,
            machine,
            request,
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
        self.machine.requery_all();
        self.judge()
    }

    fn judge(&mut self) -> Result<()> {
        let gpus = self.machine.gpus();
        let folder = Folder::open(self.selector.lock_path())?;
        let states = lock::card_states(folder.as_ref(), gpus);
        self.queue = match &folder {
            Some(folder) => Queue::scan(folder, None)?.waiters(folder).collect(),
            None => Vec::new(),
        };
        let verdict = self
            .request
            .judge(gpus, &states, self.queue.iter().cloned());
        self.candidates = Candidate::all(&self.selector, gpus, &states, &verdict);
        Ok(())
    }
}
