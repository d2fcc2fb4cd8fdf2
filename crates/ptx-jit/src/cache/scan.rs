//! What the key needs from each file, remembered so that unchanged headers are read once.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::xxh3_128;

use super::directives::{Include, has_piece_that_leads_outside, includes, names_in_macros};
use super::system::{self, FileId};

/// How old a file must be before its scan is remembered. Some file systems keep times only this
/// finely, so a younger file could change again and keep the same time.
const SETTLED: Duration = Duration::from_secs(2);

pub(super) struct Scan {
    pub(super) hash: u128,
    pub(super) includes: Vec<Include>,
    pub(super) names_in_macros: Vec<Include>,
    pub(super) leads_outside: bool,
}

impl Scan {
    pub(super) fn of(text: &[u8]) -> Arc<Self> {
        Arc::new(Self {
            hash: xxh3_128(text),
            includes: includes(text).collect(),
            names_in_macros: names_in_macros(text).collect(),
            leads_outside: has_piece_that_leads_outside(text),
        })
    }
}

/// What tells one version of a file from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    pub(super) len: u64,
    /// The change time since 1970, which unlike the modification time cannot be set back.
    pub(super) changed: Duration,
}

#[derive(Default)]
pub(crate) struct Scans(Mutex<HashMap<FileId, (Stamp, Arc<Scan>)>>);

impl Scans {
    /// `id` is that of `path`.
    pub(super) fn read(&self, path: &Path, id: FileId) -> Option<Arc<Scan>> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let stamp = system::stamp(path)?;
        if let Some((_, scan)) = known().get(&id).filter(|(then, _)| *then == stamp) {
            return Some(scan.clone());
        }
        let is_settled = SystemTime::UNIX_EPOCH
            .elapsed()
            .is_ok_and(|now| now.saturating_sub(stamp.changed) > SETTLED);
        let scan = Scan::of(&fs::read(path).ok()?);
        if is_settled {
            known().insert(id, (stamp, scan.clone()));
        }
        Some(scan)
    }
}

impl std::fmt::Debug for Scans {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scans").finish_non_exhaustive()
    }
}
