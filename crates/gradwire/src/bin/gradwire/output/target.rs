//! A path that is to be replaced.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

#[derive(Debug)]
pub(crate) struct Target {
    given: PathBuf,
    /// Past all symbolic links, which stay as they are.
    pub(super) path: PathBuf,
    /// Of the file that is there now.
    pub(super) old: Option<Metadata>,
}

impl Target {
    pub(crate) fn new(given: &Path) -> Result<Self> {
        let (path, old) = resolve(given).with_context(|| format!("cannot write {given:?}"))?;
        Ok(Self {
            given: given.into(),
            path,
            old,
        })
    }

    pub(crate) fn exists(&self) -> bool {
        self.old.is_some()
    }

    /// Refuses to replace `other`, under whatever name. `both` says what the two are.
    pub(crate) fn keep_apart(&self, other: &Path, both: &str) -> Result<()> {
        let identity = |file: &Metadata| (file.dev(), file.ino());
        let same = match (&self.old, resolve(other)) {
            (Some(old), Ok((_, Some(other)))) => identity(old) == identity(&other),
            (_, Ok((path, _))) => path == self.path,
            (_, Err(_)) => false,
        };
        ensure!(
            !same,
            "{both} are the same file, {:?}; give each its own name",
            self.given
        );
        Ok(())
    }

    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn cannot_write(&self) -> String {
        format!("cannot write {:?}", self.given)
    }
}

fn resolve(path: &Path) -> Result<(PathBuf, Option<Metadata>)> {
    match fs::metadata(path) {
        Ok(old) => {
            ensure!(old.is_file(), "it is not a regular file");
            Ok((fs::canonicalize(path)?, Some(old)))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let path = std::path::absolute(path)?;
            let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
            let (folder, name) = (path.parent().zip(path.file_name()))
                .filter(|_| !names_folder)
                .context("it names a folder")?;
            match fs::read_link(&path) {
                Ok(link) => resolve(&folder.join(link)),
                Err(_) => Ok((
                    fs::canonicalize(folder).context("its folder")?.join(name),
                    None,
                )),
            }
        }
        Err(error) => Err(error.into()),
    }
}
