//! The types that a tensor can hold.

use std::ffi::c_void;
use std::fmt::Debug;

use half::{bf16, f16};

use crate::sys::cudnnDataType_t as DataType;

mod sealed {
    pub trait Sealed {}
}

/// `f32`, `f64`, `f16` or `bf16`.
pub trait Element: sealed::Sealed + Copy + Debug + Send + Sync + 'static {
    /// The type of cuDNN's `alpha` and `beta`, and the usual one to compute in: `f64` for `f64`,
    /// and `f32` for the rest.
    type Scale: Element;

    /// cuDNN's name for the type.
    const DATA_TYPE: DataType;
    /// The scaling factor 1.
    const SCALE_ONE: Self::Scale;
    /// The scaling factor 0.
    const SCALE_ZERO: Self::Scale;

    /// [`SCALE_ONE`](Self::SCALE_ONE) as cuDNN's calls take it. The pointer is always valid.
    fn one_ptr() -> *const c_void;

    /// [`SCALE_ZERO`](Self::SCALE_ZERO) as cuDNN's calls take it. The pointer is always valid.
    fn zero_ptr() -> *const c_void;
}

macro_rules! element {
    ($element:ty, $scale:ty, $data_type:ident) => {
        impl sealed::Sealed for $element {}

        impl Element for $element {
            type Scale = $scale;
            const DATA_TYPE: DataType = DataType::$data_type;
            const SCALE_ONE: $scale = 1.0;
            const SCALE_ZERO: $scale = 0.0;

            fn one_ptr() -> *const c_void {
                static ONE: $scale = <$element as Element>::SCALE_ONE;
                (&raw const ONE).cast()
            }

            fn zero_ptr() -> *const c_void {
                static ZERO: $scale = <$element as Element>::SCALE_ZERO;
                (&raw const ZERO).cast()
            }
        }
    };
}

element!(f32, f32, CUDNN_DATA_FLOAT);
element!(f64, f64, CUDNN_DATA_DOUBLE);
element!(f16, f32, CUDNN_DATA_HALF);
element!(bf16, f32, CUDNN_DATA_BFLOAT16);
