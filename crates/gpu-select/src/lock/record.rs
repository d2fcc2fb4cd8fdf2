//! What the lock files hold: one line of JSON, which anybody may have written.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::system;
use crate::holder::{Account, Holder};
use crate::process::Process;
use crate::text::printable;

/// The most bytes of a file that are read.
pub(crate) const LIMIT: u64 = 32 << 10;
/// The most characters of a name or label that are kept.
const TEXT_LIMIT: usize = 80;

/// The record in the first line of `bytes`. Unknown fields are left for later versions.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice(bytes.split(|&byte| byte == b'\n').next()?).ok()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    user: String,
    pub(crate) pid: u32,
    label: String,
    /// Seconds since 1970.
    since: u64,
}

/// The record in the file of a card or of a share.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CardRecord {
    pub(crate) owner: Owner,
    /// The token of a job that was started with the lock.
    pub(super) job: Option<String>,
    /// The fingerprint of that job's process.
    process: Option<String>,
    /// When the owner's process started, which tells it from others that have had its id.
    pub(crate) started: Option<u64>,
    /// The size of a share. A record without one is of a whole card.
    pub(crate) bytes: Option<u64>,
    /// The token of the job inside which the selection was made.
    pub(crate) within: Option<String>,
    /// NVML's ids of the processes that were on the card before this share, and so are not its own.
    #[serde(default)]
    pub(crate) earlier: Vec<u32>,
}

/// The record in a waiter's file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) owner: Owner,
    /// Nanoseconds on the host's monotonic clock.
    pub(crate) arrival: u64,
    pub(crate) wanted: usize,
    /// The UUIDs of the cards that it could use once they are unlocked, best first.
    pub(crate) cards: Vec<String>,
    /// The memory that it needs on each card, if it will share them.
    pub(crate) bytes: Option<u64>,
    /// The token of the job inside which it waits.
    pub(crate) within: Option<String>,
}

impl Owner {
    pub(crate) fn this_process(label: Option<&str>) -> Self {
        let program = std::env::args_os().next().unwrap_or_default();
        let program = Path::new(&program)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let short = |text: &str| text.chars().take(TEXT_LIMIT).collect();
        let label = short(label.unwrap_or(&program));
        Self {
            user: short(&system::user()),
            pid: std::process::id(),
            label,
            since: 0,
        }
        .as_of_now()
    }

    fn as_of_now(&self) -> Self {
        let since = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        Self {
            since,
            ..self.clone()
        }
    }
}

impl CardRecord {
    pub(crate) fn of_this_process(owner: &Owner) -> Self {
        Self {
            owner: owner.as_of_now(),
            started: Process::find(owner.pid).map(|process| process.started),
            ..Self::default()
        }
    }

    /// Makes `pid` the owner, and the record valid for as long as that process lives.
    pub(super) fn tie_to(&mut self, pid: u32) {
        self.owner.pid = pid;
        let process = Process::find(pid);
        self.started = process.map(|process| process.started);
        self.process = process.and_then(Process::fingerprint);
    }

    pub(super) fn job_lives(&self) -> bool {
        self.process.is_some()
            && self.process == Process::find(self.owner.pid).and_then(Process::fingerprint)
    }
}

impl Ticket {
    pub(crate) fn new(owner: Owner) -> Self {
        Self {
            owner,
            arrival: system::monotonic_time().as_nanos() as u64,
            ..Self::default()
        }
    }
}

impl From<&Owner> for Holder {
    fn from(owner: &Owner) -> Self {
        Self(Some(Box::new(Account {
            user: printable(&owner.user, TEXT_LIMIT),
            pid: owner.pid,
            label: printable(&owner.label, TEXT_LIMIT),
            since: SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(owner.since)),
        })))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{self, seeded};

    #[test]
    fn the_stored_formats_are_read_with_fields_from_later_versions() {
        let owner = r#""owner":{"user":"one","pid":7,"label":"train","since":60,"new":1}"#;
        let card: CardRecord =
            parse(format!("{{{owner},\"job\":\"j\"}}\nold tail").as_bytes()).unwrap();
        assert_eq!(Holder::from(&card.owner).to_string(), "one (pid 7, train)");
        assert_eq!((card.job.as_deref(), card.process), (Some("j"), None));
        let line = format!(r#"{{{owner},"arrival":5,"wanted":2,"cards":["GPU-a"]}}"#);
        let ticket: Ticket = parse(line.as_bytes()).unwrap();
        assert_eq!(
            (ticket.arrival, ticket.wanted, ticket.cards),
            (5, 2, vec!["GPU-a".into()])
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_record_reads_back_and_prints_as_text(
            user in r"(?s).{0,200}",
            label in r"[\x00-\x20\x7f-\x9f\u{202e}a]{0,200}",
            pid: u32,
            since: u64,
            cut: proptest::sample::Index,
        ) {
            let owner = Owner { user, pid, label, since };
            let record = CardRecord { owner, ..CardRecord::default() };
            let bytes = serde_json::to_vec(&record).unwrap();
            fuzzing::lock_record(&bytes);
            let reorders_text = Holder::from(&record.owner).to_string().contains('\u{202e}');
            prop_assert!(!reorders_text);
            prop_assert_eq!(parse::<CardRecord>(&bytes[..cut.index(bytes.len())]), None);
            prop_assert_eq!(parse(&bytes), Some(record));
        }
    }
}
