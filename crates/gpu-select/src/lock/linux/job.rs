//! Starts a command that inherits a lease's locks.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::{FdFlags, fcntl_setfd};

use super::Lease;
use crate::{Error, Result};

impl Lease {
    /// Replaces this process with `command`.
    pub(crate) fn exec(mut lease: Option<Self>, command: &mut Command) -> Result<Infallible> {
        let mut descriptors = Vec::new();
        if let Some(lease) = &mut lease {
            descriptors = lease.prepare_job(command)?;
            lease.tie_to(std::process::id())?;
        }
        let cause = keep_across_exec(&descriptors).map_or_else(|error| error, |()| command.exec());
        Err(Error::exec(command, cause))
    }

    pub(crate) fn spawn(mut self, mut command: Command) -> Result<Child> {
        let descriptors = self.prepare_job(&mut command)?;
        // The records are written before the child starts. It may make a selection of its own
        // at once, and must then find its job's token in them.
        self.write_records()?;
        // SAFETY: the closure only calls `fcntl`, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || keep_across_exec(&descriptors)) };
        let child = command
            .spawn()
            .map_err(|cause| Error::exec(&command, cause))?;
        if let Err(error) = self.tie_to(child.id()) {
            tracing::warn!("the job's locks will last only as long as its descriptors: {error}");
        }
        self.leave_to_job();
        Ok(child)
    }
}

fn keep_across_exec(descriptors: &[OwnedFd]) -> io::Result<()> {
    let keep = |descriptor| fcntl_setfd(descriptor, FdFlags::empty());
    Ok(descriptors.iter().try_for_each(keep)?)
}
