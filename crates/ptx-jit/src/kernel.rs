//! A loaded kernel: its resources and its limits.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use gpu_device::cudarc::driver::result;
use gpu_device::cudarc::driver::sys::{
    self, CUdevice_attribute, CUfunction_attribute as Attribute, CUresult,
};
use gpu_device::{CudaContext, During, Library};

use crate::context::make_current;
use crate::{Error, Kind, Module, Param, Result, Signature, Type};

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
    static_shared_bytes: u32,
    local_bytes: u32,
    max_threads: u32,
    max_dynamic_shared_bytes: AtomicU32,
    raising_limit: Mutex<()>,
}

// SAFETY: the driver's handles may be used from any thread, and at once.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// # Safety
    /// `handle` must be a function of `context`, whose module stays loaded while the result is used.
    pub(crate) unsafe fn new(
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
            static_shared_bytes: read(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?,
            local_bytes: read(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?,
            max_threads: read(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_dynamic_shared_bytes: read(
                Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            )?
            .into(),
            raising_limit: Mutex::new(()),
            // SAFETY: the function's module is loaded.
            signature: signature.or_else(|| unsafe { signature_from_driver(handle, symbol) }),
        })
    }
}

/// Drivers tell the sizes of parameters from CUDA 12.4 on, which is later than the bindings.
///
/// # Safety
/// The function's module must be loaded.
unsafe fn signature_from_driver(function: sys::CUfunction, symbol: &str) -> Option<Signature> {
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
    pub fn static_shared_bytes(&self) -> u32 {
        self.function.static_shared_bytes
    }

    /// The bytes of local memory of a thread: its stack and its spilled registers.
    pub fn local_bytes(&self) -> u32 {
        self.function.local_bytes
    }

    /// The most threads in a block, given its registers and launch bounds.
    pub fn max_threads_per_block(&self) -> u32 {
        self.function.max_threads
    }

    /// The most dynamic shared memory that a launch may now ask for, in bytes.
    pub fn max_dynamic_shared_bytes(&self) -> u32 {
        self.function
            .max_dynamic_shared_bytes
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
        if bytes <= self.max_dynamic_shared_bytes() {
            return Ok(());
        }
        let context = self.bound_context()?;
        let per_block = context
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            .during("read the GPU's shared memory", context)?;
        let limit = per_block
            .unsigned_abs()
            .saturating_sub(self.static_shared_bytes());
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
            .max_dynamic_shared_bytes
            .store(bytes, Ordering::Release);
        Ok(())
    }

    pub(crate) fn operation(&self) -> &str {
        &self.function.operation
    }

    pub(crate) fn bound_context(&self) -> Result<&CudaContext> {
        let context = self.module.context();
        make_current(context)?;
        Ok(context)
    }
}
