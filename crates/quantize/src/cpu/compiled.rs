//! The codecs' loops, compiled in this crate for each element type.
//!
//! Rust compiles a generic function again in every crate that calls it, and these loops are large,
//! since each exists for every width and instruction set. Callers reach them through statics
//! instead, which are compiled only here.

use std::any::Any;

use half::{bf16, f16};

use super::lanes::Simd;
use super::memory::Shared;
use super::source::{Source, Sum, Tensors};
use super::tasks::Tasks;
use super::{decode, encode};
use crate::{Element, ElementType, Encode, HostResidual};

type Encoder<F> =
    fn((Simd, Tasks), (Encode<'_>, Option<&[f32]>), &dyn Source<F>, HostResidual<'_, F>, &mut [u8]);
type Decoder<T> = fn(Tasks, &Sum<'_>, &Tensors<'_, Shared<'_, T>>);

pub(super) struct Compiled<T: Element> {
    pub(super) encode: Encoder<T::Wide>,
    pub(super) decode: Decoder<T>,
    /// Lets the encoder read a sum of packed inputs, which it decodes as it goes.
    pub(super) as_source: for<'a> fn(&'a Sum<'a>) -> &'a dyn Source<T::Wide>,
}

static F16: Compiled<f16> = Compiled::new();
static BF16: Compiled<bf16> = Compiled::new();
static F32: Compiled<f32> = Compiled::new();
static F64: Compiled<f64> = Compiled::new();

impl<T: Element> Compiled<T> {
    const fn new() -> Self {
        Self {
            encode: encode::encode,
            decode: decode::decode,
            as_source: |sum| sum,
        }
    }

    pub(super) fn get() -> &'static Self {
        let compiled: &dyn Any = match T::TYPE {
            ElementType::F16 => &F16,
            ElementType::Bf16 => &BF16,
            ElementType::F32 => &F32,
            ElementType::F64 => &F64,
        };
        compiled
            .downcast_ref()
            .expect("`Element` is sealed, and each type gives its own `TYPE`")
    }
}
