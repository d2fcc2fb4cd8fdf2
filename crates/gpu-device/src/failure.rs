//! The one place where a driver error becomes an [`Error`].

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};

use crate::sealed::Sealed;
use crate::{DriverFailure, Error, Library, LoadedLibrary, Result, fork};

/// Turns the result of a driver call into a [`Result`] that says what was being done.
///
/// ```no_run
/// use gpu_device::{Device, During};
///
/// let device = Device::open(0)?;
/// device.stream()?.synchronize().during("wait for the step", device.context())?;
/// # Ok::<(), gpu_device::Error>(())
/// ```
pub trait During: Sealed {
    /// What the call gives when it succeeds.
    type Output;

    /// Names the operation, with a verb phrase that follows "failed to".
    ///
    /// Success costs one comparison. `context` may be any cudarc context.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if this or an earlier error ruined the context (unless
    /// [`abort_on_context_loss`] ends the process), [`Error::Forked`] in a forked child, and
    /// otherwise [`Error::Driver`].
    fn during(self, operation: &str, context: &CudaContext) -> Result<Self::Output>;
}

impl<T> Sealed for Result<T, DriverError> {}
impl Sealed for CUresult {}

impl<T> During for Result<T, DriverError> {
    type Output = T;

    #[inline]
    fn during(self, operation: &str, context: &CudaContext) -> Result<T> {
        self.map_err(|error| in_context(error, operation, context))
    }
}

impl During for CUresult {
    type Output = ();

    #[inline]
    fn during(self, operation: &str, context: &CudaContext) -> Result<()> {
        self.result().during(operation, context)
    }
}

/// Chooses whether losing `context` aborts the process, after one line on standard error.
///
/// A rank that only returns the error may leave its peers waiting in a collective for ever, whereas
/// a launcher ends the whole job when one rank dies. It is off until this is called, and then holds
/// for every user of the same driver context.
pub fn abort_on_context_loss(context: &CudaContext, abort: bool) {
    fates().entry(key(context)).or_default().abort = abort;
}

/// Checks, without waiting for the GPU, that no error has shown `context` to be unusable.
///
/// # Errors
///
/// [`Error::ContextLost`] or [`Error::Forked`], naming `operation`.
pub fn check_context(context: &CudaContext, operation: &str) -> Result<()> {
    fork::refuse_fork(operation)?;
    match fates()
        .get(&key(context))
        .and_then(|fate| fate.first_fault.clone())
    {
        Some(cause) => Err(Error::ContextLost {
            operation: operation.into(),
            cause,
        }),
        None => Ok(()),
    }
}

/// What is known about a driver context. Several `CudaContext` values can share one.
#[derive(Default)]
struct Fate {
    first_fault: Option<DriverFailure>,
    abort: bool,
}

fn fates() -> MutexGuard<'static, BTreeMap<Key, Fate>> {
    static FATES: Mutex<BTreeMap<Key, Fate>> = Mutex::new(BTreeMap::new());
    FATES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Identifies a context by its GPU's ordinal and its address. The address alone would not do: after
/// a lost context is closed, another GPU's context may get the same one.
type Key = (usize, usize);

fn key(context: &CudaContext) -> Key {
    (context.ordinal(), context.cu_ctx().addr())
}

/// The codes after which, by `cuda.h`, no further work on the context can succeed: uncorrectable
/// ECC and NVLink errors, contained errors, the faults of a running kernel, and MPS's end of a client.
fn is_fatal(code: u32) -> bool {
    matches!(
        code,
        214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911
    )
}

#[cold]
fn in_context(error: DriverError, operation: &str, context: &CudaContext) -> Error {
    let failure = match without_context(error, operation) {
        Error::Driver(failure) => failure,
        other => return other,
    };
    let mut fates = fates();
    let fate = fates.entry(key(context)).or_default();
    if fate.first_fault.is_none() && is_fatal(failure.code) {
        fate.first_fault = Some(failure.clone());
    }
    let (Some(cause), abort) = (fate.first_fault.clone(), fate.abort) else {
        return Error::Driver(failure);
    };
    drop(fates);
    let lost = Error::ContextLost {
        operation: operation.into(),
        cause,
    };
    if abort {
        tracing::error!("aborting: {lost}");
        // A buffered logger would lose the only account of why the job ended.
        let _ = writeln!(std::io::stderr(), "aborting: {lost}");
        std::process::abort();
    }
    lost
}

/// Maps the error of a call that needs no context.
#[cold]
pub(crate) fn without_context(error: DriverError, operation: &str) -> Error {
    // If the parent used CUDA through another library, this crate has not seen the fork, and "not
    // initialized" is the only sign of it. A driver that this very process loaded cannot have been
    // inherited, so there the error has another cause.
    let disowned = error.0 == CUresult::CUDA_ERROR_NOT_INITIALIZED
        && Library::Driver
            .load()
            .is_ok_and(LoadedLibrary::may_be_inherited);
    if fork::is_forked() || disowned {
        return Error::Forked {
            operation: operation.into(),
        };
    }
    let code = error.0 as u32;
    let words = |text: &CStr| text.to_string_lossy().into_owned();
    Error::Driver(DriverFailure {
        operation: operation.into(),
        code,
        name: error
            .error_name()
            .map_or_else(|_| format!("CUDA error {code}"), words),
        text: error
            .error_string()
            .map_or_else(|_| "no description".into(), words),
    })
}
