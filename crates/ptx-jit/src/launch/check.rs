//! Decides whether a launch fits its kernel. Nothing here needs a GPU.

use crate::{Arg, LaunchConfig, Signature, Type};

type Dim = (u32, u32, u32);

// These are the same at every compute capability from 3.0 on.
const MAX_GRID: Dim = (i32::MAX as u32, 65_535, 65_535);
const MAX_BLOCK: Dim = (1024, 1024, 64);
const MAX_THREADS: u32 = 1024;

/// Why a launch was refused before it reached the driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Mismatch {
    /// There are fewer arguments than parameters.
    #[error(
        "it takes {expected} arguments and got {given}: the first one missing is `{name}` ({ty})"
    )]
    #[non_exhaustive]
    TooFewArguments {
        /// The number of parameters.
        expected: usize,
        /// The number of arguments.
        given: usize,
        /// The first parameter without an argument.
        name: String,
        /// Its type.
        ty: Type,
    },
    /// There are more arguments than parameters.
    #[error("it takes {expected} arguments and got {given}")]
    #[non_exhaustive]
    TooManyArguments {
        /// The number of parameters.
        expected: usize,
        /// The number of arguments.
        given: usize,
    },
    /// An argument has another size or kind than its parameter.
    #[error("parameter {index}, `{name}`: expected {expected}, got {given}")]
    #[non_exhaustive]
    Argument {
        /// The parameter's position, from 0.
        index: usize,
        /// Its name.
        name: String,
        /// Its type.
        expected: Type,
        /// The argument's type.
        given: Type,
    },
    /// A dimension of the grid is zero or too large.
    #[error("the grid {grid:?} is not between (1, 1, 1) and {MAX_GRID:?}")]
    #[non_exhaustive]
    Grid {
        /// The grid that was asked for.
        grid: (u32, u32, u32),
    },
    /// A dimension of the block is zero or too large.
    #[error("the block {block:?} is not between (1, 1, 1) and {MAX_BLOCK:?}")]
    #[non_exhaustive]
    Block {
        /// The block that was asked for.
        block: (u32, u32, u32),
    },
    /// The block has more threads than the kernel's launch bounds or registers allow.
    #[error("the block has {threads} threads, and the kernel's limit is {limit}")]
    #[non_exhaustive]
    TooManyThreads {
        /// The threads in the block.
        threads: u64,
        /// The kernel's limit.
        limit: u32,
    },
    /// The kernel was compiled for one block, and this is another.
    #[error("the block is {block:?}, and the kernel requires {required:?}")]
    #[non_exhaustive]
    RequiredBlock {
        /// The block that was asked for.
        block: (u32, u32, u32),
        /// The kernel's.
        required: (u32, u32, u32),
    },
    /// The launch asks for more dynamic shared memory than the kernel's current limit.
    #[error(
        "it asks for {requested} bytes of dynamic shared memory, and the kernel's limit is {limit}: \
         call `Kernel::allow_dynamic_shared_memory` first"
    )]
    #[non_exhaustive]
    SharedMemory {
        /// The bytes asked for.
        requested: u32,
        /// The limit.
        limit: u32,
    },
    /// The stream is of another context than the kernel's module.
    #[error("the stream belongs to another context: load the module on the stream's context")]
    ForeignStream,
}

impl Signature {
    /// Checks a launch as [`Kernel::launch`](crate::Kernel::launch) does, but without a GPU.
    /// The limits that registers and shared memory set are known only once a kernel is loaded.
    ///
    /// # Errors
    /// The first way in which the launch does not fit.
    pub fn check(&self, config: &LaunchConfig, args: &[Arg<'_>]) -> Result<(), Mismatch> {
        self.check_call(config, args)?;
        check_shape(
            config,
            self.max_threads_per_block()
                .unwrap_or(MAX_THREADS)
                .min(MAX_THREADS),
        )
    }

    pub(crate) fn check_call(
        &self,
        config: &LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<(), Mismatch> {
        let (expected, given) = (self.params().len(), args.len());
        if let Some(missing) = self.params().get(given) {
            let (name, ty) = (missing.name().to_owned(), missing.ty());
            return Err(Mismatch::TooFewArguments {
                expected,
                given,
                name,
                ty,
            });
        }
        if given > expected {
            return Err(Mismatch::TooManyArguments { expected, given });
        }
        for (index, (param, arg)) in self.params().iter().zip(args).enumerate() {
            if !param.ty().accepts(arg.ty()) {
                let name = param.name().to_owned();
                return Err(Mismatch::Argument {
                    index,
                    name,
                    expected: param.ty(),
                    given: arg.ty(),
                });
            }
        }
        match self.required_block() {
            Some(required) if required != config.block_dim => Err(Mismatch::RequiredBlock {
                block: config.block_dim,
                required,
            }),
            _ => Ok(()),
        }
    }
}

pub(super) fn check_shape(config: &LaunchConfig, limit: u32) -> Result<(), Mismatch> {
    let (grid, block) = (config.grid_dim, config.block_dim);
    if !within(grid, MAX_GRID) {
        return Err(Mismatch::Grid { grid });
    }
    let threads = (u64::from(block.0) * u64::from(block.1)).saturating_mul(block.2.into());
    if threads > limit.into() {
        return Err(Mismatch::TooManyThreads { threads, limit });
    }
    if !within(block, MAX_BLOCK) {
        return Err(Mismatch::Block { block });
    }
    Ok(())
}

fn within(dim: Dim, max: Dim) -> bool {
    (1..=max.0).contains(&dim.0) && (1..=max.1).contains(&dim.1) && (1..=max.2).contains(&dim.2)
}
