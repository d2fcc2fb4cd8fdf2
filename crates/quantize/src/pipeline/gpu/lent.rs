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

// To guard a buffer, its own stream waits for the call and then counts as its last user. Each kind
// of buffer orders its later uses, and its drop, after that stream or that use.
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
