//! The codecs on vector instructions and threads.

mod cntk;
mod compiled;
mod decode;
mod encode;
mod group;
mod lanes;
mod largest;
mod lossless;
mod memory;
mod parts;
mod rot;
mod rows;
mod source;
mod tasks;

use std::sync::Arc;

use compiled::Compiled;
pub use lanes::InstructionSet;
use lanes::Simd;
use memory::Shared;
use source::{Source, Sum, Tensors, Values};
use tasks::{TASK, Tasks};

use crate::operation::{check_len, check_list};
use crate::{Decode, Element, Encode, Error, HostResidual, Result, Wide};

/// Runs the codecs on this processor. Results do not depend on the number of threads, and decoding
/// does not depend on the instruction set. Clones share their threads.
#[derive(Clone, Debug)]
pub struct Cpu {
    simd: Simd,
    threads: Threads,
}

#[derive(Clone, Debug)]
enum Threads {
    Caller,
    Rayon,
    Own(Arc<rayon::ThreadPool>),
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Cpu {
    /// Uses the best instruction set, and rayon's current thread pool.
    pub fn new() -> Self {
        Self {
            simd: Simd::best(),
            threads: Threads::Rayon,
        }
    }

    /// Uses this many threads of its own; for 1, the caller's alone; for 0, one for each core.
    ///
    /// # Errors
    /// If the threads cannot be started.
    pub fn with_threads(self, threads: usize) -> Result<Self> {
        if threads == 1 {
            return Ok(Self {
                threads: Threads::Caller,
                ..self
            });
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|cause| Error::Threads {
            threads,
            cause: cause.to_string(),
        })?;
        Ok(Self {
            threads: Threads::Own(Arc::new(pool)),
            ..self
        })
    }

    /// Uses this instruction set.
    ///
    /// # Errors
    /// If the processor lacks it.
    pub fn with_instruction_set(self, requested: InstructionSet) -> Result<Self> {
        match Simd::new(requested) {
            Some(simd) => Ok(Self { simd, ..self }),
            None => Err(Error::UnsupportedInstructions {
                requested,
                best: Simd::best().set(),
            }),
        }
    }

    /// The instruction set in use.
    pub fn instruction_set(&self) -> InstructionSet {
        self.simd.set()
    }

    /// The number of threads in use.
    pub fn threads(&self) -> usize {
        match &self.threads {
            Threads::Caller => 1,
            Threads::Rayon => rayon::current_num_threads(),
            Threads::Own(pool) => pool.current_num_threads(),
        }
    }

    /// Packs `values`, plus the residual if there is one.
    ///
    /// A column or block that holds a NaN or an infinity decodes as NaN, and spoils no other.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the layout.
    pub fn encode<T: Element>(
        &self,
        how: Encode<'_>,
        values: &[T],
        residual: HostResidual<'_, T::Wide>,
        packed: &mut [u8],
    ) -> Result<()> {
        check_len("the input", how.layout.len(), values.len())?;
        let source = Values {
            simd: self.simd,
            parts: how.layout.parts(),
            tensors: Tensors::Flat(values),
        };
        self.encode_from::<T>(how, &source, residual, packed)
    }

    /// Like [`encode`](Self::encode), with each tensor of the layout in a buffer of its own.
    ///
    /// # Errors
    /// If the number of tensors, or a buffer's length or type, does not fit the layout.
    pub fn encode_list<T: Element>(
        &self,
        how: Encode<'_>,
        tensors: &[&[T]],
        residual: HostResidual<'_, T::Wide>,
        packed: &mut [u8],
    ) -> Result<()> {
        check_list(how.layout, tensors.iter().map(|tensor| tensor.len()))?;
        let source = Values {
            simd: self.simd,
            parts: how.layout.parts(),
            tensors: Tensors::List(tensors),
        };
        self.encode_from::<T>(how, &source, residual, packed)
    }

    /// Unpacks one buffer, or the sum of several, into `values`. What is finite in the wide type
    /// stays finite in `T`.
    ///
    /// # Errors
    /// If a buffer's length or type does not fit the layout.
    pub fn decode<T: Element>(
        &self,
        how: Decode<'_>,
        packed: &[u8],
        values: &mut [T],
    ) -> Result<()> {
        check_len("the output", how.layout.len(), values.len())?;
        self.decode_into(how, packed, &Tensors::Flat(Shared::new(values)))
    }

    /// Like [`decode`](Self::decode), with each tensor of the layout in a buffer of its own.
    ///
    /// # Errors
    /// If the number of tensors, or a buffer's length or type, does not fit the layout.
    pub fn decode_list<T: Element>(
        &self,
        how: Decode<'_>,
        packed: &[u8],
        tensors: &mut [&mut [T]],
    ) -> Result<()> {
        check_list(how.layout, tensors.iter().map(|tensor| tensor.len()))?;
        let tensors: Vec<_> = tensors
            .iter_mut()
            .map(|tensor| Shared::new(tensor))
            .collect();
        self.decode_into(how, packed, &Tensors::List(&tensors))
    }

    /// Decodes `inputs`, sums and scales them, and encodes the result, which never leaves the
    /// cache. This is the middle step of an all-reduce. The bytes are those of a
    /// [`decode`](Self::decode) to `F` and an [`encode`](Self::encode).
    ///
    /// # Errors
    /// If the layouts differ in more than their codecs' widths, if `from` accumulates, or if a
    /// buffer's length or type does not fit its layout.
    pub fn recode<F: Wide>(
        &self,
        from: Decode<'_>,
        inputs: &[u8],
        to: Encode<'_>,
        residual: HostResidual<'_, F>,
        packed: &mut [u8],
    ) -> Result<()> {
        from.check::<F>(inputs.len())?;
        from.check_recode(to)?;
        let sum = Sum {
            simd: self.simd,
            how: from,
            columns: from.extras.on_host()?,
            packed: inputs,
        };
        let source = (Compiled::<F>::get().as_source)(&sum);
        self.encode_from::<F>(to, source, residual, packed)
    }

    /// The largest magnitude among `values`, or NaN if they hold one, for
    /// [`Codec::carries`](crate::Codec::carries).
    pub fn largest<T: Element>(&self, values: &[T]) -> f64 {
        self.run(values.len(), |tasks| {
            largest::largest((self.simd, tasks), values)
        })
    }

    fn encode_from<T: Element>(
        &self,
        how: Encode<'_>,
        source: &dyn Source<T::Wide>,
        residual: HostResidual<'_, T::Wide>,
        packed: &mut [u8],
    ) -> Result<()> {
        how.check::<T>(residual.lens(), packed.len())?;
        let columns = how.extras.on_host()?;
        self.run(how.layout.len(), |tasks| {
            (Compiled::<T>::get().encode)(
                (self.simd, tasks),
                (how, columns),
                source,
                residual,
                packed,
            )
        });
        Ok(())
    }

    fn decode_into<T: Element>(
        &self,
        how: Decode<'_>,
        packed: &[u8],
        output: &Tensors<'_, Shared<'_, T>>,
    ) -> Result<()> {
        how.check::<T>(packed.len())?;
        let columns = how.extras.on_host()?;
        self.run(how.layout.len(), |tasks| {
            (Compiled::<T>::get().decode)(
                tasks,
                &Sum {
                    simd: self.simd,
                    how,
                    columns,
                    packed,
                },
                output,
            )
        });
        Ok(())
    }

    fn run<R: Send>(&self, len: usize, work: impl FnOnce(Tasks) -> R + Send) -> R {
        let parallel = len > TASK && !matches!(self.threads, Threads::Caller);
        match &self.threads {
            Threads::Own(pool) if parallel => pool.install(|| work(Tasks { parallel })),
            _ => work(Tasks { parallel }),
        }
    }
}
