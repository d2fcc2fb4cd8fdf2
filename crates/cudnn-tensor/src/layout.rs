//! Where each element of a tensor lies.

use std::fmt;

use crate::{Element, Error, Result};

/// The sizes and strides of a tensor in cuDNN's order: batch, channels, then space.
///
/// A layout has 4 to 8 axes, none of them empty, and positive strides that count elements. Shapes
/// of fewer axes get trailing axes of size 1, since cuDNN's operations want four. The given stride
/// of an axis of size 1 is ignored, since cuDNN infers the format from the strides: it is replaced
/// by one that steps over the axes inside it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    rank: usize,
    /// In both arrays, the entries past the rank are 1.
    dims: [usize; Self::MAX_RANK],
    strides: [usize; Self::MAX_RANK],
}

/// Which axis varies fastest in a packed tensor.
#[derive(Clone, Copy)]
enum Order {
    RowMajor,
    ChannelsLast,
}

impl Layout {
    /// The fewest axes that a layout has.
    pub const MIN_RANK: usize = 4;
    /// The most axes that cuDNN takes.
    pub const MAX_RANK: usize = 8;
    /// The largest count, span or stride, which keeps every size in bytes within an `i64`.
    pub const MAX_ELEMENTS: usize = (1 << 60) - 1;

    /// One sample whose first axis varies fastest, as in CNTK, Fortran and Julia.
    ///
    /// The axes are reversed, behind a batch of 1: `[W, H, C]` becomes `[1, C, H, W]`.
    ///
    /// # Errors
    ///
    /// Those of [`row_major`](Self::row_major), with room for only seven axes.
    pub fn column_major(shape: &[usize], strides: &[usize]) -> Result<Self> {
        check_axes(shape, strides, 1)?;
        let mut layout = Self::ones(shape.len() + 1);
        for (axis, (&size, &stride)) in shape.iter().zip(strides).rev().enumerate() {
            (layout.dims[axis + 1], layout.strides[axis + 1]) = (size, stride);
        }
        layout.normalised().ok_or_else(|| too_large(shape))
    }

    /// As [`column_major`](Self::column_major), with no gaps between the elements.
    ///
    /// # Errors
    ///
    /// [`Error::TooManyAxes`], [`Error::EmptyAxis`] or [`Error::TooLarge`].
    pub fn column_major_packed(shape: &[usize]) -> Result<Self> {
        check_sizes(shape, 1)?;
        let mut layout = Self::ones(shape.len() + 1);
        layout.dims[1..=shape.len()].copy_from_slice(shape);
        layout.dims[1..=shape.len()].reverse();
        layout
            .fill_strides(Order::RowMajor, |_| true)
            .ok_or_else(|| too_large(shape))
    }

    /// A tensor whose first axis is the batch, as in PyTorch and ndarray.
    ///
    /// # Errors
    ///
    /// [`Error::StrideCount`], [`Error::TooManyAxes`], [`Error::EmptyBatch`], [`Error::EmptyAxis`],
    /// [`Error::ZeroStride`] or [`Error::TooLarge`].
    pub fn row_major(shape: &[usize], strides: &[usize]) -> Result<Self> {
        check_axes(shape, strides, 0)?;
        Self::copied(shape, strides)
            .normalised()
            .ok_or_else(|| too_large(shape))
    }

    /// As [`row_major`](Self::row_major), with no gaps between the elements.
    ///
    /// # Errors
    ///
    /// [`Error::TooManyAxes`], [`Error::EmptyBatch`], [`Error::EmptyAxis`] or [`Error::TooLarge`].
    pub fn row_major_packed(shape: &[usize]) -> Result<Self> {
        Self::packed(shape, Order::RowMajor)
    }

    /// Packed images of `[n, c, h, w]`, stored one channel after another.
    ///
    /// # Errors
    ///
    /// [`Error::EmptyBatch`], [`Error::EmptyAxis`] or [`Error::TooLarge`].
    pub fn nchw(dims: [usize; 4]) -> Result<Self> {
        Self::packed(&dims, Order::RowMajor)
    }

