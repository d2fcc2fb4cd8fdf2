//! The error that gives a call's buffers back.

use std::fmt;

use crate::{Error, Result};

pub(super) fn outcome<B>(result: Result<()>, buffers: B) -> Result<B, Failure<B>> {
    match result {
        Ok(()) => Ok(buffers),
        Err(error) => Err(Failure::new(error, buffers)),
    }
}

/// Why a call was refused or failed, with its buffers, which no work uses any more.
///
/// A call that was refused has changed none of them. `?` turns this into an [`Error`].
pub struct Failure<B>(Box<(Error, B)>);

impl<B> Failure<B> {
    pub(super) fn new(error: Error, buffers: B) -> Self {
        Self(Box::new((error, buffers)))
    }

    /// The cause.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The cause, and the buffers in the order they were passed.
    pub fn into_parts(self) -> (Error, B) {
        *self.0
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.into_parts().0
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failure")
            .field(self.error())
            .finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<B> std::error::Error for Failure<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().source()
    }
}
