//! The builder that every use starts from.

use std::path::PathBuf;
use std::time::Duration;

use crate::acquire::{MOST_CARDS_AT_ONCE, acquire};
use crate::judge::{Needs, Request};
use crate::lock::{self, Folder};
use crate::machine::{Machine, all_hidden};
use crate::{Error, GpuId, LockDirStatus, Policy, Preference, Result, Selection, Shortage, Survey};

/// How many GPUs to take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Count {
    /// This many or none.
    Exactly(usize),
    /// Every suitable GPU, or none while one of them is busy.
    All,
}

impl Default for Count {
    fn default() -> Self {
        Self::Exactly(1)
    }
}

impl From<usize> for Count {
    fn from(count: usize) -> Self {
        Self::Exactly(count)
    }
}

/// What to do while too few GPUs are free.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Fail with [`Error::Busy`].
    #[default]
    Never,
    /// Queue for at most this long, then fail with [`Error::TimedOut`].
    For(Duration),
    /// Queue until they are free.
    Forever,
}

/// A request for GPUs. By default it locks the best one, and does not wait.
///
/// ```no_run
/// use gpu_select::{Selector, Wait};
///
/// let selection = Selector::new().count(2).min_free(20 << 30).wait(Wait::Forever).select()?;
/// for gpu in selection.gpus() {
///     println!("{}", gpu.uuid());
/// }
/// # Ok::<(), gpu_select::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Selector {
    count: Count,
    pub(crate) only: Vec<Vec<GpuId>>,
    excluded: Vec<GpuId>,
    needs: Needs,
    pub(crate) policy: Policy,
    pub(crate) preferences: Vec<Preference>,
    pub(crate) sample: Duration,
    pub(crate) unlocked: bool,
    pub(crate) wait: Wait,
    pub(crate) label: Option<String>,
    lock_dir: Option<PathBuf>,
}

impl Selector {
    /// Whether this system has the locks and the queue, as only Linux does. Elsewhere GPUs can be
    /// surveyed and chosen, and a request for a lock is [`Error::LocksUnsupported`]. A portable
    /// program passes this to [`lock`](Self::lock).
    pub const CAN_LOCK: bool = lock::ARE_SUPPORTED;

    /// The default request.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many GPUs to take: a number, or [`Count::All`].
    pub fn count(mut self, count: impl Into<Count>) -> Self {
        self.count = count.into();
        self
    }

    /// Chooses only among these GPUs. Each further call narrows the choice. A single one is
    /// locked and waited for like any other.
    pub fn only(mut self, gpus: impl IntoIterator<Item: Into<GpuId>>) -> Self {
        self.only.push(gpus.into_iter().map(Into::into).collect());
        self
    }

    /// Never chooses these GPUs. Pass a [`&Gpu`](crate::Gpu) that would not open, to choose again.
    pub fn exclude(mut self, gpus: impl IntoIterator<Item: Into<GpuId>>) -> Self {
        self.excluded.extend(gpus.into_iter().map(Into::into));
        self
    }

    /// Rejects GPUs that have fewer bytes free, or whose free memory cannot be found out.
    pub fn min_free(mut self, bytes: u64) -> Self {
        self.needs.free_bytes = bytes;
        self
    }

