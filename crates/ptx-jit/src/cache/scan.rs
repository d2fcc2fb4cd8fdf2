//! What the key needs from each file, remembered so that unchanged headers are read once.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::xxh3_128;

use super::directives::{Include, has_piece_that_leads_outside, includes, names_in_macros};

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

/// A device and an inode.
pub(super) type FileId = (u64, u64);
/// A size and a change time, which unlike the modification time cannot be set back.
pub(super) type Stamp = (u64, i64, i64);

pub(super) fn id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

pub(super) fn stamp(file: &Metadata) -> Stamp {
    (file.len(), file.ctime(), file.ctime_nsec())
}

#[derive(Default)]
pub(crate) struct Scans(Mutex<HashMap<FileId, (Stamp, Arc<Scan>)>>);

impl Scans {
    /// `file` is the metadata of `path`.
    pub(super) fn read(&self, path: &Path, file: &Metadata) -> Option<Arc<Scan>> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, scan)) = known()
            .get(&id(file))
            .filter(|(then, _)| *then == stamp(file))
        {
            return Some(scan.clone());
        }
        let changed = Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32);
        let is_settled = SystemTime::UNIX_EPOCH
            .elapsed()
            .is_ok_and(|now| now.saturating_sub(changed) > SETTLED);
        let scan = Scan::of(&fs::read(path).ok()?);
        if is_settled {
            known().insert(id(file), (stamp(file), scan.clone()));
        }
        Some(scan)
    }
}

impl std::fmt::Debug for Scans {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scans").finish_non_exhaustive()
    }
}
