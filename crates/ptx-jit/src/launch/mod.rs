//! Checked launches.

mod arg;
mod check;
mod device_copy;

use std::ffi::c_void;

use gpu_device::During;
use gpu_device::cudarc::driver::{CudaStream, SyncOnDrop, result};
use smallvec::SmallVec;

pub use self::arg::Arg;
use self::arg::Value;
pub use self::check::Mismatch;
use self::device_copy::DeviceCopy;
use crate::context::make_current;
use crate::{Error, Kernel, LaunchConfig, Result};

/// A launch with up to this many arguments does not allocate.
const INLINE_ARGS: usize = 32;

type Inline<T> = SmallVec<[T; INLINE_ARGS]>;

impl Kernel {
    /// Checks the arguments and the block against the kernel, then queues it on `stream`.
    ///
    /// `args` is usually made by [`args!`](crate::args); a `Vec` or a mutable slice serves too.
    /// The call returns without waiting, unless an argument is a host slice: then it waits for the
    /// stream, and the outputs are filled when it returns.
    ///
    /// # Errors
    /// [`Error::Launch`] if the launch does not fit the kernel, in which case nothing was queued,
    /// or the driver's error.
    ///
    /// # Safety
    /// PTX does not tell what a pointer points at, how much of it the kernel touches, whether it
    /// is written, or how a struct is laid out. The caller must make sure that:
    /// - the kernel stays within each buffer, and finds there the type that it expects;
    /// - it writes only to memory that was passed as mutable, and is free of data races;
    /// - memory passed by raw address outlives the kernel;
    /// - the arguments are right in full, if [`Kernel::signature`] is `None`.
    pub unsafe fn launch<'a>(
        &self,
        stream: &CudaStream,
        config: LaunchConfig,
        mut args: impl AsMut<[Arg<'a>]>,
    ) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.launch_slice(stream, &config, args.as_mut()) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn launch_slice(
        &self,
        stream: &CudaStream,
        config: &LaunchConfig,
        args: &mut [Arg<'_>],
    ) -> Result<()> {
        self.check(stream, config, args)
            .map_err(|mismatch| Error::Launch {
                kernel: self.name().to_owned(),
                mismatch,
            })?;
        let context = stream.context();
        make_current(context)?;

        // The driver takes the address of each argument's value. `words` holds those values, and
        // gets its full length at once, so that it never reallocates and moves them.
        let mut words: Inline<u64> = SmallVec::from_elem(0, args.len());
        let mut values: Inline<*mut c_void> = SmallVec::new();
        // When dropped, these record the launch as the last use of their memory.
        let mut uses: Inline<SyncOnDrop<'_>> = SmallVec::new();
        let mut copies = Vec::new();
        for (arg, word) in args.iter_mut().zip(&mut words) {
            let mut track = |(address, usage)| {
                uses.push(usage);
                address
            };
            *word = match &mut arg.value {
                Value::Bytes(bytes) => {
                    values.push(bytes.as_ptr().cast_mut().cast());
                    continue;
                }
                Value::Scalar(bytes) => u64::from_ne_bytes(*bytes),
                Value::Read(memory) => track(memory.address(stream)),
                Value::Write(memory) => track(memory.address(stream)),
                Value::Host(host) => {
                    let copy = DeviceCopy::upload(stream, host)
                        .during("upload a host argument", context)?;
                    let address = copy.address();
                    copies.push(copy);
                    address
                }
            };
            values.push(std::ptr::from_mut(word).cast());
        }
        // If cudarc could not order the launch after a buffer's earlier uses, it has stored that
        // error in the context. The launch must not go ahead then.
        if !uses.is_empty() {
            context
                .check_err()
                .during("order a launch after earlier work", context)?;
        }

        // SAFETY: each value is as large as its parameter and lives until the call returns, by
        // when the driver has copied it. The caller answers for what the kernel does.
        unsafe {
            let LaunchConfig {
                grid_dim,
                block_dim,
                shared_mem_bytes,
            } = *config;
            let (function, stream) = (self.cu_function(), stream.cu_stream());
            result::launch_kernel(
                function,
                grid_dim,
                block_dim,
                shared_mem_bytes,
                stream,
                &mut values,
            )
        }
        .during(self.operation(), context)?;

        if !copies.is_empty() {
            let finished = copies.iter_mut().try_for_each(DeviceCopy::download);
            finished
                .and_then(|()| stream.synchronize())
                .during(self.operation(), context)?;
        }
        Ok(())
    }

    fn check(
        &self,
        stream: &CudaStream,
        config: &LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<(), Mismatch> {
        if stream.context().cu_ctx() != self.module().context().cu_ctx() {
            return Err(Mismatch::ForeignStream);
        }
        if let Some(signature) = self.signature() {
            signature.check_call(config, args)?;
        }
        let (requested, limit) = (config.shared_mem_bytes, self.max_dynamic_shared_bytes());
        if requested > limit {
            return Err(Mismatch::SharedMemory { requested, limit });
        }
        check::check_shape(config, self.max_threads_per_block())
    }
}
