//! The tensor descriptor of cuDNN's graph API.

use std::marker::PhantomData;

use crate::status::log_failure;
use crate::sys::cudnnBackendAttributeName_t::{
    self as Name, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_ATTR_TENSOR_DATA_TYPE,
    CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_ATTR_TENSOR_STRIDES,
    CUDNN_ATTR_TENSOR_UNIQUE_ID,
};
use crate::sys::cudnnBackendAttributeType_t::{
    self as Kind, CUDNN_TYPE_BOOLEAN, CUDNN_TYPE_DATA_TYPE, CUDNN_TYPE_INT64,
};
use crate::{Element, Layout, Result, check, sys};

/// What a graph needs to know about a tensor, besides its layout and type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct BackendOptions {
    id: i64,
    alignment: u32,
    is_virtual: bool,
}

impl BackendOptions {
    /// A tensor in memory, aligned to 16 bytes, that the graph's variant pack will know by `id`.
    pub fn new(id: i64) -> Self {
        Self {
            id,
            alignment: 16,
            is_virtual: false,
        }
    }

    /// The bytes to which its address will be aligned: a multiple of the element's size.
    pub fn alignment(mut self, bytes: u32) -> Self {
        self.alignment = bytes;
        self
    }

    /// Whether it only passes between two operations of the graph, and so needs no buffer.
    pub fn virtual_tensor(mut self, is_virtual: bool) -> Self {
        self.is_virtual = is_virtual;
        self
    }
}

/// A finalised `CUDNN_BACKEND_TENSOR_DESCRIPTOR` for elements of type `T`. It takes any [`Layout`].
#[derive(Debug)]
pub struct BackendDescriptor<T> {
    raw: sys::cudnnBackendDescriptor_t,
    options: BackendOptions,
    element: PhantomData<T>,
}

// SAFETY: a descriptor is host data that belongs to no thread or GPU.
unsafe impl<T: Element> Send for BackendDescriptor<T> {}
// SAFETY: a finalised descriptor never changes.
unsafe impl<T: Element> Sync for BackendDescriptor<T> {}

impl<T: Element> BackendDescriptor<T> {
    /// Describes `layout`, with the options of [`BackendOptions::new`].
    ///
    /// # Errors
    ///
    /// Those of [`version`](crate::version).
    pub fn new(layout: &Layout, id: i64) -> Result<Self> {
        Self::with_options(layout, BackendOptions::new(id))
    }

    /// Describes `layout`.
    ///
    /// # Errors
    ///
    /// Those of [`version`](crate::version), or cuDNN's refusal of the options.
    pub fn with_options(layout: &Layout, options: BackendOptions) -> Result<Self> {
        const OPERATION: &str = "make a backend tensor descriptor";
        crate::version()?;
        let (kind, mut raw) = (
            sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            std::ptr::null_mut(),
        );
        // SAFETY: cuDNN writes one pointer.
        let status = unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) };
        check(status, OPERATION)?;
        let descriptor = Self {
            raw,
            options,
            element: PhantomData,
        };

        // A layout's values are below 2^60.
        let signed =
            |values: &[usize]| -> Vec<i64> { values.iter().map(|&value| value as i64).collect() };
        // SAFETY: each kind names the type of the values beside it.
        unsafe {
            descriptor.write(
                CUDNN_ATTR_TENSOR_DATA_TYPE,
                CUDNN_TYPE_DATA_TYPE,
                &[T::DATA_TYPE],
            )?;
            descriptor.write(
                CUDNN_ATTR_TENSOR_DIMENSIONS,
                CUDNN_TYPE_INT64,
                &signed(layout.dims()),
            )?;
            descriptor.write(
                CUDNN_ATTR_TENSOR_STRIDES,
                CUDNN_TYPE_INT64,
                &signed(layout.strides()),
            )?;
            descriptor.write(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[options.id])?;
            descriptor.write(
                CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
                CUDNN_TYPE_INT64,
                &[i64::from(options.alignment)],
            )?;
            descriptor.write(
                CUDNN_ATTR_TENSOR_IS_VIRTUAL,
                CUDNN_TYPE_BOOLEAN,
                &[options.is_virtual],
            )?;
            check(sys::cudnnBackendFinalize(raw), OPERATION)?;
        }
        Ok(descriptor)
    }

    /// Describes another layout. A finalised descriptor cannot change, so the raw one is replaced,
    /// and graphs that were built from the old one must be built again.
    ///
    /// # Errors
    ///
    /// cuDNN's own, which leave the descriptor as it was.
    pub fn set(&mut self, layout: &Layout) -> Result<()> {
        *self = Self::with_options(layout, self.options)?;
        Ok(())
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
    /// cuDNN's own.
    pub fn layout(&self) -> Result<Layout> {
        Layout::read_back(
            &self.read(CUDNN_ATTR_TENSOR_DIMENSIONS)?,
            &self.read(CUDNN_ATTR_TENSOR_STRIDES)?,
        )
    }

    /// How many bytes a buffer needs to hold the tensor that cuDNN reads back.
    ///
    /// # Errors
    ///
    /// cuDNN's own.
    pub fn size_in_bytes(&self) -> Result<usize> {
        Ok(self.layout()?.size_in_bytes::<T>())
    }

    /// The number by which a variant pack knows this tensor.
    pub fn id(&self) -> i64 {
        self.options.id
    }

    /// The raw descriptor, for the calls in [`sys`]. It is valid until `self` is set or dropped.
    pub fn as_raw(&self) -> sys::cudnnBackendDescriptor_t {
        self.raw
    }

    /// # Safety
    ///
    /// `kind` must be cuDNN's name for `V`.
    unsafe fn write<V>(&self, name: Name, kind: Kind, values: &[V]) -> Result<()> {
        // SAFETY: the caller vouches for the type, and the count is the slice's.
        let status = unsafe {
            sys::cudnnBackendSetAttribute(
                self.raw,
                name,
                kind,
                values.len() as i64,
                values.as_ptr().cast(),
            )
        };
        check(status, "set an attribute of a backend tensor descriptor")
    }

    fn read(&self, name: Name) -> Result<Vec<i64>> {
        let (mut values, mut count) = (vec![0; Layout::MAX_RANK], 0);
        // SAFETY: `values` holds as many integers as are asked for.
        let status = unsafe {
            sys::cudnnBackendGetAttribute(
                self.raw,
                name,
                CUDNN_TYPE_INT64,
                values.len() as i64,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        };
        check(status, "read a backend tensor descriptor")?;
        values.truncate(count as usize);
        Ok(values)
    }
}

impl<T> Drop for BackendDescriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let status = unsafe { sys::cudnnBackendDestroyDescriptor(self.raw) };
        log_failure(status, "destroy a backend tensor descriptor");
    }
}
