//! The tensor descriptor of cuDNN's classic API.

use std::marker::PhantomData;

use crate::status::log_failure;
use crate::{Element, Layout, Result, check, sys};

/// A `cudnnTensorDescriptor_t` for elements of type `T`. It spans fewer than 2^31 elements.
#[derive(Debug)]
pub struct Descriptor<T> {
    raw: sys::cudnnTensorDescriptor_t,
    element: PhantomData<T>,
}

// SAFETY: a descriptor is host data that belongs to no thread or GPU.
unsafe impl<T: Element> Send for Descriptor<T> {}
// SAFETY: cuDNN only reads it, except in calls that need `&mut self`.
unsafe impl<T: Element> Sync for Descriptor<T> {}

impl<T: Element> Descriptor<T> {
    /// Describes `layout`.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::check_classic`] and [`version`](crate::version).
    pub fn new(layout: &Layout) -> Result<Self> {
        layout.check_classic()?;
        crate::version()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: cuDNN writes one pointer.
        let status = unsafe { sys::cudnnCreateTensorDescriptor(&mut raw) };
        check(status, "create a tensor descriptor")?;
        let mut descriptor = Self {
            raw,
            element: PhantomData,
        };
        descriptor.set(layout)?;
        Ok(descriptor)
    }

    /// Describes another layout, with the same raw descriptor.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::check_classic`], which leave the descriptor as it was.
    pub fn set(&mut self, layout: &Layout) -> Result<()> {
        // The check bounds the strides and the span. No axis is longer than the span, so both the
        // sizes and the strides fit an `i32`.
        layout.check_classic()?;
        let narrow = |values: &[usize]| -> [i32; Layout::MAX_RANK] {
            std::array::from_fn(|axis| values.get(axis).map_or(1, |&value| value as i32))
        };
        let (rank, dims, strides) = (
            layout.dims().len() as i32,
            narrow(layout.dims()),
            narrow(layout.strides()),
        );
        // SAFETY: both arrays hold at least `rank` values.
        let status = unsafe {
            sys::cudnnSetTensorNdDescriptor(
                self.raw,
                T::DATA_TYPE,
                rank,
                dims.as_ptr(),
                strides.as_ptr(),
            )
        };
        check(status, "set a tensor descriptor")
    }

    /// Changes the batch size, and keeps the rest.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::with_batch`] and [`set`](Self::set).
    pub fn set_batch(&mut self, batch: usize) -> Result<()> {
        self.set(&self.layout()?.with_batch(batch)?)
    }

    /// Reads the layout back from cuDNN.
    ///
    /// # Errors
    ///
    /// None, unless the raw descriptor has been set to something that is not a [`Layout`].
    pub fn layout(&self) -> Result<Layout> {
        let (mut data_type, mut rank) = (T::DATA_TYPE, 0);
        let [mut dims, mut strides] = [[0; Layout::MAX_RANK]; 2];
        // SAFETY: both arrays hold as many values as are asked for.
        let status = unsafe {
            sys::cudnnGetTensorNdDescriptor(
                self.raw,
                Layout::MAX_RANK as i32,
                &mut data_type,
                &mut rank,
                dims.as_mut_ptr(),
                strides.as_mut_ptr(),
            )
        };
        check(status, "read a tensor descriptor")?;
        let rank = Layout::MAX_RANK.min(rank as usize);
        Layout::read_back(&dims[..rank], &strides[..rank])
    }

    /// Asks cuDNN how many bytes a buffer needs to hold the tensor.
    ///
    /// # Errors
    ///
    /// cuDNN's own.
    pub fn size_in_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: cuDNN writes one integer.
        let status = unsafe { sys::cudnnGetTensorSizeInBytes(self.raw, &mut bytes) };
        check(status, "size a tensor")?;
        Ok(bytes)
    }

    /// The raw descriptor, for the calls in [`sys`]. It is valid while `self` lives.
    pub fn as_raw(&self) -> sys::cudnnTensorDescriptor_t {
        self.raw
    }

    /// The raw descriptor, for the calls in `cudnn-sys`. It is valid while `self` lives.
    #[cfg(feature = "cudnn-sys")]
    pub fn as_cudnn_sys(&self) -> cudnn_sys::cudnnTensorDescriptor_t {
        self.raw.cast()
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and cuDNN keeps no reference to it after a call.
        let status = unsafe { sys::cudnnDestroyTensorDescriptor(self.raw) };
        log_failure(status, "destroy a tensor descriptor");
    }
}
