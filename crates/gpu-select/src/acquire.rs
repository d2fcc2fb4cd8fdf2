//! Takes GPUs: at once if it can, and else from a place in the queue.

use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use crate::judge::{Request, Verdict};
use crate::lock::record::{Owner, Ticket};
use crate::lock::{self, CardState, Folder, Lease, Place, Queue};
use crate::machine::{Machine, all_hidden};
use crate::{Candidate, Error, Rejection, Result, Selection, Selector, Shortage, Wait, group};

/// How often a waiter looks at the locks.
const POLL: Duration = Duration::from_millis(40);
/// How often it asks NVML about an unlocked card that is too full or busy.
const REQUERY: Duration = Duration::from_secs(1);
/// How long the memory and load of a job may outlast its lock. A waiter keeps its claim meanwhile.
const DRAIN: Duration = Duration::from_secs(3);

pub(crate) fn acquire(
    selector: &Selector,
    waiting: &mut dyn FnMut(&Shortage),
) -> Result<Selection> {
    let mut bid = Bid::new(selector)?;
    let started = Instant::now();
    let mut reported = None;
    let mut outcome = bid.attempt()?;
    loop {
        let unmet = match outcome {
            Outcome::Taken(selection) => return Ok(*selection),
            Outcome::Unmet(unmet) => unmet,
        };
        if unmet.suitable().len() < unmet.wanted {
            return Err(Error::Unsuitable(bid.shortage(&unmet)));
        }
        let pause = match selector.wait {
            Wait::Never => return Err(Error::Busy(bid.shortage(&unmet))),
            Wait::For(timeout) => match timeout.checked_sub(started.elapsed()) {
                Some(left) => left.min(POLL),
                None => {
                    return Err(Error::TimedOut {
                        timeout,
                        shortage: bid.shortage(&unmet),
                    });
                }
            },
            Wait::Forever => POLL,
        };
        bid.hold_place(&unmet)?;
        let causes = Some(causes(&unmet));
        if causes != reported {
            waiting(&bid.shortage(&unmet));
            reported = causes;
        }
        std::thread::sleep(pause);
        outcome = bid.poll()?;
    }
}

/// The kind of each rejection, without the figures that change from moment to moment.
fn causes(verdict: &Verdict) -> Vec<Option<Discriminant<Rejection>>> {
    verdict
        .rejections
        .iter()
        .map(|why| why.as_ref().map(discriminant))
        .collect()
}

enum Outcome {
    Taken(Box<Selection>),
    Unmet(Verdict),
}

/// A request on its way to being met.
struct Bid<'a> {
    selector: &'a Selector,
    machine: Machine,
    request: Request,
    /// Missing only while nobody has made it and this request has no need to.
    folder: Option<Folder>,
    ticket: Ticket,
    place: Option<Place>,
    queue: Queue,
    states: Vec<CardState>,
    last_locked: Vec<Option<Instant>>,
    last_queried: Vec<Instant>,
}

impl<'a> Bid<'a> {
    fn new(selector: &'a Selector) -> Result<Self> {
        let (machine, request) = selector.open()?;
        if request.visible.as_ref().is_some_and(Vec::is_empty) {
            return Err(all_hidden());
        }
        let count = machine.gpus().len();
        let mut bid = Self {
            selector,
            machine,
            request,
            folder: None,
            ticket: Ticket::new(Owner::this_process(selector.label.as_deref())),
            place: None,
            queue: Queue::default(),
            states: Vec::new(),
            last_locked: vec![None; count],
            last_queried: vec![Instant::now(); count],
        };
        bid.open_folder()?;
        Ok(bid)
    }

    fn open_folder(&mut self) -> Result<()> {
        let path = self.selector.lock_path();
        let only_reads = self.selector.unlocked && self.selector.wait == Wait::Never;
        self.folder = if only_reads {
            Folder::open(path)?
        } else {
            Some(Folder::create(path)?)
        };
        self.place = None;
        Ok(())
    }

    fn read_locks(&mut self) {
        self.states = lock::card_states(self.folder.as_ref(), self.machine.gpus());
        for (state, last) in self.states.iter().zip(&mut self.last_locked) {
            if state.holder().is_some() {
                *last = Some(Instant::now());
            }
        }
    }

    fn judge(&mut self) -> Verdict {
        let ahead = self
            .folder
            .as_ref()
            .map(|folder| self.queue.waiters(folder));
        let ahead = ahead.into_iter().flatten();
        self.request.judge(self.machine.gpus(), &self.states, ahead)
    }

