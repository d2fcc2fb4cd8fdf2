//! The arguments of a launch.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod, TransparentWrapper};
use gpu_device::cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use gpu_device::{DeviceBuffer, ForeignSlice};
use half::{bf16, f16};

use crate::{Kind, Type};

/// Builds the arguments of a launch, on the stack, from anything that converts into an [`Arg`].
///
/// ```
/// use ptx_jit::{Arg, args};
///
/// let mut sums = [0.0_f32; 4];
/// let args = args![4_u32, 0.5_f32, Arg::value(&[1_u32, 2, 3]), Arg::output(&mut sums)];
/// assert_eq!(args.map(|arg| arg.ty().size_in_bytes()), [4, 4, 12, 8]);
/// ```
#[macro_export]
macro_rules! args {
    () => { [] as [$crate::Arg<'_>; 0] };
    ($($arg:expr),+ $(,)?) => { [$($crate::Arg::from($arg)),+] };
}

/// One argument of a launch.
///
/// Numbers, `bool`, and references to cudarc's slices and views, to a [`DeviceBuffer`] or to a
/// [`ForeignSlice`] convert with `From`, which [`args!`](crate::args) calls. A raw device address is a `u64`.
pub struct Arg<'a> {
    ty: Type,
    pub(super) value: Value<'a>,
}

pub(super) enum Value<'a> {
    /// The value's bytes come first.
    Scalar([u8; 8]),
    Bytes(&'a [u8]),
    Read(&'a dyn Readable),
    Write(&'a mut dyn Writable),
    Host(Host<'a>),
}

pub(super) enum Host<'a> {
    In(&'a [u8]),
    Out(&'a mut [u8]),
    InOut(&'a mut [u8]),
}

impl<'a> Arg<'a> {
    /// A `#[repr(C)]` struct or an array, passed by value. Only its size can be checked.
    pub fn value<T: NoUninit>(value: &'a T) -> Self {
        let ty = Type::new(Kind::Struct, size_of::<T>());
        Self {
            ty,
            value: Value::Bytes(bytemuck::bytes_of(value)),
        }
    }

    /// Device memory that the kernel reads. The launch is ordered after its last write.
    pub fn device<T: 'a, D: DevicePtr<T>>(memory: &'a D) -> Self {
        Self::pointer(Value::Read(Typed::<T, D>::wrap_ref(memory)))
    }

    /// Device memory that the kernel writes. The launch is ordered after its last use.
    pub fn device_mut<T: 'a, D: DevicePtrMut<T>>(memory: &'a mut D) -> Self {
        Self::pointer(Value::Write(Typed::<T, D>::wrap_mut(memory)))
    }

    /// A host slice that is uploaded before the launch.
    pub fn input<T: NoUninit>(slice: &'a [T]) -> Self {
        Self::pointer(Value::Host(Host::In(bytemuck::cast_slice(slice))))
    }

    /// A host slice that is downloaded after the launch. The kernel finds it zeroed.
    pub fn output<T: Pod>(slice: &'a mut [T]) -> Self {
        Self::pointer(Value::Host(Host::Out(bytemuck::cast_slice_mut(slice))))
    }

    /// A host slice that is uploaded before the launch and downloaded after it.
    pub fn in_out<T: Pod>(slice: &'a mut [T]) -> Self {
        Self::pointer(Value::Host(Host::InOut(bytemuck::cast_slice_mut(slice))))
    }

    /// The kind and size that are checked against the parameter.
    #[inline]
    pub fn ty(&self) -> Type {
        self.ty
    }

    #[inline]
    fn pointer(value: Value<'a>) -> Self {
        Self {
            ty: Type::new(Kind::Pointer, size_of::<u64>()),
            value,
        }
    }

    #[inline]
    fn scalar<T: NoUninit>(kind: Kind, value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self {
            ty: Type::new(kind, size_of::<T>()),
            value: Value::Scalar(bytes),
        }
    }
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arg({})", self.ty)
    }
}

macro_rules! scalars {
    ($kind:ident: $($ty:ty),+) => {$(
        impl From<$ty> for Arg<'_> {
            #[inline]
            fn from(value: $ty) -> Self {
                Self::scalar(Kind::$kind, value)
            }
        }
    )+};
}
scalars!(Integer: bool, u8, i8, u16, i16, u32, i32, u64, i64, usize, isize);
scalars!(Float: f16, bf16, f32, f64);

macro_rules! memory {
    ($constructor:ident: $($ty:ty),+) => {$(
        impl<'a, T> From<$ty> for Arg<'a> {
            fn from(memory: $ty) -> Self {
                Self::$constructor(memory)
            }
        }
    )+};
}
memory!(device: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T>);
memory!(device: &'a DeviceBuffer<T>, &'a ForeignSlice<T>);
memory!(device_mut: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T>);
memory!(device_mut: &'a mut DeviceBuffer<T>, &'a mut ForeignSlice<T>);

/// `DevicePtr<T>` without the `T`.
pub(super) trait Readable {
    fn address<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// `DevicePtrMut<T>` without the `T`.
pub(super) trait Writable {
    fn address<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// Names the element type, so that one implementation serves every `DevicePtr<T>`.
#[repr(transparent)]
struct Typed<T, D>(D, PhantomData<T>);

// SAFETY: it is `repr(transparent)` over `D`, and its other field is an empty marker.
unsafe impl<T, D> TransparentWrapper<D> for Typed<T, D> {}

impl<T, D: DevicePtr<T>> Readable for Typed<T, D> {
    fn address<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T, D: DevicePtrMut<T>> Writable for Typed<T, D> {
    fn address<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr_mut(stream)
    }
}
