//! A loaded kernel: its resources, its limits and its occupancy.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use gpu_device::cudarc::driver::result;
use gpu_device::cudarc::driver::sys::{
    self, CUdevice_attribute, CUfunction_attribute as Attribute, CUresult,
};
use gpu_device::{CudaContext, During, Library};

use crate::{Error, Kind, LaunchConfig, Module, Param, Result, Signature, Type};

/// A kernel of a [`Module`], which it keeps loaded. Clones are cheap, and threads may share one.
#[derive(Clone, Debug)]
pub struct Kernel {
    module: Module,
    function: Arc<Function>,
}

/// What is known of a kernel, read once so that a launch asks the driver nothing.
#[derive(Debug)]
pub(crate) struct Function {
    handle: sys::CUfunction,
    name: String,
    operation: String,
    signature: Option<Signature>,
    registers: u32,
    static_shared_memory: u32,
    local_memory: u32,
    max_threads: u32,
    max_dynamic_shared_memory: AtomicU32,
    raising_limit: Mutex<()>,
}

// SAFETY: the driver's handles may be used from any thread, and at once.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// `context` must be current, and `handle` one of its functions.
    pub(crate) fn new(
        context: &CudaContext,
        handle: sys::CUfunction,
        symbol: &str,
        name: &str,
        signature: Option<Signature>,
    ) -> Result<Self> {
        let read = |attribute| {
            // SAFETY: the function's module is loaded.
            let value = unsafe { result::function::get_function_attribute(handle, attribute) };
            value
                .map(i32::unsigned_abs)
                .during("read a kernel's attributes", context)
        };
        Ok(Self {
            handle,
            name: name.to_owned(),
            operation: format!("launch `{name}`"),
            registers: read(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            static_shared_memory: read(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
            local_memory: read(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
            max_threads: read(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_dynamic_shared_memory: read(
                Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            )?
            .into(),
            raising_limit: Mutex::new(()),
            signature: signature.or_else(|| signature_from_driver(handle, symbol)),
        })
    }
}

/// Drivers tell the sizes of parameters from CUDA 12.4 on, which is later than the bindings.
fn signature_from_driver(function: sys::CUfunction, symbol: &str) -> Option<Signature> {
    type ParamInfo = unsafe extern "C" fn(sys::CUfunction, usize, *mut usize, *mut usize) -> u32;
    // SAFETY: this is the function's type in `cuda.h`.
    let query = unsafe {
        Library::Driver
            .load()
            .ok()?
            .symbol::<ParamInfo>("cuFuncGetParamInfo")
    }
    .ok()?;
    let mut params = Vec::new();
    loop {
        let (index, mut offset, mut size) = (params.len(), 0, 0);
        // SAFETY: the function's module is loaded, and the driver writes the two numbers.
        match unsafe { query(function, index, &mut offset, &mut size) } {
            0 => params.push(Param::new(
                format!("{symbol}_param_{index}"),
                Type::new(Kind::Untyped, size),
            )),
            past_the_last if past_the_last == CUresult::CUDA_ERROR_INVALID_VALUE as u32 => {
                return Some(Signature::new(symbol, params));
            }
            _ => return None,
        }
    }
}

impl Kernel {
    pub(crate) fn new(module: Module, function: Arc<Function>) -> Self {
        Self { module, function }
    }

    /// The name from [`Program::instance`](crate::Program::instance), or else the symbol.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The module that it is part of.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// What launches are checked against. Binary code has none on a driver before CUDA 12.4.
    pub fn signature(&self) -> Option<&Signature> {
        self.function.signature.as_ref()
    }

    /// The driver's handle, for calls that this crate does not make. It is valid while `self` lives.
    pub fn cu_function(&self) -> sys::CUfunction {
        self.function.handle
    }

    /// The registers of a thread.
    pub fn registers(&self) -> u32 {
        self.function.registers
    }

    /// The bytes of shared memory that a block declares, without the dynamic part.
    pub fn static_shared_memory(&self) -> u32 {
        self.function.static_shared_memory
    }

    /// The bytes of local memory of a thread: its stack and its spilled registers.
    pub fn local_memory(&self) -> u32 {
        self.function.local_memory
    }

    /// The most threads in a block, given its registers and launch bounds.
    pub fn max_threads_per_block(&self) -> u32 {
        self.function.max_threads
    }

    /// The most dynamic shared memory that a launch may now ask for, in bytes.
    pub fn max_dynamic_shared_memory(&self) -> u32 {
        self.function
            .max_dynamic_shared_memory
            .load(Ordering::Acquire)
    }

    /// Lets launches ask for `bytes` of dynamic shared memory, past the 48 KB that any kernel may have.
    ///
    /// The limit is shared by all users of the kernel, so it is never lowered.
    ///
    /// # Errors
    /// [`Error::SharedMemory`], with the most that the GPU has.
    pub fn allow_dynamic_shared_memory(&self, bytes: u32) -> Result<()> {
        let _raising = self
            .function
            .raising_limit
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if bytes <= self.max_dynamic_shared_memory() {
            return Ok(());
        }
        let context = self.bound_context()?;
        let per_block = context
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            .during("read the GPU's shared memory", context)?;
        let limit = per_block
            .unsigned_abs()
            .saturating_sub(self.static_shared_memory());
        if bytes > limit {
            return Err(Error::SharedMemory {
                kernel: self.name().to_owned(),
                requested: bytes,
                limit,
            });
        }
        let attribute = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function's module is loaded.
        unsafe { sys::cuFuncSetAttribute(self.cu_function(), attribute, bytes.cast_signed()) }
            .during("raise a kernel's shared memory limit", context)?;
        self.function
            .max_dynamic_shared_memory
            .store(bytes, Ordering::Release);
        Ok(())
    }

    /// How many blocks of `threads` threads, with that much dynamic shared memory, fit on one
    /// multiprocessor at once.
    ///
    /// # Errors
    /// The driver's.
    pub fn blocks_per_multiprocessor(
        &self,
        threads: u32,
        dynamic_shared_memory: u32,
    ) -> Result<u32> {
        let context = self.bound_context()?;
        let (threads, bytes) = (
            threads.try_into().unwrap_or(i32::MAX),
            dynamic_shared_memory as usize,
        );
        // SAFETY: the function's module is loaded.
        let blocks = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(
                self.cu_function(),
                threads,
                bytes,
            )
        };
        Ok(blocks
            .during("compute a kernel's occupancy", context)?
            .unsigned_abs())
    }

    /// The block with the best occupancy, and the smallest grid of such blocks that fills the GPU.
    /// This suits a kernel that strides over its data. A kernel that requires a block gets that one,
    /// and the limit on dynamic shared memory is raised as needed.
    ///
    /// # Errors
    /// [`Error::SharedMemory`] if the kernel may not have that much, or the driver's error.
    pub fn full_occupancy(&self, dynamic_shared_memory: u32) -> Result<LaunchConfig> {
        self.allow_dynamic_shared_memory(dynamic_shared_memory)?;
        let context = self.bound_context()?;
        let (blocks, block_dim) =
            if let Some(block) = self.signature().and_then(Signature::required_block) {
                let multiprocessors = context
                    .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                    .during("count the multiprocessors", context)?;
                let each = self.blocks_per_multiprocessor(threads(block), dynamic_shared_memory)?;
                (each * multiprocessors.unsigned_abs(), block)
            } else {
                let (mut blocks, mut threads, bytes) = (0, 0, dynamic_shared_memory as usize);
                // SAFETY: the function's module is loaded, and the driver writes the two numbers.
                unsafe {
                    sys::cuOccupancyMaxPotentialBlockSize(
                        &mut blocks,
                        &mut threads,
                        self.cu_function(),
                        None,
                        bytes,
                        0,
                    )
                }
                .during("compute a kernel's occupancy", context)?;
                (blocks.unsigned_abs(), (threads.unsigned_abs(), 1, 1))
            };
        Ok(LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim,
            shared_mem_bytes: dynamic_shared_memory,
        })
    }

    /// A launch with a thread for each of `items`, in blocks with the best occupancy. The grid has
    /// at least one block, and the last may be part empty, so the kernel must test its index.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if no grid is that large, or the driver's error.
    pub fn config_for(&self, items: usize) -> Result<LaunchConfig> {
        let config = self.full_occupancy(0)?;
        let blocks = items
            .div_ceil(threads(config.block_dim).max(1) as usize)
            .max(1);
        let blocks = i32::try_from(blocks).map_err(|_| Error::InvalidInput {
            name: format!("{items} items"),
            reason: format!(
                "they need {blocks} blocks, and a grid has at most {}",
                i32::MAX
            ),
        })?;
        Ok(LaunchConfig {
            grid_dim: (blocks.unsigned_abs(), 1, 1),
            ..config
        })
    }

    pub(crate) fn operation(&self) -> &str {
        &self.function.operation
    }

    fn bound_context(&self) -> Result<&CudaContext> {
        let context = self.module.context();
        context
            .bind_to_thread()
            .during("make the context current", context)?;
        Ok(context)
    }
}

fn threads(block: (u32, u32, u32)) -> u32 {
    block.0.saturating_mul(block.1).saturating_mul(block.2)
}
