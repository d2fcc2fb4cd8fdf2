//! A tensor on the GPU with a copy on the CPU.

use std::ffi::c_void;

use cudnn_tensor::{Element, Layout};
use gpu_device::{Device, DeviceBuffer, DevicePtr, DeviceSlice};
use half::{bf16, f16};

pub(crate) trait Real: Element + bytemuck::Pod + Into<f64> {
    /// The relative error that a result may have: a few roundings.
    const TOLERANCE: f64;
    fn of(value: f64) -> Self;
}

macro_rules! real {
    ($($element:ty, $tolerance:expr, $of:expr;)*) => {$(
        impl Real for $element {
            const TOLERANCE: f64 = $tolerance;
            fn of(value: f64) -> Self {
                $of(value)
            }
        }
    )*};
}

real! {
    f32, 1e-5, |value| value as f32;
    f64, 1e-12, |value| value;
    f16, 2e-3, f16::from_f64;
    bf16, 2e-2, bf16::from_f64;
}

pub(crate) type Index = [usize; 4];

pub(crate) struct Tensor<T> {
    pub(crate) layout: Layout,
    initial: Vec<T>,
    buffer: DeviceBuffer<T>,
}

impl<T: Real> Tensor<T> {
    /// Quarters from -2 to 2, which every type holds exactly, in the gaps too.
    pub(crate) fn sample(device: &Device, layout: Layout) -> Self {
        let initial: Vec<_> = (0..layout.span())
            .map(|at| T::of((at * at % 101 % 17) as f64 / 4.0 - 2.0))
            .collect();
        let buffer = device
            .allocator()
            .copy_of(&device.stream().unwrap(), &initial)
            .unwrap();
        Self {
            layout,
            initial,
            buffer,
        }
    }

    /// The address, for work on this thread's stream.
    pub(crate) fn ptr(&self) -> *mut c_void {
        self.buffer.device_ptr(self.buffer.stream()).0 as _
    }

    pub(crate) fn dims(&self) -> Index {
        self.layout.dims().try_into().unwrap()
    }

    pub(crate) fn initial(&self, index: Index) -> f64 {
        self.initial[self.offset(index)].into()
    }

    pub(crate) fn download(&self) -> Vec<f64> {
        self.buffer
            .to_vec()
            .unwrap()
            .into_iter()
            .map(Into::into)
            .collect()
    }

    /// Checks every element, allowing for rounding at the size of `scale`.
    pub(crate) fn assert_is(&self, scale: f64, expected: impl Fn(Index) -> f64) {
        let values = self.download();
        for index in indices(self.dims()) {
            let (actual, expected) = (values[self.offset(index)], expected(index));
            let allowed = T::TOLERANCE * expected.abs().max(scale);
            assert!(
                (actual - expected).abs() <= allowed,
                "{actual} is not {expected} at {index:?} of {:?}",
                self.layout
            );
        }
    }

    fn offset(&self, index: Index) -> usize {
        index
            .iter()
            .zip(self.layout.strides())
            .map(|(at, stride)| at * stride)
            .sum()
    }
}

/// Every index, with the last axis varying fastest.
pub(crate) fn indices([n, c, h, w]: Index) -> impl Iterator<Item = Index> {
    (0..n * c * h * w).map(move |at| [at / (c * h * w), at / (h * w) % c, at / w % h, at % w])
}

/// One value of a cross-correlation with no padding.
pub(crate) fn correlate<T: Real>(
    input: &Tensor<T>,
    filter: &Tensor<T>,
    [n, k, h, w]: Index,
) -> f64 {
    let [_, channels, rows, columns] = filter.dims();
    let term =
        |[_, c, r, s]: Index| input.initial([n, c, h + r, w + s]) * filter.initial([k, c, r, s]);
    indices([1, channels, rows, columns]).map(term).sum()
}
