//! What the linker gives back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_device::CudaContext;

use crate::{Module, Result, Signature};

/// The result of a link.
#[derive(Clone)]
pub struct Linked {
    pub(super) cubin: Vec<u8>,
    pub(super) signatures: Vec<Signature>,
    pub(super) info_log: String,
    pub(super) error_log: String,
    pub(super) wall_time: Duration,
}

impl Linked {
    /// The machine code, which [`Module::from_cubin`] loads again.
    pub fn cubin(&self) -> &[u8] {
        &self.cubin
    }

    /// The whole info log.
    pub fn info_log(&self) -> &str {
        &self.info_log
    }

    /// The whole error log, which after a success holds only warnings.
    pub fn error_log(&self) -> &str {
        &self.error_log
    }

    /// How long the link took.
    pub fn wall_time(&self) -> Duration {
        self.wall_time
    }

    /// Loads the code on a context.
    ///
    /// # Errors
    /// [`Error::WrongArch`](crate::Error::WrongArch) if it was linked for another GPU, or the
    /// driver's error.
    pub fn load(&self, context: &Arc<CudaContext>) -> Result<Module> {
        Module::load(context, &self.cubin, self.signatures.clone(), Vec::new())
    }
}

impl fmt::Debug for Linked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Linked({} bytes in {:?})",
            self.cubin.len(),
            self.wall_time
        )
    }
}
