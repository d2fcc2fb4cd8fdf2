//! Takes GPUs: at once if it can, and else from a place in the queue.

use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use crate::judge::Verdict;
use crate::lock::record::{CardRecord, Owner, Ticket};
use crate::lock::{Card, Lease, Queue, QueueSlot, Turn, has_new_sharer};
use crate::machine::all_hidden;
use crate::scene::Scene;
use crate::{Count, Error, Rejection, Result, Selection, Selector, Shortage, Wait, group};

/// How often a waiter near the head of the queue looks at the locks.
const POLL: Duration = Duration::from_millis(40);
/// A waiter's pause grows by [`POLL`] for every so many waiters ahead of it, so that a long queue
/// costs little CPU time.
const WAITERS_A_POLL: usize = 8;
/// It also grows for every so many shares, which it reads at each look.
const CLAIMS_A_POLL: usize = 64;
/// The longest pause between looks. A waiter does not touch its file during a pause, so this must
/// stay well below the time after which others take it for stopped.
const SLOWEST_POLL: Duration = Duration::from_millis(400);
/// How often a waiter asks NVML about a card that is too full or busy.
const REQUERY: Duration = Duration::from_secs(1);
/// How long a finished job's memory and load may still show on its card. For that long, a waiter
/// keeps the card reserved although the card looks too full or busy.
const DRAIN: Duration = Duration::from_secs(3);
/// How often one attempt may choose again. It has to when a rival that chose without holding the
/// turn has taken the card or share first.
const MOST_ROUNDS: usize = 64;
/// What each sharer takes off a card's score. It exceeds any difference between scores, so jobs
/// spread over all cards before two share one.
const COST_OF_A_SHARER: f64 = 2.0;

/// The most cards, or shares of cards, that one call takes for further selections. Each keeps three
/// descriptors open, of which a process may have as few as 1,024.
pub(crate) const MOST_CARDS_AT_ONCE: usize = 64;

