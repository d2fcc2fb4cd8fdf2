//! Encodes and decodes that return at once, and overlap with their copies to and from the host.
//!
//! A call takes its buffers by value and returns a [`Pending`], which gives them back when the work
//! has ended. So nothing can touch a buffer in flight, and leaking the handle leaks the buffers
//! rather than freeing them early. A call that is refused gives them back in its [`Failure`].
//!
//! ```no_run
//! use quantize::gpu_device::{Device, PinnedBuffer};
//! use quantize::pipeline::{InPlace, Pipeline};
//! use quantize::{Codec, Decode, Encode, Layout};
//!
//! let device = Device::open(0)?;
//! let (pipeline, stream) = (Pipeline::gpu(&device)?, device.stream()?);
//! let layout = Layout::new::<f32>(Codec::Cntk1, &[4, 1000])?;
//! let gradient = stream.clone_htod(&[0.25_f32; 4000])?;
//! let residual = InPlace(stream.alloc_zeros::<f32>(layout.len())?);
//! let message = PinnedBuffer::zeroed(device.context(), layout.packed_len())?;
//!
//! let pending = pipeline.encode(Encode::new(&layout), gradient, residual, message)?;
//! let (gradient, residual, message) = pending.wait()?;
//! // Exchange `message` with a peer here.
//! let pending = pipeline.decode(Decode::new(&layout), message, gradient)?;
//! // The stream waits for the decode, and this thread does not.
//! let (message, gradient) = pending.detach()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! On a GPU, kernels run on the caller's stream, and copies to and from the host each have a stream
//! of their own. A pinned buffer goes through a staging buffer on the GPU. The pipeline keeps as
//! many of those as its busiest moment needed, until it is trimmed or memory runs out.
//!
//! # Limits
//!
//! - The first call with each family of codecs and type loads its kernels, which blocks.
//! - The values are one buffer. For separate tensors, use `Gpu::encode_list` and `decode_list`.
//! - A call cannot own a borrowed view. Part of a buffer can enter as a `ForeignSlice`, whose
//!   memory you must keep alive until the call ends.
//! - A layout's padding reaches a pinned buffer as zeros. Other buffers keep their bytes there.
//! - cudarc remembers only a `CudaSlice`'s last reader. If you read one on several streams, wait
//!   for the others before a call writes it, or use a `DeviceBuffer`, which remembers all.

mod backend;
mod buffers;
mod cpu;
mod failure;
mod gpu;
mod options;
mod pending;
mod ticket;

pub use backend::Backend;
pub use buffers::{Feedback, InPlace, Input, Output, Separate};
pub use failure::Failure;
pub use options::PipelineOptions;
pub use pending::Pending;

use crate::operation::check_len;
use crate::{Decode, Element, Encode, Wide};

/// A call in flight, or why it was refused. Either holds the buffers `B`.
pub type Started<B> = Result<Pending<B>, Failure<B>>;

/// Queues encodes and decodes on a [`Gpu`](crate::Gpu) or a [`Cpu`](crate::Cpu).
///
/// Any number of calls can be in flight, from any threads. Clones share their streams and staging
/// buffers, or their thread. A packed buffer may be longer than a call needs; only its start is used.
///
/// ```
/// use quantize::pipeline::Pipeline;
/// use quantize::{Codec, Cpu, Decode, Encode, Layout};
///
/// let pipeline = Pipeline::cpu(&Cpu::new())?;
/// let layout = Layout::new::<f32>(Codec::Cntk32, &[3])?;
/// let packed = vec![0; layout.packed_len()];
/// let pending = pipeline.encode(Encode::new(&layout), vec![1.0_f32, 2.0, 3.0], (), packed)?;
/// let (values, (), packed) = pending.wait()?;
///
/// let add = Decode::new(&layout).accumulate(true);
/// let (_, values) = pipeline.decode(add, packed, values)?.wait()?;
/// assert_eq!(values, [2.0, 4.0, 6.0]);
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pipeline<D: Backend> {
    queue: D::Queue,
}

impl<D: Backend> Pipeline<D> {
    /// Starts to pack `values`; see [`Cpu::encode`](crate::Cpu::encode). The residual is `()`,
    /// [`InPlace`] or [`Separate`].
    ///
    /// # Errors
    /// If a buffer's length, type or context does not fit, there is no memory for staging, or the
    /// driver fails.
    pub fn encode<T, V, R, P>(
        &self,
        how: Encode<'_>,
        values: V,
        residual: R,
        packed: P,
    ) -> Started<(V, R, P)>
    where
        T: Element,
        V: Input<D, T>,
        R: Feedback<D, T::Wide>,
        P: Output<D, u8>,
    {
        let checked = check_len("the input", how.layout.len(), values.count())
            .and_then(|()| {
                how.check::<T>(
                    residual.counts(),
                    packed.count().min(how.layout.packed_len()),
                )
            })
            .and(how.extras.refuse());
        let buffers = (values, residual, packed);
        match checked {
            Ok(()) => D::start_encode(&self.queue, how, buffers),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }

    /// Starts to unpack one buffer, or the sum of several; see [`Cpu::decode`](crate::Cpu::decode).
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn decode<T, P, V>(&self, how: Decode<'_>, packed: P, values: V) -> Started<(P, V)>
    where
        T: Element,
        P: Input<D, u8>,
        V: Output<D, T>,
    {
        let checked = how
            .check::<T>(packed.count().min(input_len(how)))
            .and_then(|()| check_len("the output", how.layout.len(), values.count()))
            .and(how.extras.refuse());
        let buffers = (packed, values);
        match checked {
            Ok(()) => D::start_decode(&self.queue, how, buffers),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }

    /// Starts to decode, sum and encode in the type `F`; see [`Cpu::recode`](crate::Cpu::recode).
    ///
    /// # Errors
    /// As for [`encode`](Self::encode); if the layouts differ in more than their codecs' widths; or
    /// if `from` accumulates.
    pub fn recode<F, I, R, P>(
        &self,
        from: Decode<'_>,
        inputs: I,
        to: Encode<'_>,
        residual: R,
        packed: P,
    ) -> Started<(I, R, P)>
    where
        F: Wide,
        I: Input<D, u8>,
        R: Feedback<D, F>,
        P: Output<D, u8>,
    {
        let checked = from
            .check::<F>(inputs.count().min(input_len(from)))
            .and_then(|()| from.check_recode(to))
            .and(from.extras.refuse())
            .and(to.extras.refuse())
            .and_then(|()| {
                to.check::<F>(
                    residual.counts(),
                    packed.count().min(to.layout.packed_len()),
                )
            });
        let buffers = (inputs, residual, packed);
        match checked {
            Ok(()) => D::start_recode(&self.queue, from, to, buffers),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }
}

/// The packed bytes that a decode reads. An overflow saturates here, and `Decode::check` refuses
/// it.
fn input_len(how: Decode<'_>) -> usize {
    how.layout.packed_len().saturating_mul(how.inputs)
}
