//! The codecs on a CUDA GPU.

mod ampere;
mod arguments;
mod blocks;
mod cache;
mod call;
mod column_scales;
mod columns;
mod lossless;
mod modules;
mod plan;

use std::{fmt, sync::Arc};

use arguments::Residuals;
use call::{Call, Values};
use gpu_device::cudarc::driver::SyncOnDrop;
use gpu_device::cudarc::driver::sys::CUdevice_attribute;
use gpu_device::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, During};
pub use lossless::Lossless;

use crate::operation::{check_len, check_list};
use crate::{Decode, Element, Encode, Error, Residual, Result, Wide};

/// A residual in device memory.
pub type DeviceResidual<'a, F> = Residual<'a, dyn DevicePtr<F> + 'a, dyn DevicePtrMut<F> + 'a>;

/// Runs the codecs on one GPU, on any cudarc stream and slices of its context.
///
/// Each call is the one of the same name on [`Cpu`](crate::Cpu), and returns once its kernels are
/// queued. All rotated and exact tensors of a layout share one launch, and those with CNTK's codecs
/// another, unless their columns have over 8,192 rows. Kernels are linked on first use, and clones
/// share them. A little device memory is kept for each stream, so a borrowed stream must outlive
/// this value. A call that has run once on a stream can be captured there in a CUDA graph, which this
/// value must outlive; see [`Encode::steps`].
///
/// ```no_run
/// use quantize::{Codec, Decode, DeviceResidual, Encode, Gpu, Layout, gpu_device::Device};
///
/// let device = Device::open(0)?;
/// let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
/// let layout = Layout::new::<f32>(Codec::Cntk1, &[4, 1000])?;
/// let mut gradient = stream.clone_htod(&[0.25_f32; 4000])?;
/// let mut residual = stream.alloc_zeros::<f32>(layout.len())?;
/// let mut packed = stream.alloc_zeros::<u8>(layout.packed_len())?;
///
/// let feedback = DeviceResidual::InPlace(&mut residual);
/// gpu.encode(&stream, Encode::new(&layout), &gradient, feedback, &mut packed)?;
/// gpu.decode(&stream, Decode::new(&layout), &packed, &mut gradient)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    context: Arc<CudaContext>,
    /// The most shared memory that a thread block may have.
    shared_limit: usize,
    modules: modules::Modules,
    cache: cache::Cache,
}

impl Shared {
    fn check_context(&self, what: &'static str, stream: &CudaStream) -> Result<()> {
        if stream.context().cu_ctx() == self.context.cu_ctx() {
            Ok(())
        } else {
            Err(Error::OtherContext { what })
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("ordinal", &self.0.context.ordinal())
            .finish_non_exhaustive()
    }
}

/// cudarc's guards for a call's buffers. Dropping a guard records that the stream has used its
/// buffer, so the guards must be kept until the launches are queued.
type Uses<'a, const N: usize> = [Option<SyncOnDrop<'a>>; N];

