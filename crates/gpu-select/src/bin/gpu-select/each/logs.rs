//! A sweep's folder: the output of each command, and which commands run or have succeeded.
//!
//! Commands are known by their text, so that lines may be added and moved. `succeeded` lists them,
//! and is only ever appended to. While a command runs, its log is locked, and a file beside the log
//! holds its text.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::lines::Line;

const SUCCEEDED: &str = "succeeded";
const RUNNING: &str = "running";
/// Starts an entry that takes back one success of a command. No command starts with `#`.
const FAILED_LATER: &[u8] = b"# failed later: ";

#[derive(Debug)]
pub(super) struct Logs {
    folder: PathBuf,
    /// The list of successes, whose lock keeps a second sweep out of the folder.
    _lock: File,
}

/// A command that an earlier sweep started, and that has outlived it.
#[derive(Debug)]
pub(super) struct Survivor {
    pub(super) text: Vec<u8>,
    pub(super) log: PathBuf,
}

impl Survivor {
    /// The log's lock lasts while any of the command's processes has its output open.
    pub(super) fn is_running(&self) -> bool {
        let is_locked = |log: File| matches!(log.try_lock_shared(), Err(TryLockError::WouldBlock));
        self.log.with_extension(RUNNING).exists() && File::open(&self.log).is_ok_and(is_locked)
    }
}

impl Logs {
    pub(super) fn open(folder: PathBuf) -> Result<Self> {
        let list = (fs::create_dir_all(&folder))
            .and_then(|()| open_list(&folder.join(SUCCEEDED)))
            .with_context(|| {
                format!("cannot keep logs in {folder:?}; name a folder with --logs")
            })?;
        if let Err(TryLockError::WouldBlock) = list.try_lock() {
            bail!("another sweep is using {folder:?}; wait for it, or name a folder with --logs");
        }
        Ok(Self {
            folder,
            _lock: list,
        })
    }

    pub(super) fn survivors(&self) -> Result<Vec<Survivor>> {
        let mut survivors = Vec::new();
        let cannot_read = || format!("cannot read {:?}", self.folder);
        for entry in fs::read_dir(&self.folder).with_context(cannot_read)? {
            let path = entry.with_context(cannot_read)?.path();
            if path.extension().is_some_and(|end| end == RUNNING)
                && let Ok(text) = fs::read(&path)
            {
                let log = path.with_extension("log");
                survivors.extend(Some(Survivor { text, log }).filter(Survivor::is_running));
            }
        }
        Ok(survivors)
    }

    /// Whether each line has succeeded. A command that is listed twice must succeed twice.
    pub(super) fn have_succeeded(&self, lines: &[&Line]) -> Result<Vec<bool>> {
        let path = self.folder.join(SUCCEEDED);
        let list = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let mut successes = HashMap::<&[u8], usize>::new();
        let entries = list.split_inclusive(|&byte| byte == b'\n');
        for entry in entries.filter_map(|entry| entry.strip_suffix(b"\n")) {
            let (text, change) = entry
                .strip_prefix(FAILED_LATER)
                .map_or((entry, 1), |text| (text, -1));
            let count = successes.entry(text).or_default();
            *count = count.saturating_add_signed(change);
        }
        let take_one = |line: &&Line| match successes.get_mut(&*line.text) {
            Some(left @ 1..) => {
                *left -= 1;
                true
            }
            _ => false,
        };
        Ok(lines.iter().map(take_one).collect())
    }

    /// Makes `LINE.log`, or `LINE-2.log` and so on, so that no earlier log is ever overwritten.
    pub(super) fn start(&self, line: &Line) -> Result<(File, PathBuf)> {
        let mut path = self.folder.join(format!("{}.log", line.number));
        let mut attempt = 1;
        let log = loop {
            match File::create_new(&path) {
                Ok(file) => break file,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                Err(error) => bail!("cannot make the log {path:?}: {error}"),
            }
            path.set_file_name(format!("{}-{attempt}.log", line.number));
        };
        // Some network file systems have no locks, which is no reason to refuse a sweep.
        let _ = log.try_lock();
        let running = path.with_extension(RUNNING);
        fs::write(&running, &line.text).with_context(|| format!("cannot write {running:?}"))?;
        Ok((log, path))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }
}

/// Records the end of the command that writes `log`. `succeeded` is `None` after an interrupt.
/// A repeat is a command whose success is already in the list.
pub(super) fn end(log: &Path, text: &[u8], is_repeat: bool, succeeded: Option<bool>) -> Result<()> {
    let entry = match (is_repeat, succeeded) {
        (false, Some(true)) => Some([text, b"\n"].concat()),
        (true, Some(false)) => Some([FAILED_LATER, text, b"\n"].concat()),
        _ => None,
    };
    if let Some(entry) = entry {
        let path = log.with_file_name(SUCCEEDED);
        append(&path, &entry).with_context(|| format!("cannot write to {path:?}"))?;
    }
    // Without the log's lock, a file that stays behind means nothing.
    let _ = fs::remove_file(log.with_extension(RUNNING));
    Ok(())
}

fn open_list(path: &Path) -> io::Result<File> {
    (File::options().read(true).append(true).create(true)).open(path)
}

fn append(path: &Path, entry: &[u8]) -> io::Result<()> {
    let mut list = open_list(path)?;
    let mut last = *b"\n";
    if let Some(at) = list.metadata()?.len().checked_sub(1) {
        list.read_exact_at(&mut last, at)?;
    }
    // An entry that a full disk cut short may be the start of another command. None has a NUL.
    let mending: &[u8] = if last == *b"\n" { b"" } else { b"\0\n" };
    list.write_all(&[mending, entry].concat())
}
