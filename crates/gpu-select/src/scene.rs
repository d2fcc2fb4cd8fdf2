//! The cards and their locks as one request sees them, kept up to date from look to look.

use std::time::Instant;

use crate::judge::{CardState, Request, Verdict};
use crate::lock::{self, Claim, Folder};
use crate::machine::Machine;
use crate::{Candidate, Result, Selector, Waiter, share};

#[derive(Debug)]
pub(crate) struct Scene {
    pub(crate) selector: Selector,
    pub(crate) machine: Machine,
    pub(crate) request: Request,
    /// Missing only while nobody has made it and this request has no need to.
    pub(crate) folder: Option<Folder>,
    /// Lock folders that were removed or renamed since the first look. Their locks still hold.
    former_folders: Vec<Folder>,
    pub(crate) states: Vec<CardState>,
    pub(crate) histories: Vec<History>,
}

/// What is remembered about one card.
#[derive(Debug, Clone)]
pub(crate) struct History {
    /// The claims of the last look, before their use was measured.
    claims: Vec<Claim>,
    /// When a claim was last seen to have ended.
    pub(crate) released: Option<Instant>,
    pub(crate) queried: Instant,
    /// Whether free memory that NVML does not report has been sought since that query.
    sought_memory: bool,
}

impl Scene {
    pub(crate) fn new(selector: &Selector) -> Result<Self> {
        let (machine, request) = selector.open()?;
        let history = History {
            claims: Vec::new(),
            released: None,
            queried: Instant::now(),
            sought_memory: false,
        };
        let count = machine.gpus().len();
        Ok(Self {
            selector: selector.clone(),
            machine,
            request,
            folder: None,
            former_folders: Vec::new(),
            states: vec![CardState::default(); count],
            histories: vec![history; count],
        })
    }

    pub(crate) fn has_lost_folder(&self) -> bool {
        (self.folder.as_ref()).is_some_and(|folder| !folder.is_in_place())
    }

    /// Opens the lock folder, unless the one that is open is still in its place.
    pub(crate) fn follow_folder(&mut self, create: bool) -> Result<()> {
        if self.has_lost_folder() {
            self.former_folders.extend(self.folder.take());
        }
        if self.folder.is_none() {
            let path = self.selector.lock_path();
            self.folder = if create {
                Some(Folder::create(path)?)
            } else {
                Folder::open(path)?
            };
        }
        Ok(())
    }

    pub(crate) fn read_locks(&mut self) {
        for at in 0..self.states.len() {
            let read = self.read_claims(at);
            self.states[at].fault = read.as_ref().err().map(ToString::to_string);
            let (claims, history) = (read.unwrap_or_default(), &mut self.histories[at]);
            if claims != history.claims {
                if history.claims.iter().any(|old| !claims.contains(old)) {
                    history.released = Some(Instant::now());
                }
                history.claims.clone_from(&claims);
                self.states[at].claims = claims;
                self.measure_shares(at);
            }
        }
        // Asking the driver makes a context, so it is done only for a card that could be taken.
        for at in self
            .request
            .decided_by_use(self.machine.gpus(), &self.states)
        {
            let needs_memory = self.request.needs.room() > 0;
            if needs_memory && !std::mem::replace(&mut self.histories[at].sought_memory, true) {
                self.machine.seek_free_memory(at);
            }
        }
    }

    fn read_claims(&self, at: usize) -> Result<Vec<Claim>> {
        let uuid = self.machine.gpus()[at].uuid();
        let mut claims = Vec::new();
        for folder in (self.folder.iter().chain(&self.former_folders)).filter(|_| !uuid.is_empty())
        {
            claims.extend(lock::claims(folder, uuid)?);
        }
        let Some(folder) = &self.folder else {
            return Ok(claims);
        };
        let earlier = self.histories[at].claims.iter();
        for known in earlier.filter(|claim| claim.outlives_its_file(folder, uuid)) {
            claims.retain(|claim| !known.accounts_for(claim));
            claims.push(known.clone());
        }
        Ok(claims)
    }

    /// Asks NVML about a card again. [`read_locks`](Self::read_locks) must follow.
    pub(crate) fn requery(&mut self, at: usize) {
        self.machine.requery(at);
        self.measure_shares(at);
        self.histories[at].queried = Instant::now();
        self.histories[at].sought_memory = false;
    }

    /// Finds how much memory each share of a card uses. Shares on the host and shares inside each
    /// enclosing job are measured separately, since a process counts towards one of each.
    fn measure_shares(&mut self, at: usize) {
        let jobs = self.request.jobs.iter().map(|token| Some(token.as_str()));
        for job in jobs.chain([None]) {
            let claims = self.states[at].claims.iter_mut();
            let shares = claims.filter(|c| c.within() == job && c.reserved_bytes().is_some());
            share::measure_use(&self.machine.gpus()[at], &mut Vec::from_iter(shares));
        }
    }

    pub(crate) fn judge(&self, ahead: impl Iterator<Item = Waiter>) -> Verdict {
        self.request.judge(self.machine.gpus(), &self.states, ahead)
    }

    pub(crate) fn candidates(&self, verdict: &Verdict) -> Vec<Candidate> {
        Candidate::all(&self.selector, self.machine.gpus(), &self.states, verdict)
    }
}
