//! Where to look for a library.

use std::env;
use std::path::{Path, PathBuf};

use super::names::{Library, SETTING};
use super::system;

#[derive(Debug, PartialEq)]
pub(super) enum Location {
    Folder(PathBuf),
    /// Wherever the dynamic linker finds a bare name.
    System,
}

/// The folders that a system keeps a library in, on either side of [`Location::System`].
#[derive(Default)]
pub(super) struct Folders {
    pub(super) before: Vec<PathBuf>,
    pub(super) after: Vec<PathBuf>,
}

/// The locations to try, best first.
pub(super) fn locations(library: Library) -> Vec<Location> {
    let Folders { before, after } = system::folders(library);
    let before = [path_list(SETTING), before].concat();

    let mut locations = Vec::new();
    let [before, after] = [before, after].map(|folders| folders.into_iter().map(Location::Folder));
    for location in before.chain([Location::System]).chain(after) {
        if !locations.contains(&location) {
            locations.push(location);
        }
    }
    locations
}

/// An empty entry is left out: it would mean the current folder, where anyone's file may lie.
pub(super) fn path_list(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value)
        .filter(|path| !path.as_os_str().is_empty())
        .collect()
}

/// The entries of `folder` whose names start with `prefix`, sorted.
pub(super) fn entries_starting(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| {
            entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(prefix.as_bytes())
        })
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
