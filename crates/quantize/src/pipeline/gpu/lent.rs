//! The buffers that a pipeline on a GPU accepts.

use std::sync::Arc;

use bytemuck::Pod;
use gpu_device::{
    CudaContext, CudaSlice, DeviceBuffer, DevicePtr, DevicePtrMut, DeviceSlice, ForeignSlice,
    PinnedBuffer,
};

use crate::pipeline::buffers::Hold;
use crate::pipeline::buffers::sealed::{Buffer, Owned};
use crate::pipeline::{Input, Output};
use crate::{Gpu, Result};

/// A buffer that is lent to a call.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub enum LentBuffer<'a, T> {
    Read(&'a dyn DevicePtr<T>),
    Written(&'a mut dyn DevicePtrMut<T>),
    Pinned(&'a mut PinnedBuffer<T>),
}

impl<T> LentBuffer<'_, T> {
    pub(super) fn context(&self) -> &CudaContext {
        match self {
            Self::Read(buffer) => buffer.stream().context(),
            Self::Written(buffer) => buffer.stream().context(),
            Self::Pinned(buffer) => buffer.context(),
        }
    }
}

// `guard` makes a buffer's own stream wait for the call, and then records a use of the buffer on
// that stream. Each of these types orders its later uses and its drop either after its own stream
// or after its last recorded use, so both kinds then wait for the call.
macro_rules! device_buffers {
    ($($buffer:ident),+) => {$(
        impl<T: Pod + Send + Sync> Owned for $buffer<T> {
            fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
                let home = DeviceSlice::stream(self).clone();
                hold(&home)?;
                drop(self.device_ptr_mut(&home));
                Ok(())
            }
        }

        impl<T: Pod + Send + Sync> Buffer for $buffer<T> {
            fn count(&self) -> usize {
                self.len()
            }
        }

        impl<T: Pod + Send + Sync> Input<Gpu, T> for $buffer<T> {
            fn lend(&mut self) -> LentBuffer<'_, T> {
                LentBuffer::Read(self)
            }
        }

        impl<T: Pod + Send + Sync> Output<Gpu, T> for $buffer<T> {
            fn lend_mut(&mut self) -> LentBuffer<'_, T> {
                LentBuffer::Written(self)
            }
        }

        impl<T: Pod + Send + Sync> Owned for Arc<$buffer<T>> {
            fn guard(&mut self, hold: Hold<'_>) -> Result<()> {
                let home = DeviceSlice::stream(&**self);
                hold(home)?;
                drop(self.device_ptr(home));
                Ok(())
            }
        }

        impl<T: Pod + Send + Sync> Buffer for Arc<$buffer<T>> {
            fn count(&self) -> usize {
                self.len()
            }
        }

        impl<T: Pod + Send + Sync> Input<Gpu, T> for Arc<$buffer<T>> {
            fn lend(&mut self) -> LentBuffer<'_, T> {
                LentBuffer::Read(&**self)
            }
        }
    )+};
}
device_buffers!(CudaSlice, DeviceBuffer, ForeignSlice);

// Kernels never see a pinned buffer, and it remembers its own copies, so it needs no guard.
impl<T: Pod + Send + Sync> Owned for PinnedBuffer<T> {}

impl<T: Pod + Send + Sync> Buffer for PinnedBuffer<T> {
    fn count(&self) -> usize {
        self.len()
    }
}

impl<T: Pod + Send + Sync> Input<Gpu, T> for PinnedBuffer<T> {
    fn lend(&mut self) -> LentBuffer<'_, T> {
        LentBuffer::Pinned(self)
    }
}

impl<T: Pod + Send + Sync> Output<Gpu, T> for PinnedBuffer<T> {
    fn lend_mut(&mut self) -> LentBuffer<'_, T> {
        LentBuffer::Pinned(self)
    }
}