    /// Chooses and locks in one step, during which nobody else does.
    fn attempt(&mut self) -> Result<Outcome> {
        // NVML can be slow, so links are learnt before others are made to wait.
        self.read_locks();
        let foreseen = self.judge();
        if (2..foreseen.suitable().len()).contains(&foreseen.wanted) {
            self.machine.learn_links(&foreseen.suitable());
        }
        let locks = !self.selector.unlocked && !foreseen.inherited;
        let _turn = self
            .folder
            .as_ref()
            .filter(|_| locks)
            .and_then(Folder::take_turn);
        // A round is lost only to a rival who went without a turn, and who then holds that card.
        let mut rounds = 0..=self.states.len();
        loop {
            if let Some(folder) = &self.folder {
                self.queue = Queue::scan(folder, Some(self.ticket.arrival))?;
            }
            self.read_locks();
            let verdict = self.judge();
            if !verdict.is_met() || rounds.next().is_none() {
                return Ok(Outcome::Unmet(verdict));
            }
            if let Some(selection) = self.take(&verdict)? {
                self.place = None;
                return Ok(Outcome::Taken(Box::new(selection)));
            }
        }
    }

    fn take(&self, verdict: &Verdict) -> Result<Option<Selection>> {
        let candidates = self.candidates(verdict);
        let scored: Vec<_> = verdict
            .available()
            .into_iter()
            .map(|at| (at, candidates[at].score_value()))
            .collect();
        let chosen = group::best(&scored, verdict.wanted, |a, b| self.machine.closeness(a, b));
        let mut lease = None;
        if let Some(folder) = &self.folder
            && !self.selector.unlocked
            && !verdict.inherited
        {
            let uuids: Vec<_> = chosen
                .iter()
                .map(|&at| candidates[at].gpu().uuid())
                .collect();
            lease = Lease::take(folder, &uuids, &self.ticket.owner)?;
            if lease.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(Selection::new(
            self.selector,
            &candidates,
            &chosen,
            lease,
            verdict.inherited,
        )))
    }

    /// A cheap look that disturbs nobody, and an attempt only if that looks promising.
    fn poll(&mut self) -> Result<Outcome> {
        if !self.folder.as_ref().is_some_and(Folder::is_in_place) {
            self.open_folder()?;
        }
        self.read_locks();
        let began = Instant::now();
        self.requery_unlocked(|bid, at| {
            let since_locked = bid.last_locked[at].map_or(Duration::MAX, |last| last.elapsed());
            bid.request.needs.depend_on_use_of(&bid.machine.gpus()[at])
                && bid.last_queried[at].elapsed() >= REQUERY.min(since_locked / 4)
        });
        let verdict = self.judge();
        if !verdict.is_met() {
            return Ok(Outcome::Unmet(verdict));
        }
        self.requery_unlocked(|bid, at| bid.last_queried[at] < began);
        self.attempt()
    }

    fn requery_unlocked(&mut self, is_due: impl Fn(&Self, usize) -> bool) {
        for at in 0..self.states.len() {
            if matches!(self.states[at], CardState::Free) && is_due(self, at) {
                self.machine.requery(at);
                self.last_queried[at] = Instant::now();
            }
        }
    }

    /// Joins the queue or shows a sign of life, and tells later comers which cards it could use.
    fn hold_place(&mut self, verdict: &Verdict) -> Result<()> {
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        let gpus = self.machine.gpus();
        let mut usable = verdict.suitable();
        usable.retain(|&at| {
            !verdict.rejections[at]
                .as_ref()
                .is_some_and(Rejection::is_outside_use)
                || self.last_locked[at].is_some_and(|last| last.elapsed() < DRAIN)
        });
        let changed = verdict.wanted != self.ticket.wanted
            || usable.len() != self.ticket.cards.len()
            || usable
                .iter()
                .any(|&at| !self.ticket.cards.contains(&gpus[at].uuid));
        if changed {
            let candidates = self.candidates(verdict);
            usable.sort_by(|&a, &b| {
                candidates[b]
                    .score_value()
                    .total_cmp(&candidates[a].score_value())
            });
            self.ticket.cards = usable.iter().map(|&at| gpus[at].uuid.clone()).collect();
            self.ticket.wanted = verdict.wanted;
        }
        match &mut self.place {
            Some(place) => place.renew(folder, &self.ticket, changed)?,
            None => self.place = Some(Place::join(folder, &self.ticket)?),
        }
        Ok(())
    }

    fn candidates(&self, verdict: &Verdict) -> Vec<Candidate> {
        Candidate::all(self.selector, self.machine.gpus(), &self.states, verdict)
    }

    fn shortage(&self, verdict: &Verdict) -> Shortage {
        Shortage {
            wanted: verdict.wanted,
            candidates: self.candidates(verdict),
        }
    }
}
