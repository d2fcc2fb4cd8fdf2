//! The launches of the lossless codec.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gpu_device::cudarc::driver::result::memset_d8_async;
use gpu_device::{CudaStream, DevicePtr, DevicePtrMut, During};
use ptx_jit::{Arg, args};

use super::modules::Source;
use super::{Gpu, Uses, plan};
use crate::lossless::{BLOCK, damaged};
use crate::operation::check_len;
use crate::{Error, Result, ValueType};

/// The threads that share a block. It must match `kernels/quantize/lossless.cuh`, as must `Kind`.
const THREADS: usize = 1024;
/// What a plan has for each block.
const PLAN_WORDS: usize = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Kind {
    size: u32,
    shift: u32,
    width: u32,
}

/// A tensor's bytes on a GPU, for [`Gpu::plan_lossless`] and [`Gpu::encode_lossless`].
#[derive(Clone, Copy)]
pub struct Lossless<'a> {
    kind: ValueType,
    values: &'a dyn DevicePtr<u8>,
    base: Option<&'a dyn DevicePtr<u8>>,
}

impl<'a> Lossless<'a> {
    /// The address of `values` must be a multiple of a value's size.
    pub fn new(kind: ValueType, values: &'a dyn DevicePtr<u8>) -> Self {
        let base = None;
        Self { kind, values, base }
    }

    /// Packs only the changes from this earlier version of the tensor.
    #[must_use]
    pub fn base(self, base: &'a dyn DevicePtr<u8>) -> Self {
        let base = Some(base);
        Self { base, ..self }
    }

    fn plan_len(&self) -> usize {
        Gpu::lossless_plan_len(self.kind, self.values.len())
    }
}

impl std::fmt::Debug for Lossless<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of {:?}", self.values.len(), self.kind)
    }
}

impl Gpu {
    /// The length of the plan for a tensor of so many bytes.
    pub fn lossless_plan_len(kind: ValueType, bytes: usize) -> usize {
        1 + PLAN_WORDS * blocks(kind, bytes)
    }

    /// Queues the first half of an encode, which leaves the packed size in bytes in `plan[0]`.
    ///
    /// A caller can thus send the size ahead, and allocate no more than it needs. The bytes are
    /// those of [`Cpu::encode_lossless`](crate::Cpu::encode_lossless).
    ///
    /// ```no_run
    /// use quantize::{Gpu, Lossless, ValueType, gpu_device::Device};
    ///
    /// let device = Device::open(0)?;
    /// let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
    /// let (old, new) = (stream.clone_htod(&[7_u8; 4096])?, stream.clone_htod(&[8_u8; 4096])?);
    /// let tensor = Lossless::new(ValueType::Bf16, &new).base(&old);
    ///
    /// let mut plan = stream.alloc_zeros::<u64>(Gpu::lossless_plan_len(ValueType::Bf16, 4096))?;
    /// gpu.plan_lossless(&stream, tensor, &mut plan)?;
    /// let size = stream.clone_dtoh(&plan)?[0] as usize;
    /// let mut packed = stream.alloc_zeros::<u8>(size.next_multiple_of(4))?;
    /// gpu.encode_lossless(&stream, tensor, &plan, &mut packed)?;
    ///
    /// let (mut values, mut refused) = (old, stream.alloc_zeros::<u32>(1)?);
    /// gpu.apply_lossless(&stream, ValueType::Bf16, &packed.slice(..size), &mut values, &mut refused)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a buffer's length, address or context does not fit, or the driver fails.
    pub fn plan_lossless(
        &self,
        stream: &Arc<CudaStream>,
        tensor: Lossless<'_>,
        plan: &mut (impl DevicePtrMut<u64> + ?Sized),
    ) -> Result<()> {
        check_len("the plan", tensor.plan_len(), self.len("the plan", plan)?)?;
        let ([values, base, count], _read) = self.lend(stream, tensor)?;
        let (plan, _written) = plan.device_ptr_mut(stream);
        self.clear(stream, plan, size_of::<u64>())?;
        let kind = Kind::of(tensor.kind);
        let args = args![Arg::value(&kind), values, base, count, plan];
        self.launch_blocks(stream, Source::LosslessEncode, "plan_lossless", count, args)
    }

    /// Queues the second half, for a tensor that has not changed since its plan was made.
    ///
    /// `packed` is written in words of 4 bytes. So its address must be a multiple of 4, and its length
    /// the packed size, rounded up to such a multiple. Bytes that do not fit are left out.
    ///
    /// # Errors
    /// If a buffer's length, address or context does not fit, or the driver fails.
    pub fn encode_lossless(
        &self,
        stream: &Arc<CudaStream>,
        tensor: Lossless<'_>,
        plan: &(impl DevicePtr<u64> + ?Sized),
        packed: &mut (impl DevicePtrMut<u8> + ?Sized),
    ) -> Result<()> {
        check_len("the plan", tensor.plan_len(), self.len("the plan", plan)?)?;
        let len = self.len("the packed buffer", packed)?;
        let least = len
            .next_multiple_of(4)
            .max(4 * blocks(tensor.kind, tensor.values.len()));
        check_len("the packed buffer", least, len)?;
        let ([values, base, count], _read) = self.lend(stream, tensor)?;
        let (plan, _planned) = plan.device_ptr(stream);
        let (packed, _written) = packed.device_ptr_mut(stream);
        self.clear(stream, aligned(packed, 4)?, len)?;
        let (kind, words) = (Kind::of(tensor.kind), len as u64 / 4);
        let args = args![Arg::value(&kind), values, base, count, plan, packed, words];
        self.launch_blocks(
            stream,
            Source::LosslessEncode,
            "encode_lossless",
            count,
            args,
        )
    }