    /// Packed images stored one pixel after another. The sizes are still given as `[n, c, h, w]`.
    ///
    /// # Errors
    ///
    /// Those of [`nchw`](Self::nchw).
    pub fn nhwc(dims: [usize; 4]) -> Result<Self> {
        Self::packed(&dims, Order::ChannelsLast)
    }

    /// Packed volumes of `[n, c, d, h, w]`, stored one channel after another.
    ///
    /// # Errors
    ///
    /// Those of [`nchw`](Self::nchw).
    pub fn ncdhw(dims: [usize; 5]) -> Result<Self> {
        Self::packed(&dims, Order::RowMajor)
    }

    /// Packed volumes stored one voxel after another. The sizes are still given as `[n, c, d, h, w]`.
    ///
    /// # Errors
    ///
    /// Those of [`nchw`](Self::nchw).
    pub fn ndhwc(dims: [usize; 5]) -> Result<Self> {
        Self::packed(&dims, Order::ChannelsLast)
    }

    /// The same layout with another batch size. No stride changes.
    ///
    /// # Errors
    ///
    /// [`Error::EmptyBatch`], [`Error::TooLarge`], or [`Error::InterleavedBatch`] if the batch
    /// would grow and its stride does not step over a whole sample.
    pub fn with_batch(mut self, batch: usize) -> Result<Self> {
        if batch == 0 {
            return Err(Error::EmptyBatch);
        }
        let (stride, sample_span) = (
            self.strides[0],
            self.span() - (self.batch() - 1) * self.strides[0],
        );
        if batch > self.batch() && stride < sample_span {
            return Err(Error::InterleavedBatch {
                stride,
                sample_span,
            });
        }
        self.dims[0] = batch;
        self.within_limits().ok_or_else(|| too_large(self.dims()))
    }

    /// The size of each axis.
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    /// The distance, in elements, between neighbours along each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The size of the first axis.
    pub fn batch(&self) -> usize {
        self.dims[0]
    }

    /// The number of elements in the tensor.
    #[allow(clippy::len_without_is_empty, reason = "a layout is never empty")]
    pub fn len(&self) -> usize {
        self.dims().iter().product()
    }

    /// The number of elements that a buffer needs to hold the tensor, gaps included.
    pub fn span(&self) -> usize {
        1 + self
            .axes()
            .map(|(size, stride)| (size - 1) * stride)
            .sum::<usize>()
    }

    /// The span in bytes, which is what cuDNN calls the tensor's size.
    pub fn size_in_bytes<T: Element>(&self) -> usize {
        self.span() * size_of::<T>()
    }

    /// Checks that a classic [`Descriptor`](crate::Descriptor) can hold this layout.
    ///
    /// # Errors
    ///
    /// [`Error::TooLargeForClassic`] if the span or a stride is 2^31 or more.
    pub fn check_classic(&self) -> Result<()> {
        let strides = self.strides().iter().map(|&stride| ("stride", stride));
        let mut values = [("span", self.span())].into_iter().chain(strides);
        match values.find(|&(_, value)| i32::try_from(value).is_err()) {
            Some((what, value)) => Err(Error::TooLargeForClassic { what, value }),
            None => Ok(()),
        }
    }

    /// What a descriptor holds, with every stride kept as cuDNN gave it.
    pub(crate) fn read_back<N: Copy + TryInto<usize>>(dims: &[N], strides: &[N]) -> Result<Self> {
        let widen = |values: &[N]| -> Vec<usize> {
            values
                .iter()
                .map(|&value| value.try_into().unwrap_or(usize::MAX))
                .collect()
        };
        let (dims, strides) = (widen(dims), widen(strides));
        check_axes(&dims, &strides, 0)?;
        Self::copied(&dims, &strides)
            .within_limits()
            .ok_or_else(|| too_large(&dims))
    }