/// Returns nothing if `keep_waiting` ends the wait.
pub(crate) fn acquire(
    selector: &Selector,
    further_labels: Vec<String>,
    keep_waiting: &mut dyn FnMut(Option<&Shortage>) -> bool,
) -> Result<Vec<Selection>> {
    let mut bid = Bid::new(selector, further_labels)?;
    let started = Instant::now();
    let mut reported = None;
    let mut outcome = bid.attempt()?;
    loop {
        let unmet = match outcome {
            Outcome::Taken(selections) => return Ok(selections),
            Outcome::Unmet(unmet) => unmet,
        };
        if unmet.suitable().len() < unmet.wanted {
            return Err(Error::Unsuitable(bid.shortage(&unmet)));
        }
        let claims: usize = (bid.scene.states.iter().map(|state| state.claims.len())).sum();
        let slowness = 1 + bid.queue.len() / WAITERS_A_POLL + claims / CLAIMS_A_POLL;
        let poll = SLOWEST_POLL.min(POLL * slowness as u32);
        let pause = match selector.wait {
            Wait::Never => return Err(Error::Busy(bid.shortage(&unmet))),
            Wait::For(timeout) => match timeout.checked_sub(started.elapsed()) {
                Some(left) => left.min(poll),
                None => {
                    return Err(Error::TimedOut {
                        timeout,
                        shortage: bid.shortage(&unmet),
                    });
                }
            },
            Wait::Forever => poll,
        };
        bid.in_present_folder(|bid| bid.hold_place(&unmet))?;
        let causes = Some(causes(&unmet));
        let news = (causes != reported).then(|| bid.shortage(&unmet));
        reported = causes;
        if !keep_waiting(news.as_ref()) {
            return Ok(Vec::new());
        }
        std::thread::sleep(pause);
        outcome = bid.in_present_folder(Bid::poll)?;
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
    Taken(Vec<Selection>),
    Unmet(Verdict),
}

/// A request on its way to being met.
struct Bid {
    scene: Scene,
    ticket: Ticket,
    further_labels: Vec<String>,
    place: Option<QueueSlot>,
    queue: Queue,
}

impl Bid {
    fn new(selector: &Selector, further_labels: Vec<String>) -> Result<Self> {
        let mut scene = Scene::new(selector)?;
        if scene.request.visible.as_ref().is_some_and(Vec::is_empty) {
            return Err(all_hidden());
        }
        let queues = selector.wait != Wait::Never && Selector::CAN_LOCK;
        scene.follow_folder(queues || !selector.unlocked)?;
        let mut ticket = Ticket::new(Owner::this_process(selector.label.as_deref()));
        let needs = scene.request.needs;
        ticket.bytes = needs.share.map(|_| needs.room());
        Ok(Self {
            scene,
            ticket,
            further_labels,
            place: None,
            queue: Queue::default(),
        })
    }

    /// Runs a step of a wait, and runs it again if the lock folder was removed under it.
    fn in_present_folder<T>(&mut self, step: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            if self.scene.has_lost_folder() {
                self.scene.follow_folder(true)?;
                self.place = None;
            }
            match step(self) {
                Err(Error::LockDir { .. }) if self.scene.has_lost_folder() => {}
                result => return result,
            }
        }
    }

    fn look(&mut self) -> Verdict {
        self.scene.read_locks();
        let ahead = (self.scene.folder.as_ref()).map(|folder| self.queue.waiters(folder));
        self.scene.judge(ahead.into_iter().flatten())
    }

    /// Chooses and locks in one step, during which nobody else does.
    fn attempt(&mut self) -> Result<Outcome> {
        // Finding out the cards' links and free memory can be slow. It is done before taking the
        // turn, since all other requests wait while this one holds it.
        let request = &self.scene.request;
        if request.count != Count::Exactly(1) || request.needs.room() > 0 {
            let foreseen = self.look();
            if (2..foreseen.suitable().len()).contains(&foreseen.wanted) {
                self.scene.machine.learn_links(&foreseen.suitable());
            }
        }
        let folder = self.scene.folder.as_ref();
        let _turn = (folder.filter(|_| !self.scene.selector.unlocked)).and_then(Turn::take);
        let mut rounds = 0..MOST_ROUNDS;
        loop {
            if let Some(folder) = &self.scene.folder {
                self.queue = Queue::scan(folder, Some(self.ticket.arrival))?;
            }
            let verdict = self.look();
            if !verdict.is_met() || rounds.next().is_none() {
                return Ok(Outcome::Unmet(verdict));
            }
            let mut taken = Vec::new();
            if let Some(first) = self.take(&verdict, self.ticket.owner.clone(), &mut taken)? {
                self.place = None;
                let further = self.take_further(taken).unwrap_or_default();
                return Ok(Outcome::Taken([first].into_iter().chain(further).collect()));
            }
        }
    }

    /// Takes the further shares that fit beside the cards already `taken`, without reading the
    /// folder for each. It looks for rivals once, at the end. If it finds one, or anything fails, it
    /// gives all these shares back, and the caller's next request meets the cause.
    fn take_further(&mut self, mut taken: Vec<usize>) -> Option<Vec<Selection>> {
        let labels = std::mem::take(&mut self.further_labels);
        let is_wanted = !labels.is_empty() && self.ticket.bytes.is_some();
        if !is_wanted || Queue::scan(self.scene.folder.as_ref()?, None).ok()?.len() > 0 {
            return None;
        }
        let mut selections = Vec::new();
        let mut job = None;
        for label in labels {
            let verdict = self.scene.judge(std::iter::empty());
            if !verdict.is_met() || taken.len() + verdict.wanted > MOST_CARDS_AT_ONCE {
                break;
            }
            let owner = Owner::this_process(Some(&label));
            selections.push(self.take(&verdict, owner, &mut taken).ok()??);
            job = verdict.job;
        }
        taken.sort_unstable();
        taken.dedup();
        let Scene {
            machine,
            states,
            folder,
            ..
        } = &self.scene;
        let folder = folder.as_ref()?;
        let has_rival = |&at: &usize| {
            has_new_sharer(
                folder,
                machine.gpus()[at].uuid(),
                job.as_deref(),
                &states[at].claims,
            )
        };
        (selections.is_empty() || !taken.iter().any(has_rival)).then_some(selections)
    }

    /// Locks the best cards, and adds them to those that this call has `taken`.
    fn take(
        &mut self,
        verdict: &Verdict,
        owner: Owner,
        taken: &mut Vec<usize>,
    ) -> Result<Option<Selection>> {
        let Scene {
            selector,
            machine,
            states,
            ..
        } = &self.scene;
        let candidates = self.scene.candidates(verdict);
        let worth = |at: usize| {
            candidates[at].score_value() - COST_OF_A_SHARER * verdict.sharers[at] as f64
        };
        let scored = Vec::from_iter(verdict.available().into_iter().map(|at| (at, worth(at))));
        let chosen = group::best(&scored, verdict.wanted, |a, b| machine.closeness(a, b));
        let inherited = verdict.job.is_some();
        let mut lease = None;
        if let Some(folder) = self.scene.folder.as_ref().filter(|_| !selector.unlocked) {
            let cards = chosen.iter().map(|&at| Card {
                uuid: machine.gpus()[at].uuid(),
                known: &states[at].claims,
                is_ours: taken.contains(&at),
            });
            match Lease::take(folder, cards, self.record(verdict, &owner, &chosen)) {
                Ok(None) => return Ok(None),
                // The enclosing job holds these cards already, so the selection is safe without a
                // lock of its own. Its record would only have kept the job's other selections off
                // them.
                Err(error) if inherited && self.ticket.bytes.is_none() => {
                    tracing::warn!("other selections in this job may take the same GPUs: {error}");
                }
                locked => lease = locked?,
            }
        }
        let shares = Vec::from_iter(lease.iter().flat_map(Lease::shares));
        let selection = Selection::new(selector, &candidates, &chosen, lease, inherited);
        for (&at, share) in chosen.iter().zip(shares) {
            self.scene.states[at].claims.push(share);
        }
        taken.extend(chosen);
        Ok(Some(selection))
    }

    fn record(&self, verdict: &Verdict, owner: &Owner, chosen: &[usize]) -> CardRecord {
        let mut record = CardRecord::of_this_process(owner);
        record.bytes = self.scene.request.needs.share;
        record.within.clone_from(&verdict.job);
        if record.bytes.is_some() {
            let tenants = (chosen.iter()).flat_map(|&at| &self.scene.machine.gpus()[at].tenants);
            record.earlier = tenants.map(|tenant| tenant.pid).collect();
        }
        record
    }

    /// Looks without taking the turn, and makes an attempt only if that could succeed.
    fn poll(&mut self) -> Result<Outcome> {
        let began = Instant::now();
        let verdict = self.look();
        let is_promising = verdict.is_met();
        let scene = &mut self.scene;
        for at in (scene.request).decided_by_use(scene.machine.gpus(), &scene.states) {
            // A finished job's memory is usually freed soon after its lock. So NVML is asked often
            // just after a release, and then at growing intervals up to `REQUERY`.
            let history = &scene.histories[at];
            let since_release = history.released.map_or(Duration::MAX, |then| began - then);
            let is_due = began - history.queried >= REQUERY.min(since_release / 4);
            let is_in_the_way = verdict.rejections[at]
                .as_ref()
                .is_some_and(Rejection::depends_on_use);
            if is_promising || (is_due && is_in_the_way) {
                scene.requery(at);
            }
        }
        if is_promising {
            self.attempt()
        } else {
            Ok(Outcome::Unmet(verdict))
        }
    }

    /// Joins the queue or shows a sign of life, and tells later comers which cards it could use.
    fn hold_place(&mut self, verdict: &Verdict) -> Result<()> {
        let Some(folder) = &self.scene.folder else {
            return Ok(());
        };
        let gpus = self.scene.machine.gpus();
        let mut usable = verdict.suitable();
        usable.retain(|&at| {
            let why = verdict.rejections[at].as_ref();
            let released = self.scene.histories[at].released;
            !why.is_some_and(Rejection::is_outside_use)
                || released.is_some_and(|then| then.elapsed() < DRAIN)
        });
        let changed = (verdict.wanted, &verdict.job) != (self.ticket.wanted, &self.ticket.within)
            || usable.len() != self.ticket.cards.len()
            || usable
                .iter()
                .any(|&at| !self.ticket.cards.contains(&gpus[at].uuid));
        if changed {
            let candidates = self.scene.candidates(verdict);
            let score = |at: usize| candidates[at].score_value();
            usable.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
            self.ticket.cards = usable.iter().map(|&at| gpus[at].uuid.clone()).collect();
            self.ticket.wanted = verdict.wanted;
            self.ticket.within.clone_from(&verdict.job);
        }
        match &mut self.place {
            Some(place) => place.renew(folder, &self.ticket, changed)?,
            None => self.place = Some(QueueSlot::join(folder, &self.ticket)?),
        }
        Ok(())
    }

    fn shortage(&self, verdict: &Verdict) -> Shortage {
        Shortage {
            wanted: verdict.wanted,
            candidates: self.scene.candidates(verdict),
        }
    }
}
