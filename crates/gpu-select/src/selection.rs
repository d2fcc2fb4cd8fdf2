//! The GPUs that were chosen, and handing them to a command.

use std::process::{Child, Command};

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
    /// or a descendant that inherited them lives, and selections inside it get these GPUs. Only Linux
    /// has this call.
    ///
    /// # Errors
    ///
    /// It returns only on failure: [`Error::Exec`], or as [`Selection::environment`] does.
    #[cfg(target_os = "linux")]
    pub fn exec(self, command: &mut Command, export: Export) -> Result<std::convert::Infallible> {
        command.envs(self.environment(export)?);
        Lease::exec(self.lease, command)
    }

    /// Starts `command` as a child, confined to these GPUs, and gives it the locks. They last as
    /// after `exec`, whatever becomes of this process.
    ///
    /// # Errors
    ///
    /// [`Error::Exec`], or as [`Selection::environment`] does.
    pub fn spawn(self, mut command: Command, export: Export) -> Result<Child> {
        command.envs(self.environment(export)?);
        match self.lease {
            Some(lease) => lease.spawn(command),
            None => command
                .spawn()
                .map_err(|cause| Error::exec(&command, cause)),
        }
    }
}