    fn ones(rank: usize) -> Self {
        Self {
            rank: rank.max(Self::MIN_RANK),
            dims: [1; Self::MAX_RANK],
            strides: [1; Self::MAX_RANK],
        }
    }

    fn copied(shape: &[usize], strides: &[usize]) -> Self {
        let mut layout = Self::ones(shape.len());
        layout.dims[..shape.len()].copy_from_slice(shape);
        layout.strides[..strides.len()].copy_from_slice(strides);
        layout
    }

    fn packed(shape: &[usize], order: Order) -> Result<Self> {
        check_sizes(shape, 0)?;
        Self::copied(shape, &[])
            .fill_strides(order, |_| true)
            .ok_or_else(|| too_large(shape))
    }

    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.dims.into_iter().zip(self.strides).take(self.rank)
    }

    fn normalised(self) -> Option<Self> {
        let finest_in_space = self
            .axes()
            .skip(2)
            .filter(|&(size, _)| size > 1)
            .map(|(_, stride)| stride)
            .min();
        let channels_last =
            self.dims[1] > 1 && finest_in_space.is_some_and(|stride| self.strides[1] < stride);
        self.fill_strides(
            if channels_last {
                Order::ChannelsLast
            } else {
                Order::RowMajor
            },
            |size| size == 1,
        )
    }

    /// Gives each axis whose size is `chosen` a stride that steps over all the axes inside it.
    fn fill_strides(mut self, order: Order, chosen: impl Fn(usize) -> bool) -> Option<Self> {
        let space = (2..self.rank).rev();
        let (before, after) = match order {
            Order::RowMajor => (None, Some(1)),
            Order::ChannelsLast => (Some(1), None),
        };
        // A new stride is the larger of two measures of the axes inside it. `pitch` includes the
        // padding after their last row. `span` reaches their last element, which is further if they
        // overlap.
        let (mut pitch, mut span) = (1usize, 1usize);
        for axis in before.into_iter().chain(space).chain(after).chain([0]) {
            let size = self.dims[axis];
            if chosen(size) {
                self.strides[axis] = pitch.max(span);
            }
            pitch = pitch.max(size.checked_mul(self.strides[axis])?);
            span = span.checked_add((size - 1) * self.strides[axis])?;
        }
        self.within_limits()
    }

    fn within_limits(self) -> Option<Self> {
        let (mut count, mut span, mut widest) = (1usize, 1usize, 1);
        for (size, stride) in self.axes() {
            count = count.checked_mul(size)?;
            span = span.checked_add((size - 1).checked_mul(stride)?)?;
            widest = widest.max(stride);
        }
        (count.max(span).max(widest) <= Self::MAX_ELEMENTS).then_some(self)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("dims", &self.dims())
            .field("strides", &self.strides())
            .finish()
    }
}

/// `added` is 1 if a batch axis is to be put in front of `shape`, and 0 if it starts with one.
fn check_sizes(shape: &[usize], added: usize) -> Result<()> {
    let rank = shape.len() + added;
    if rank > Layout::MAX_RANK {
        return Err(Error::TooManyAxes { rank });
    }
    match shape.iter().position(|&size| size == 0) {
        Some(0) if added == 0 => Err(Error::EmptyBatch),
        Some(axis) => Err(Error::EmptyAxis { axis }),
        None => Ok(()),
    }
}

fn check_axes(shape: &[usize], strides: &[usize], added: usize) -> Result<()> {
    if shape.len() != strides.len() {
        return Err(Error::StrideCount {
            dims: shape.len(),
            strides: strides.len(),
        });
    }
    check_sizes(shape, added)?;
    match (0..shape.len()).find(|&axis| shape[axis] > 1 && strides[axis] == 0) {
        Some(axis) => Err(Error::ZeroStride {
            axis,
            size: shape[axis],
        }),
        None => Ok(()),
    }
}

fn too_large(shape: &[usize]) -> Error {
    Error::TooLarge {
        dims: shape.to_vec(),
    }
}