    /// Reserves this many bytes of each GPU instead of taking it whole, and shares the rest with other
    /// such requests. Count all that the job will allocate, its CUDA context included.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.needs.share = Some(bytes);
        self
    }

    /// Rejects GPUs that have a lower compute capability, or that do not report theirs.
    pub fn min_capability(mut self, major: u32, minor: u32) -> Self {
        self.needs.capability = (major, minor);
        self
    }

    /// Takes only GPUs with no other compute process, at most 10% load and at most 1 GiB in use.
    pub fn idle_only(mut self, idle_only: bool) -> Self {
        self.needs.idle = idle_only;
        self
    }

    /// How to rank the GPUs.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Adds a preference to [`Policy::Balanced`]. With another policy the request is invalid.
    pub fn prefer(mut self, preference: Preference) -> Self {
        self.preferences.push(preference);
        self
    }

    /// Watches the GPUs for this long first, and ranks them by their average load.
    pub fn sample_for(mut self, duration: Duration) -> Self {
        self.sample = duration;
        self
    }

    /// Whether to lock the chosen GPUs. A caller that takes no lock still avoids locked ones.
    pub fn lock(mut self, lock: bool) -> Self {
        self.unlocked = !lock;
        self
    }

    /// Whether to queue when too few GPUs are free.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// What other users see beside the lock. The default is this program's name.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// The lock folder, in place of `GPU_SELECT_LOCK_DIR` or else `/tmp/gpu-select`.
    /// Only callers with the same folder exclude each other.
    pub fn lock_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.lock_dir = Some(path.into());
        self
    }

    /// Chooses the GPUs and locks them, all or none.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`](crate::ErrorKind). A request that can never be met fails without waiting.
    pub fn select(&self) -> Result<Selection> {
        self.select_with_progress(|shortage| tracing::info!("waiting: {shortage}"))
    }

    /// Like [`Selector::select`], and calls `waiting` when the wait starts and when its cause changes.
    ///
    /// # Errors
    ///
    /// As for [`Selector::select`].
    pub fn select_with_progress(&self, mut waiting: impl FnMut(&Shortage)) -> Result<Selection> {
        loop {
            let report = |news: Option<&Shortage>| {
                news.into_iter().for_each(&mut waiting);
                true
            };
            if let Some(selection) = self.select_while(report)? {
                return Ok(selection);
            }
        }
    }

    /// Like [`Selector::select`], for a wait that can be called off. `keep_waiting` is called several
    /// times a second, with the shortage when the wait starts and when its cause changes. If it
    /// returns false, the request leaves the queue and the result is `None`.
    ///
    /// # Errors
    ///
    /// As for [`Selector::select`].
    pub fn select_while(
        &self,
        keep_waiting: impl FnMut(Option<&Shortage>) -> bool,
    ) -> Result<Option<Selection>> {
        Ok(self.select_several([], keep_waiting)?.pop())
    }

    /// Like [`Selector::select_while`], for a caller with many jobs to start. After a first share of
    /// [memory](Self::memory) it takes another for each of `further_labels`, as long as they fit at
    /// once and nobody waits, up to a few dozen. That is much cheaper than a selection for each,
    /// which would read all the earlier shares again. The result is empty if the wait was called off.
    ///
    /// # Errors
    ///
    /// As for [`Selector::select`].
    pub fn select_several(
        &self,
        further_labels: impl IntoIterator<Item = String>,
        mut keep_waiting: impl FnMut(Option<&Shortage>) -> bool,
    ) -> Result<Vec<Selection>> {
        let further_labels = further_labels.into_iter().take(MOST_CARDS_AT_ONCE);
        acquire(self, further_labels.collect(), &mut keep_waiting)
    }

    /// Ends a process that waits in this lock folder's queue, with `SIGTERM`. It needs no GPU.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `pid` is not waiting, is another user's, or goes on waiting.
    pub fn cancel(&self, pid: u32) -> Result<()> {
        lock::cancel(Folder::open(self.lock_path())?.as_ref(), pid)
    }

    /// Scores or rejects every GPU for this request and reads the queue, without taking anything.
    ///
    /// # Errors
    ///
    /// If there is no GPU, the driver is broken, the lock folder cannot be read, or the request is invalid.
    pub fn survey(&self) -> Result<Survey> {
        Survey::take(self)
    }

    /// Checks that this user can lock and queue in the lock folder, and makes it if it is missing.
    /// It needs no GPU.
    ///
    /// # Errors
    ///
    /// [`Error::LockDir`] if locks cannot be taken there, as on a full disk.
    pub fn check_lock_dir(&self) -> Result<LockDirStatus> {
        lock::check(&Folder::create(self.lock_path())?)
    }

    pub(crate) fn lock_path(&self) -> PathBuf {
        lock::folder_path(self.lock_dir.as_deref())
    }

    /// Opens the machine, and turns names of GPUs into positions in its list.
    pub(crate) fn open(&self) -> Result<(Machine, Request)> {
        if self.count == Count::Exactly(0) {
            return Err(Error::invalid("0 GPUs were asked for: the least is 1"));
        }
        if self.policy != Policy::Balanced && !self.preferences.is_empty() {
            return Err(Error::invalid("only the balanced policy takes preferences"));
        }
        if let Some(bytes) = self.needs.share {
            let conflicts = [
                (bytes == 0, "a share of memory cannot be 0 bytes"),
                (self.unlocked, "memory cannot be reserved without a lock"),
                (
                    self.needs.idle,
                    "a share of memory cannot ask for an idle GPU: others may join it",
                ),
            ];
            if let Some((_, conflict)) = conflicts.into_iter().find(|&(applies, _)| applies) {
                return Err(Error::invalid(conflict));
            }
        }
        let mut machine = Machine::open()?;
        let visible = machine.visible()?;
        let sees_none = visible.as_ref().is_some_and(Vec::is_empty);
        let find = |id: &GpuId| match machine.find(id) {
            Err(Error::Invalid { .. }) if sees_none => Err(all_hidden()),
            found => found,
        };
        let find_all = |ids: &[GpuId]| {
            ids.iter()
                .map(find)
                .collect::<Result<Vec<_>>>()
                .map(|found| found.concat())
        };
        let request = Request {
            count: self.count,
            visible,
            only: self
                .only
                .iter()
                .map(|ids| find_all(ids))
                .collect::<Result<_>>()?,
            excluded: find_all(&self.excluded)?,
            needs: self.needs,
            jobs: lock::enclosing_jobs(),
        };
        machine.sample_for(self.sample);
        Ok((machine, request))
    }
}
