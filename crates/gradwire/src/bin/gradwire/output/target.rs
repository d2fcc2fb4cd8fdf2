//! A path that is to be replaced.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

#[derive(Debug)]
pub(crate) struct Target {
    given: PathBuf,
    /// The path with its symbolic links resolved, so that a link stays and its target is replaced.
    pub(super) path: PathBuf,
    /// The metadata of the file that was there at the start, if any.
    pub(super) old: Option<Metadata>,
}

impl Target {
    pub(crate) fn new(given: &Path) -> Result<Self> {
        ensure!(
            given.as_os_str() != "-",
            "cannot write to standard output, since the header is written last; name a file, \
             or `./-` for one called \"-\""
        );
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

    /// Fails if the path no longer leads to the file that was there when this run began.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let version = |file: &Metadata| (file.dev(), file.ino(), file.modified().ok());
        let present = fs::metadata(&self.path).ok().filter(Metadata::is_file);
        ensure!(
            present.as_ref().map(version) == self.old.as_ref().map(version),
            "another program, such as a second `gradwire pack`, has changed {:?} during this run; \
             nothing was written, so run this command again",
            self.given
        );
        Ok(())
    }

    /// Gives the present file a second name beside it: `NAME.original`, or `NAME.original-2` and
    /// so on if that is taken. The new name goes on drop, unless it is kept.
    pub(crate) fn keep_original(&self) -> Result<TempPath> {
        let name = |number: u32| match number {
            1 => self.path.with_added_extension("original"),
            _ => self.path.with_added_extension(format!("original-{number}")),
        };
        let mut names = (1..u32::MAX).map(name);
        let unused = names.find(|name| name.symlink_metadata().is_err());
        let unused = unused.context("every name for the original is taken")?;
        let kept = link_or_copy(&self.path, &unused);
        kept.with_context(|| format!("cannot keep {:?} as {unused:?}", self.given))
    }

    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn cannot_write(&self) -> String {
        format!("cannot write {:?}", self.given)
    }
}

/// Some file systems have no hard links.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<TempPath> {
    if fs::hard_link(from, to).is_ok() {
        return TempPath::try_from_path(to);
    }
    let copy = File::create_new(to)?;
    let name = TempPath::try_from_path(to)?;
    fs::copy(from, to)?;
    copy.sync_all().map(|()| name)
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
