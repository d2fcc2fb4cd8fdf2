//! A look at the machine that takes nothing.

use crate::lock::Queue;
use crate::scene::Scene;
use crate::{Candidate, Result, Selector, Waiter};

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
