//! The GPUs that were chosen, and handing them to a command.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::{FdFlags, fcntl_setfd};

use crate::lock::Lease;
use crate::{Candidate, Error, Gpu, Result, Selector, reason};

/// How `CUDA_VISIBLE_DEVICES` names the chosen GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Export {
    /// By UUID, which means the same card in every order.
    #[default]
    Uuid,
    /// By index, with `CUDA_DEVICE_ORDER=PCI_BUS_ID`, for programs that parse the list as integers.
    Index,
}

/// One GPU or more, best first. Their locks last until this is dropped or the process ends.
#[derive(Debug)]
#[must_use = "dropping a selection releases its GPUs"]
pub struct Selection {
    gpus: Vec<Gpu>,
    reason: String,
    lease: Option<Lease>,
    inherited: bool,
}

impl Selection {
    /// `chosen` holds at least one position in `candidates`.
    pub(crate) fn new(
        selector: &Selector,
        candidates: &[Candidate],
        chosen: &[usize],
        lease: Option<Lease>,
        inherited: bool,
    ) -> Self {
        let gpus = chosen.iter().map(|&at| candidates[at].gpu().clone());
        Self {
            gpus: gpus.collect(),
            reason: reason::explain(selector, candidates, chosen, inherited),
            lease,
            inherited,
        }
    }

    /// The best of the chosen GPUs.
    pub fn gpu(&self) -> &Gpu {
        &self.gpus[0]
    }

    /// All of them.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// One line on why these were chosen, such as
    /// `the best of 4 available; GPU 2: score 0.98, 79.1 GiB free, 0% load`.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether the GPUs are locked, by this selection or by the `gpu-select run` job around it.
    pub fn is_locked(&self) -> bool {
        self.lease.is_some() || self.inherited
    }

    /// The environment variables that confine a child process to these GPUs. Keep the selection
    /// while the child runs. A child that selects for itself finds them locked: start that one with
    /// [`spawn`](Self::spawn).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for [`Export::Index`] where an index could mean another card: under MIG,
    /// behind a card that has failed, or without NVML in a process that sees only some cards.
    pub fn environment(&self, export: Export) -> Result<Vec<(&'static str, String)>> {
        let name = |gpu: &Gpu| match export {
            Export::Uuid => Ok(gpu.uuid.clone()),
            Export::Index => gpu.pci_index.map(|n| n.to_string()).ok_or_else(|| {
                Error::invalid(format!(
                    "CUDA's index for GPU {} is not certain (MIG is on, a card has failed, or \
                     NVML is missing): export UUIDs instead",
                    gpu.id()
                ))
            }),
        };
        let names = self.gpus.iter().map(name).collect::<Result<Vec<_>, _>>()?;
        let mut variables = vec![("CUDA_VISIBLE_DEVICES", names.join(","))];
        if export == Export::Index {
            variables.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
        }
        Ok(variables)
    }

    /// Replaces this process with `command`, confined to these GPUs. The locks last while the command
    /// or a descendant that inherited them lives, and selections inside it get these GPUs.
    ///
    /// # Errors
    ///
    /// It returns only on failure: [`Error::Exec`], or as [`Selection::environment`] does.
    pub fn exec(
        mut self,
        command: &mut Command,
        export: Export,
    ) -> Result<std::convert::Infallible> {
        command.envs(self.environment(export)?);
        let mut descriptors = Vec::new();
        if let Some(lease) = &mut self.lease {
            descriptors = lease.prepare_job(command)?;
            lease.tie_to(std::process::id())?;
        }
        let cause = keep_across_exec(&descriptors).map_or_else(|error| error, |()| command.exec());
        Err(cannot_run(command, cause))
    }

    /// Starts `command` as a child, confined to these GPUs, and gives it the locks. They last as
    /// after [`exec`](Self::exec), whatever becomes of this process.
    ///
    /// # Errors
    ///
    /// [`Error::Exec`], or as [`Selection::environment`] does.
    pub fn spawn(mut self, mut command: Command, export: Export) -> Result<Child> {
        command.envs(self.environment(export)?);
        if let Some(lease) = &mut self.lease {
            let descriptors = lease.prepare_job(&mut command)?;
            // The records are written before the child starts. It may make a selection of its own
            // at once, and must then find its job's token in them.
            lease.write_records()?;
            // SAFETY: the closure only calls `fcntl`, which is allowed between fork and exec.
            unsafe { command.pre_exec(move || keep_across_exec(&descriptors)) };
        }
        let child = command
            .spawn()
            .map_err(|cause| cannot_run(&command, cause))?;
        if let Some(mut lease) = self.lease {
            if let Err(error) = lease.tie_to(child.id()) {
                tracing::warn!(
                    "the job's locks will last only as long as its descriptors: {error}"
                );
            }
            lease.leave_to_job();
        }
        Ok(child)
    }
}

fn keep_across_exec(descriptors: &[OwnedFd]) -> io::Result<()> {
    let keep = |descriptor| fcntl_setfd(descriptor, FdFlags::empty());
    Ok(descriptors.iter().try_for_each(keep)?)
}

fn cannot_run(command: &Command, cause: io::Error) -> Error {
    Error::Exec {
        program: command.get_program().into(),
        cause,
    }
}