    /// Queues [`Cpu::decode_lossless`](crate::Cpu::decode_lossless). Where that would return an error
    /// for damage or a missing base, this adds to `refused[0]`, and the values are then unspecified.
    ///
    /// # Errors
    /// If a buffer's length, address or context does not fit, or the driver fails.
    pub fn decode_lossless(
        &self,
        stream: &Arc<CudaStream>,
        kind: ValueType,
        packed: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<u8> + ?Sized),
        refused: &mut (impl DevicePtrMut<u32> + ?Sized),
    ) -> Result<()> {
        self.unpack(stream, (kind, false), packed, values, refused)
    }

    /// Queues [`Cpu::apply_lossless`](crate::Cpu::apply_lossless).
    ///
    /// # Errors
    /// As for [`decode_lossless`](Self::decode_lossless), which also explains `refused`.
    pub fn apply_lossless(
        &self,
        stream: &Arc<CudaStream>,
        kind: ValueType,
        packed: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<u8> + ?Sized),
        refused: &mut (impl DevicePtrMut<u32> + ?Sized),
    ) -> Result<()> {
        self.unpack(stream, (kind, true), packed, values, refused)
    }

    fn unpack(
        &self,
        stream: &Arc<CudaStream>,
        (kind, has_base): (ValueType, bool),
        packed: &(impl DevicePtr<u8> + ?Sized),
        values: &mut (impl DevicePtrMut<u8> + ?Sized),
        refused: &mut (impl DevicePtrMut<u32> + ?Sized),
    ) -> Result<()> {
        let (len, packed_len) = (
            self.len("the tensor", values)?,
            self.len("the packed input", packed)?,
        );
        kind.check(len)?;
        check_len(
            "the count of refusals",
            1,
            self.len("the count of refusals", refused)?,
        )?;
        if packed_len < 4 * blocks(kind, len) || (len == 0 && packed_len > 0) {
            return Err(damaged("they are not those of so many values"));
        }
        let (packed, _read) = packed.device_ptr(stream);
        let (values, _written) = values.device_ptr_mut(stream);
        let (refused, _counted) = refused.device_ptr_mut(stream);
        let (values, count) = (aligned(values, kind.size())?, (len / kind.size()) as u64);
        let (kind, packed_len, has_base) = (Kind::of(kind), packed_len as u64, u32::from(has_base));
        let args = args![
            Arg::value(&kind),
            packed,
            packed_len,
            values,
            count,
            has_base,
            refused
        ];
        self.launch_blocks(
            stream,
            Source::LosslessDecode,
            "decode_lossless",
            count,
            args,
        )
    }

    /// The addresses of the values and of the base, which may be null, and the number of values.
    fn lend<'a>(
        &self,
        stream: &'a Arc<CudaStream>,
        tensor: Lossless<'a>,
    ) -> Result<([u64; 3], Uses<'a, 2>)> {
        let (len, size) = (self.len("the tensor", tensor.values)?, tensor.kind.size());
        tensor.kind.check(len)?;
        if let Some(base) = tensor.base {
            check_len("the base", len, self.len("the base", base)?)?;
        }
        let (values, values_use) = tensor.values.device_ptr(stream);
        let (base, base_use) = tensor.base.map(|base| base.device_ptr(stream)).unzip();
        let (values, base) = (aligned(values, size)?, aligned(base.unwrap_or(0), size)?);
        Ok((
            [values, base, (len / size) as u64],
            [Some(values_use), base_use],
        ))
    }

    fn clear(&self, stream: &Arc<CudaStream>, address: u64, len: usize) -> Result<()> {
        self.call::<f32>(stream)?;
        // SAFETY: the callers pass the start of a buffer that they have borrowed for this stream.
        let cleared = unsafe { memset_d8_async(address, 0, len, stream.cu_stream()) };
        Ok(cleared.during("clear a buffer", &self.0.context)?)
    }

    fn launch_blocks<'a>(
        &self,
        stream: &Arc<CudaStream>,
        source: Source,
        name: &str,
        count: u64,
        args: impl AsMut<[Arg<'a>]>,
    ) -> Result<()> {
        // These modules serve every type, and have no variants.
        let call = self.call::<f32>(stream)?;
        match (count as usize).div_ceil(BLOCK) {
            0 => Ok(()),
            blocks => call.launch(source, name, plan::grid(blocks, THREADS, 0)?, args),
        }
    }
}

impl Kind {
    fn of(kind: ValueType) -> Self {
        let (size, (shift, width)) = (kind.size() as u32, kind.exponent());
        Self { size, shift, width }
    }
}

fn blocks(kind: ValueType, bytes: usize) -> usize {
    bytes.div_ceil(kind.block_bytes())
}

fn aligned(address: u64, size: usize) -> Result<u64> {
    let reason = "on a GPU, the lossless codec needs its values at a multiple of their size, and \
                  the bytes that it writes at a multiple of 4";
    (address.is_multiple_of(size as u64).then_some(address)).ok_or(Error::InvalidOption { reason })
}
