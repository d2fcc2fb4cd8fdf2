//! A new file that takes an old one's place once it is complete.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD};
use tempfile::{Builder, TempPath};

use super::{Target, interrupt};

/// The permissions of a new file, before the umask is applied.
const MODE: u32 = 0o666;
const PREFIX: &str = ".gradwire-";

#[derive(Debug)]
pub(crate) struct Draft {
    target: Target,
    file: File,
    /// The draft's temporary name. Where the file system allows, it has none until the end, so that
    /// not even `kill -9` leaves it behind.
    name: Option<TempPath>,
}

impl Draft {
    pub(super) fn create(target: Target, size: u64) -> Result<Self> {
        interrupt::defer();
        let create = || -> io::Result<_> {
            let (file, name) = match nameless(target.folder()) {
                Ok(file) => (file, None),
                Err(_) => named(target.folder()).map(|(file, name)| (file, Some(name)))?,
            };
            if let Some(old) = &target.old
                && old.permissions() != file.metadata()?.permissions()
            {
                file.set_permissions(old.permissions())?;
            }
            file.set_len(size)?;
            Ok((file, name))
        };
        let (file, name) = create().with_context(|| target.cannot_write())?;
        Ok(Self { target, file, name })
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    pub(super) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        interrupt::check()?;
        self.file
            .write_all_at(bytes, at)
            .with_context(|| self.target.cannot_write())
    }

    pub(super) fn truncate(&self, size: u64) -> Result<()> {
        (self.file.set_len(size)).with_context(|| self.target.cannot_write())
    }

    fn sync(&self) -> Result<()> {
        self.file
            .sync_all()
            .with_context(|| self.target.cannot_write())
    }

    /// Gives the draft a temporary name. This is the step that a full disk can fail, so it comes
    /// before any old file is replaced. The final rename needs no room.
    fn into_named(self) -> Result<NamedDraft> {
        let link = |name: &Path| {
            let handle = handle_path(&self.file);
            Ok(rustix::fs::linkat(
                CWD,
                handle,
                CWD,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = self
            .name
            .map_or_else(|| temporary_name(&self.target, link), Ok);
        Ok(NamedDraft {
            name: name.with_context(|| self.target.cannot_write())?,
            target: self.target,
        })
    }
}

struct NamedDraft {
    target: Target,
    name: TempPath,
}

impl NamedDraft {
    fn replace(self) -> Result<()> {
        let moved = self
            .name
            .persist(&self.target.path)
            .map_err(io::Error::from);
        moved.with_context(|| self.target.cannot_write())
    }

    /// Gives the old file a second name, so that it can be restored if the other rename fails.
    fn keep_old(&self) -> Result<Option<TempPath>> {
        let path = &self.target.path;
        let keep = |name: &Path| match fs::hard_link(path, name) {
            // Some file systems have no links.
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => fs::rename(path, name),
            linked => linked,
        };
        let kept = self
            .target
            .exists()
            .then(|| temporary_name(&self.target, keep));
        kept.transpose().with_context(|| self.target.cannot_write())
    }
}

/// Puts both files in their places, or neither.
///
/// The residual goes last. If the machine stops between the two renames, the same command
/// starts from the same residual again, and nothing is lost or counted twice.
pub(crate) fn commit(output: Draft, residual: Option<Draft>) -> Result<()> {
    output.sync()?;
    residual.iter().try_for_each(Draft::sync)?;
    interrupt::check()?;
    let output = output.into_named()?;
    let Some(residual) = residual.map(Draft::into_named).transpose()? else {
        return output.replace();
    };
    // If two runs began from the same residual, the later one would overwrite the earlier one's
    // update. So the residual is checked to be unchanged and then replaced, under one lock.
    let _alone = lock_folder(residual.target.folder());
    residual.target.check_unchanged()?;
    let (path, old) = (output.target.path.clone(), output.keep_old()?);
    let Err(error) = output.replace().and_then(|()| residual.replace()) else {
        return Ok(());
    };
    match old {
        Some(mut old) => {
            if fs::rename(&old, &path).is_err() {
                old.disable_cleanup(true);
                return Err(error.context(format!("the old output is now {:?}", &*old)));
            }
        }
        None => _ = fs::remove_file(path),
    }
    Err(error)
}

/// Keeps other runs from replacing a residual in `folder` while the handle lives. A run holds this
/// lock only for two renames. A lock that lasts longer is some other program's, so this gives up on
/// it and returns `None`.
fn lock_folder(folder: &Path) -> Option<File> {
    const ATTEMPTS: usize = 500;
    let handle = File::open(folder).ok()?;
    for _ in 0..ATTEMPTS {
        match handle.try_lock() {
            Ok(()) => return Some(handle),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(_)) => break,
        }
    }
    None
}

fn nameless(folder: &Path) -> io::Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .mode(MODE)
        .custom_flags(libc::O_TMPFILE)
        .open(folder)?;
    // A nameless file is linked into its folder through /proc, which must therefore be mounted.
    fs::metadata(handle_path(&file))?;
    Ok(file)
}

fn named(folder: &Path) -> io::Result<(File, TempPath)> {
    let file = Builder::new()
        .prefix(PREFIX)
        .permissions(Permissions::from_mode(MODE))
        .tempfile_in(folder)?;
    Ok(file.into_parts())
}

fn handle_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn temporary_name(
    beside: &Target,
    make: impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<TempPath> {
    Ok(Builder::new()
        .prefix(PREFIX)
        .make_in(beside.folder(), make)?
        .into_temp_path())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As on NFS, where every file has a name.
    fn named_draft(path: &Path) -> Draft {
        let target = Target::new(path).unwrap();
        let (file, name) = named(target.folder()).unwrap();
        Draft {
            target,
            file,
            name: Some(name),
        }
    }

    fn usual_draft(path: &Path) -> Draft {
        Draft::create(Target::new(path).unwrap(), 0).unwrap()
    }

    #[test]
    fn both_files_are_replaced_or_neither() {
        for make in [named_draft, usual_draft] {
            for (old, blocked) in [(Some("old"), true), (None, true), (Some("old"), false)] {
                let folder = tempfile::tempdir().unwrap();
                let paths = ["output", "residual"].map(|name| folder.path().join(name));
                old.inspect(|old| fs::write(&paths[0], old).unwrap());
                let [output, residual] = paths.each_ref().map(|path| make(path));
                output.write(0, b"new").unwrap();
                if blocked {
                    fs::create_dir(&paths[1]).unwrap();
                }

                assert_eq!(commit(output, Some(residual)).is_err(), blocked);
                let expected = if blocked { old } else { Some("new") };
                assert_eq!(fs::read_to_string(&paths[0]).ok().as_deref(), expected);
                let files = fs::read_dir(folder.path()).unwrap().count();
                assert_eq!(files, 1 + usize::from(expected.is_some()));
            }
        }
    }
}
