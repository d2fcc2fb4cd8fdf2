//! What the cache needs from the file systems of Windows.

use std::fs::File;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use windows_sys::Win32::Storage::FileSystem::{
    FILE_BASIC_INFO, FILE_READ_ATTRIBUTES, FILE_WRITE_ATTRIBUTES, FileBasicInfo,
    GetFileInformationByHandleEx,
};

use super::scan::Stamp;

/// The path with every link resolved.
pub(super) type FileId = PathBuf;

pub(super) fn id(path: &Path) -> Option<FileId> {
    path.canonicalize().ok()
}

pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    // Windows counts tenths of a microsecond from the year 1601.
    const UNIX_EPOCH: i64 = 116_444_736_000_000_000;
    let file = open(path, FILE_READ_ATTRIBUTES).ok()?;
    let mut times = FILE_BASIC_INFO::default();
    let (out, size) = ((&raw mut times).cast(), size_of_val(&times) as u32);
    // SAFETY: the file is open, and `out` has the type and the size that this query fills.
    if unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, out, size) } == 0
    {
        return None;
    }
    // FAT keeps no change time.
    let ticks = times.ChangeTime.max(times.LastWriteTime);
    Some(Stamp {
        len: file.metadata().ok()?.len(),
        changed: Duration::from_nanos(ticks.abs_diff(UNIX_EPOCH)) * 100,
    })
}

pub(super) fn user_caches() -> Option<PathBuf> {
    (env::var_os("LOCALAPPDATA").map(PathBuf::from)).filter(|folder| folder.is_absolute())
}

pub(super) fn touch(path: &Path) -> io::Result<()> {
    open(path, FILE_WRITE_ATTRIBUTES)?.set_modified(SystemTime::now())
}

/// A new file has the permissions of its folder.
pub(super) fn shared_file() -> tempfile::Builder<'static, 'static> {
    tempfile::Builder::new()
}

fn open(path: &Path, access: u32) -> io::Result<File> {
    File::options().access_mode(access).open(path)
}
