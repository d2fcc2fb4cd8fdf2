//! Where to look for a library.

use std::env;
use std::path::{Path, PathBuf};

use super::names::{Library, SETTING};

#[derive(Debug, PartialEq)]
pub(super) enum Location {
    Folder(PathBuf),
    /// Wherever the dynamic linker finds a bare name.
    System,
}

/// The locations to try, best first.
pub(super) fn locations(library: Library) -> Vec<Location> {
    let mut before = path_list(SETTING);
    let mut after = Vec::new();
    if library.comes_with_driver() {
        after.extend(
            [
                "/usr/lib/wsl/lib",
                "/run/opengl-driver/lib",
                "/usr/local/nvidia/lib64",
            ]
            .map(PathBuf::from),
        );
    } else {
        for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"]
            .into_iter()
            .flat_map(path_list)
        {
            before.extend(wheel_folders(&prefix, library));
            before.push(prefix.join("lib"));
        }
        for toolkit in ["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(path_list) {
            before.extend([toolkit.join("lib64"), toolkit.join("lib")]);
        }
        after.push("/usr/local/cuda/lib64".into());
        for prefix in python_prefixes() {
            after.extend(wheel_folders(&prefix, library));
        }
    }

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
fn path_list(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value)
        .filter(|path| !path.as_os_str().is_empty())
        .collect()
}

/// Where pip installs when no environment has been activated.
fn python_prefixes() -> impl Iterator<Item = PathBuf> {
    let on_path = path_list("PATH")
        .into_iter()
        .find(|bin| bin.is_absolute() && bin.join("python3").exists());
    let interpreter = on_path.and_then(|bin| bin.parent().map(Path::to_path_buf));
    let user = env::home_dir().map(|home| home.join(".local"));
    [interpreter, user, Some("/usr/local".into())]
        .into_iter()
        .flatten()
}

/// The library's folders under `PREFIX/lib/python*/*-packages/nvidia`.
fn wheel_folders(prefix: &Path, library: Library) -> Vec<PathBuf> {
    entries_starting(&prefix.join("lib"), "python")
        .iter()
        .flat_map(|python| {
            ["site-packages", "dist-packages"].map(|site| python.join(site).join("nvidia"))
        })
        .filter(|nvidia| nvidia.is_dir())
        .flat_map(|nvidia| {
            ["cu13", library.names().wheel_folder].map(|wheel| nvidia.join(wheel).join("lib"))
        })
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
