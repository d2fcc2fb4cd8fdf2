//! The buffers that a call can own.

use gpu_device::CudaStream;

use super::backend::sealed::Engine;
use crate::Result;

/// A buffer of `T` that a pipeline on `D` can read.
///
/// On a GPU that is a `CudaSlice`, `DeviceBuffer` or `ForeignSlice`, one of those in an `Arc` so
/// that several calls can read it at once, or a `PinnedBuffer`, which is copied through staging
/// memory. On a CPU it is a `Vec` or a boxed slice, or either in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "a pipeline on `{D}` cannot read `{Self}`",
    note = "a call owns its buffers until it ends, so pass them by value"
)]
pub trait Input<D: Engine, T: 'static>: sealed::Buffer {
    /// Gives the pipeline the values to read.
    fn lend(&mut self) -> D::Ref<'_, T>;
}

/// A buffer of `T` that a pipeline on `D` can write: any [`Input`] that is not in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "a pipeline on `{D}` cannot write `{Self}`",
    note = "a call owns its outputs alone until it ends, so pass them by value"
)]
pub trait Output<D: Engine, T: 'static>: Input<D, T> {
    /// Gives the pipeline the values to write.
    fn lend_mut(&mut self) -> D::Mut<'_, T>;
}

/// A [residual](crate::Residual) of `F` that a call owns: `()` for none, [`InPlace`] or [`Separate`].
pub trait Feedback<D: Engine, F: 'static>: sealed::Residual {
    /// Gives the pipeline the old residual, if that is apart, and the new one.
    fn lend_both(&mut self) -> LentResidual<'_, D, F>;
}

/// The old residual if it is apart, and the new one.
type LentResidual<'a, D, F> = (
    Option<<D as Engine>::Ref<'a, F>>,
    Option<<D as Engine>::Mut<'a, F>>,
);

/// A residual that is read, and replaced with the new one.
#[derive(Debug)]
pub struct InPlace<W>(pub W);

/// The old residual, which is only read, and a buffer for the new one.
#[derive(Debug)]
pub struct Separate<R, W>(pub R, pub W);

/// Makes a stream wait for a call's kernels.
pub(super) type Hold<'a> = &'a dyn Fn(&CudaStream) -> Result<()>;

pub(super) mod sealed {
    use super::{Hold, Result};

    /// Some of a call's buffers.
    pub trait Owned: Send + Sync + 'static {
        /// Orders every later use of these buffers after the call's kernels, so that the buffers
        /// can be given back before the call ends.
        fn guard(&mut self, _hold: Hold<'_>) -> Result<()> {
            Ok(())
        }
    }

    pub trait Buffer: Owned {
        fn count(&self) -> usize;
    }

    pub trait Residual: Owned {
        fn counts(&self) -> [Option<usize>; 2];
    }
}

use sealed::{Buffer, Owned, Residual};

impl Owned for () {}

impl Residual for () {
    fn counts(&self) -> [Option<usize>; 2] {
        [None, None]
    }
}

impl<D: Engine, F: 'static> Feedback<D, F> for () {
    fn lend_both(&mut self) -> LentResidual<'_, D, F> {
        (None, None)
    }
}

impl<W: Owned> Owned for InPlace<W> {
    fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
        self.0.guard(hold)
    }
}

impl<W: Buffer> Residual for InPlace<W> {
    fn counts(&self) -> [Option<usize>; 2] {
        [Some(self.0.count()), None]
    }
}

impl<D: Engine, F: 'static, W: Output<D, F>> Feedback<D, F> for InPlace<W> {
    fn lend_both(&mut self) -> LentResidual<'_, D, F> {
        (None, Some(self.0.lend_mut()))
    }
}

impl<R: Owned, W: Owned> Owned for Separate<R, W> {
    fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
        self.0.guard(hold)?;
        self.1.guard(hold)
    }
}

impl<R: Buffer, W: Buffer> Residual for Separate<R, W> {
    fn counts(&self) -> [Option<usize>; 2] {
        [Some(self.0.count()), Some(self.1.count())]
    }
}

impl<D: Engine, F: 'static, R: Input<D, F>, W: Output<D, F>> Feedback<D, F> for Separate<R, W> {
    fn lend_both(&mut self) -> LentResidual<'_, D, F> {
        (Some(self.0.lend()), Some(self.1.lend_mut()))
    }
}

impl<A: Owned, B: Owned> Owned for (A, B) {
    fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
        self.0.guard(hold)?;
        self.1.guard(hold)
    }
}

impl<A: Owned, B: Owned, C: Owned> Owned for (A, B, C) {
    fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
        self.0.guard(hold)?;
        self.1.guard(hold)?;
        self.2.guard(hold)
    }
}
