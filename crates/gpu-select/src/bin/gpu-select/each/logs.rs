//! A sweep's folder: the output of each command, and the list of those that succeeded.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::lines::Line;

const SUCCEEDED: &str = "succeeded";

#[derive(Debug)]
pub(super) struct Logs {
    folder: PathBuf,
    /// Holds the text of each command that succeeded, so that lines may be added and moved.
    /// Its lock keeps a second sweep out of the folder.
    succeeded: File,
    /// How many bytes of that list to keep from earlier sweeps. The rest is cut off only when the
    /// first command starts, so a sweep that cannot start leaves the list whole.
    kept_len: Option<u64>,
}

impl Logs {
    pub(super) fn open(folder: PathBuf) -> Result<Self> {
        let mut options = File::options();
        options.read(true).append(true).create(true);
        let succeeded = (fs::create_dir_all(&folder))
            .and_then(|()| options.open(folder.join(SUCCEEDED)))
            .with_context(|| {
                format!("cannot keep logs in {folder:?}; name a folder with --logs")
            })?;
        if let Err(TryLockError::WouldBlock) = succeeded.try_lock() {
            bail!("another sweep is using {folder:?}; wait for it, or name a folder with --logs");
        }
        Ok(Self {
            folder,
            succeeded,
            kept_len: Some(0),
        })
    }

    /// Removes the lines that have succeeded. A command that is listed twice must succeed twice.
    pub(super) fn skip_succeeded(&mut self, lines: &mut Vec<Line>) -> Result<()> {
        let mut list = Vec::new();
        (self.succeeded.read_to_end(&mut list)).with_context(|| self.cannot_use_list())?;
        // A last entry without its newline was cut short, and may be the start of another command.
        list.truncate(
            list.iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |at| at + 1),
        );
        self.kept_len = Some(list.len() as u64);
        let mut successes = HashMap::<&[u8], usize>::new();
        for text in list.split(|&byte| byte == b'\n') {
            *successes.entry(text).or_default() += 1;
        }
        lines.retain(|line| match successes.get_mut(&*line.text) {
            Some(left @ 1..) => {
                *left -= 1;
                false
            }
            _ => true,
        });
        Ok(())
    }

    /// Makes `LINE.log`, or `LINE-2.log` and so on, so that no earlier log is ever overwritten.
    pub(super) fn start(&mut self, line: &Line) -> Result<(File, PathBuf)> {
        if let Some(len) = self.kept_len.take() {
            self.succeeded
                .set_len(len)
                .with_context(|| self.cannot_use_list())?;
        }
        let mut path = self.folder.join(format!("{}.log", line.number));
        let mut attempt = 1;
        loop {
            match File::create_new(&path) {
                Ok(file) => return Ok((file, path)),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                Err(error) => bail!("cannot make the log {path:?}: {error}"),
            }
            path.set_file_name(format!("{}-{attempt}.log", line.number));
        }
    }

    pub(super) fn note_success(&mut self, line: &Line) -> Result<()> {
        let written = self.succeeded.write_all(&[&line.text[..], b"\n"].concat());
        written.with_context(|| self.cannot_use_list())
    }

    pub(super) fn folder(&self) -> &std::path::Path {
        &self.folder
    }

    fn cannot_use_list(&self) -> String {
        format!("cannot use {:?}", self.folder.join(SUCCEEDED))
    }
}