impl Gpu {
    /// Prepares the codecs for a context.
    ///
    /// # Errors
    /// If the driver cannot describe the device.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let (major, _) = context
            .compute_capability()
            .during("query the compute capability", context)?;
        Self::with(context, major >= 8)
    }

    /// Uses only what a GPU of compute capability 7.0 has. That is slower, and shows on a newer GPU
    /// what an older one would do.
    ///
    /// # Errors
    /// If the driver cannot describe the device.
    pub fn without_tensor_cores(context: &Arc<CudaContext>) -> Result<Self> {
        Self::with(context, false)
    }

    fn with(context: &Arc<CudaContext>, is_ampere: bool) -> Result<Self> {
        let limit = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let limit = context
            .attribute(limit)
            .during("query the shared memory limit", context)?;
        Ok(Self(Arc::new(Shared {
            context: context.clone(),
            shared_limit: limit as usize,
            modules: modules::Modules::new(is_ampere),
            cache: cache::Cache::default(),
        })))
    }

    /// The context that streams and buffers must belong to.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
    }

    /// Packs `values`; see [`Cpu::encode`](crate::Cpu::encode).
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn encode<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        how: Encode<'_>,
        values: &(impl DevicePtr<T> + ?Sized),
        residual: DeviceResidual<'_, T::Wide>,
        packed: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<T>(stream)?;
        check_len(
            "the input",
            how.layout.len(),
            self.len("the input", values)?,
        )?;
        let (base, _use) = values.device_ptr(stream);
        let (residuals, packed, _uses) = self.outputs::<T>(stream, how, residual, packed)?;
        call.encode(
            how,
            Values::Flat {
                base,
                element_size: size_of::<T>(),
            },
            residuals,
            packed,
        )
    }

    /// Like [`encode`](Self::encode), with each tensor of the layout in a buffer of its own. The
    /// list of addresses is uploaded only when it changes.
    ///
    /// # Errors
    /// If the number of tensors or a buffer's length, type or context does not fit, or the driver fails.
    pub fn encode_list<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        how: Encode<'_>,
        tensors: &[impl DevicePtr<T>],
        residual: DeviceResidual<'_, T::Wide>,
        packed: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<T>(stream)?;
        self.check_tensors(how.layout, tensors)?;
        let (addresses, _uses): (Vec<_>, Vec<_>) =
            tensors.iter().map(|t| t.device_ptr(stream)).unzip();
        let (residuals, packed, _uses) = self.outputs::<T>(stream, how, residual, packed)?;
        call.encode(how, Values::List(&addresses), residuals, packed)
    }

    /// Unpacks one buffer, or the sum of several; see [`Cpu::decode`](crate::Cpu::decode).
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, or the driver fails.
    pub fn decode<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        how: Decode<'_>,
        packed: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<T> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<T>(stream)?;
        how.check::<T>(self.len("the packed input", packed)?)?;
        check_len(
            "the output",
            how.layout.len(),
            self.len("the output", values)?,
        )?;
        let (packed, _read) = packed.device_ptr(stream);
        let (base, _written) = values.device_ptr_mut(stream);
        call.decode(
            how,
            packed,
            Values::Flat {
                base,
                element_size: size_of::<T>(),
            },
        )
    }

    /// Like [`decode`](Self::decode), with each tensor of the layout in a buffer of its own.
    ///
    /// # Errors
    /// If the number of tensors or a buffer's length, type or context does not fit, or the driver fails.
    pub fn decode_list<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        how: Decode<'_>,
        packed: &(impl DevicePtr<u8> + ?Sized),
        tensors: &mut [impl DevicePtrMut<T>],
    ) -> Result<()> {
        let call = self.call::<T>(stream)?;
        how.check::<T>(self.len("the packed input", packed)?)?;
        self.check_tensors(how.layout, tensors)?;
        let (packed, _read) = packed.device_ptr(stream);
        let (addresses, _written): (Vec<_>, Vec<_>) =
            tensors.iter_mut().map(|t| t.device_ptr_mut(stream)).unzip();
        call.decode(how, packed, Values::List(&addresses))
    }

    /// Decodes, sums and encodes in one kernel; see [`Cpu::recode`](crate::Cpu::recode). Only a
    /// column of CNTK's codecs that is too tall for shared memory has its sum kept in scratch.
    ///
    /// # Errors
    /// If the layouts differ in more than their codecs' widths, if `from` accumulates, if a buffer's
    /// length, type or context does not fit, or if the driver fails.
    pub fn recode<F: Wide>(
        &self,
        stream: &Arc<CudaStream>,
        from: Decode<'_>,
        inputs: &(impl DevicePtr<u8> + ?Sized),
        to: Encode<'_>,
        residual: DeviceResidual<'_, F>,
        packed: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        let call = self.call::<F>(stream)?;
        from.check::<F>(self.len("the packed input", inputs)?)?;
        from.check_recode(to)?;
        let (inputs, _read) = inputs.device_ptr(stream);
        let (residuals, packed, _uses) = self.outputs::<F>(stream, to, residual, packed)?;
        call.recode(from, inputs, to, residuals, packed)
    }

    fn call<'a, T: Element>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Call<'a>> {
        self.0.check_context("the stream", stream)?;
        let context = stream.context();
        context
            .bind_to_thread()
            .during("make the codec's context current", context)?;
        Ok(Call {
            gpu: &self.0,
            stream,
            element: T::TYPE,
        })
    }

    /// Returns a buffer's length, after checking that the buffer belongs to this GPU's context.
    fn len<T>(&self, what: &'static str, buffer: &(impl DeviceSlice<T> + ?Sized)) -> Result<usize> {
        self.0
            .check_context(what, buffer.stream())
            .map(|()| buffer.len())
    }

    fn check_tensors<T>(
        &self,
        layout: &crate::Layout,
        tensors: &[impl DeviceSlice<T>],
    ) -> Result<()> {
        tensors.iter().try_for_each(|tensor| {
            self.0
                .check_context("a tensor of the list", tensor.stream())
        })?;
        check_list(layout, tensors.iter().map(DeviceSlice::len))
    }

    /// Checks what an encode writes, and orders the stream after its earlier uses.
    fn outputs<'a, 'r: 'a, T: Element>(
        &self,
        stream: &'a CudaStream,
        how: Encode<'_>,
        residual: DeviceResidual<'r, T::Wide>,
        packed: &'a mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<(Residuals, u64, Uses<'a, 3>)> {
        let (old, new) = match residual {
            Residual::None => (None, None),
            Residual::InPlace(both) => (None, Some(both)),
            Residual::Separate(old, new) => (Some(old), Some(new)),
        };
        let lens = [
            old.map(|old| self.len("the residual", old)).transpose()?,
            new.as_deref()
                .map(|new| self.len("the residual", new))
                .transpose()?,
        ];
        how.check::<T>(lens, self.len("the packed buffer", packed)?)?;
        let (old, read) = old.map(|old| old.device_ptr(stream)).unzip();
        let (next, written) = new.map(|new| new.device_ptr_mut(stream)).unzip();
        let (packed, filled) = packed.device_ptr_mut(stream);
        let residuals = next.map(|next| Residuals {
            old: old.unwrap_or(next),
            next,
        });
        Ok((
            residuals.unwrap_or_default(),
            packed,
            [read, written, Some(filled)],
        ))
    }
}
