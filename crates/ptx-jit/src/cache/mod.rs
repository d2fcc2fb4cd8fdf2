//! Keeps what NVRTC has compiled on disk.

mod directives;
mod entry;
mod key;
mod scan;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

pub(crate) use self::key::Key;
pub(crate) use self::scan::Scans;
use crate::Compiled;

const ENTRY_SUFFIX: &str = ".nvrtc";
const PARTIAL_SUFFIX: &str = ".nvrtc-partial";
const DEFAULT_MAX_BYTES: u64 = 512 << 20;

/// A folder of compiled programs, which any number of processes may share.
///
/// An entry is found by the source, the headers that it includes, the options, the target and the
/// compiler. A damaged entry is a miss, and a folder that cannot be written is no error. Entries
/// are code that will run, so use a folder that only people you trust can write to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache {
    folder: PathBuf,
    max_bytes: u64,
}

impl Cache {
    /// A cache of up to 512 MiB in this folder, which is made when it is first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            max_bytes: DEFAULT_MAX_BYTES,
        }
    }

    /// The cache in `PTX_JIT_CACHE_DIR`, or else in `ptx-jit` under `XDG_CACHE_HOME` or `~/.cache`,
    /// or `LOCALAPPDATA` on Windows.
    /// There is none if `PTX_JIT_CACHE_DIR` is set but empty, or the home folder does not exist.
    pub fn user() -> Option<Self> {
        if let Some(folder) = env::var_os("PTX_JIT_CACHE_DIR") {
            return (!folder.is_empty()).then(|| Self::new(folder));
        }
        Some(Self::new(system::user_caches()?.join("ptx-jit")))
    }

    /// Sets the size past which the entries that were used longest ago are removed.
    #[must_use]
    pub fn with_max_bytes(mut self, max_bytes: u64) -> Self {
        self.max_bytes = max_bytes;
        self
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn get(&self, key: Key) -> Option<Compiled> {
        let path = self.path(key);
        let compiled = entry::decode(key, &fs::read(&path).ok()?);
        if compiled.is_none() {
            tracing::warn!("ignoring the damaged cache entry {}", path.display());
        }
        // Eviction removes the oldest files first, so a hit renews the file's date. That fails in a
        // read-only cache, which is no reason to refuse the hit.
        let _ = system::touch(&path);
        compiled
    }

    pub(crate) fn put(&self, key: Key, compiled: &Compiled) {
        if let Err(error) = self
            .write(key, &entry::encode(key, compiled))
            .and_then(|()| self.evict())
        {
            tracing::warn!(%error, "cannot write to the cache in {}", self.folder.display());
        }
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{:032x}{ENTRY_SUFFIX}", key.0))
    }

    /// There is no `fsync`: after a crash, the checksum turns a torn entry into a miss.
    fn write(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() as u64 > self.max_bytes {
            return Ok(());
        }
        fs::create_dir_all(&self.folder)?;
        let mut file = system::shared_file()
            .suffix(PARTIAL_SUFFIX)
            .tempfile_in(&self.folder)?;
        file.write_all(bytes)?;
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// Removes the oldest entries until the cache fits its limit. Temporary files that a killed
    /// writer left count as entries. Files that this crate did not name are never touched.
    fn evict(&self) -> io::Result<()> {
        let mut files: Vec<_> = fs::read_dir(&self.folder)?
            .flatten()
            .filter(|entry| is_cache_file(&entry.path()))
            .filter_map(|entry| {
                let file = entry.metadata().ok()?;
                Some((file.modified().ok()?, file.len(), entry.path()))
            })
            .collect();
        files.sort_unstable();
        let mut total = 0_u64;
        for (_, size, path) in files.iter().rev() {
            total = total.saturating_add(*size);
            if total > self.max_bytes {
                // Another process may have removed it first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn is_cache_file(path: &Path) -> bool {
    let path = path.as_os_str().as_encoded_bytes();
    path.ends_with(ENTRY_SUFFIX.as_bytes()) || path.ends_with(PARTIAL_SUFFIX.as_bytes())
}
