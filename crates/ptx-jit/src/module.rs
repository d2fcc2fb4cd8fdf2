//! Loaded code.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use gpu_device::cudarc::driver::sys::{self, CUresult};
use gpu_device::cudarc::driver::{DriverError, result};
use gpu_device::{CudaContext, During};

use crate::context::make_current;
use crate::cubin::CubinInfo;
use crate::kernel::Function;
use crate::{Arch, Error, Global, Input, Kernel, Linker, Result, Signature};

/// Code that is loaded on a GPU.
///
/// Clones share it. It is unloaded, after the work on its context has ended, when the last clone,
/// [`Kernel`] and [`Global`] is dropped. Keep one for as long as a captured graph uses its kernels.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
    kernels: BTreeMap<String, Entry>,
    globals: Vec<String>,
    /// C++ expressions, such as `scale<float>`, with their symbols.
    aliases: Vec<(String, String)>,
}

#[derive(Default)]
struct Entry {
    signature: Option<Signature>,
    function: OnceLock<Arc<Function>>,
}

// SAFETY: the driver's handles may be used from any thread, and at once.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Module {
    /// Compiles and loads PTX text. For several inputs, files, options or logs, use a [`Linker`].
    ///
    /// # Errors
    /// Those of [`Linker::link`].
    pub fn from_ptx(context: &Arc<CudaContext>, ptx: &str) -> Result<Self> {
        Linker::new()
            .input(Input::ptx(ptx))
            .link(context)?
            .load(context)
    }

    /// Loads a finished cubin. Its launches are checked by size, from CUDA 12.4's driver on.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if it is damaged, [`Error::WrongArch`] if it is for another GPU.
    pub fn from_cubin(context: &Arc<CudaContext>, cubin: &[u8]) -> Result<Self> {
        Self::load(context, cubin, Vec::new(), Vec::new())
    }

    pub(crate) fn load(
        context: &Arc<CudaContext>,
        cubin: &[u8],
        signatures: Vec<Signature>,
        aliases: Vec<(String, String)>,
    ) -> Result<Self> {
        let name = || "the cubin".to_owned();
        let info = CubinInfo::parse(cubin).map_err(|reason| Error::InvalidInput {
            name: name(),
            reason,
        })?;
        let mut kernels: BTreeMap<_, _> = info
            .kernels
            .into_iter()
            .map(|name| (name, Entry::default()))
            .collect();
        for signature in signatures {
            if let Some(entry) = kernels.get_mut(signature.name()) {
                entry.signature = Some(signature);
            }
        }
        // The cubin is copied into aligned memory. The driver reads its headers in place, and the
        // caller's bytes may have any alignment, as those of `include_bytes!` do.
        let mut image = vec![0_u64; cubin.len().div_ceil(size_of::<u64>())];
        bytemuck::cast_slice_mut(&mut image)[..cubin.len()].copy_from_slice(cubin);

        make_current(context)?;
        // SAFETY: the image is a whole ELF file, which the driver copies.
        let loaded = unsafe { result::module::load_data(image.as_ptr().cast()) };
        if let Err(DriverError(code)) = loaded {
            let needed = Arch::of(context)?;
            if code == CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU || !info.arch.cubin_runs_on(needed) {
                let built_for = Some(info.arch);
                return Err(Error::WrongArch {
                    name: name(),
                    built_for,
                    needed,
                    log: String::new(),
                });
            }
        }
        let handle = loaded.during("load a module", context)?;
        Ok(Self(Arc::new(Loaded {
            context: context.clone(),
            handle,
            kernels,
            globals: info.globals,
            aliases,
        })))
    }

    /// The context that the module is loaded on.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
    }

    /// The symbols of the kernels, sorted.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.0.kernels.keys().map(String::as_str)
    }

    /// The symbols of the `__device__` and `__constant__` variables, sorted.
    pub fn global_names(&self) -> impl Iterator<Item = &str> {
        self.0.globals.iter().map(String::as_str)
    }

    /// The kernel with this symbol, or this name from [`Program::instance`](crate::Program::instance).
    /// Only the first call for a kernel asks the driver, or allocates.
    ///
    /// # Errors
    /// [`Error::UnknownKernel`], which lists the known ones.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let symbol = self.symbol(name);
        let Some(entry) = self.0.kernels.get(symbol) else {
            let known = self
                .kernel_names()
                .map(|symbol| self.label(symbol).to_owned())
                .collect();
            return Err(Error::UnknownKernel {
                name: name.to_owned(),
                known,
            });
        };
        let function = match entry.function.get() {
            Some(function) => function,
            None => {
                let context = self.context();
                make_current(context)?;
                // SAFETY: the module is loaded.
                let handle = unsafe { result::module::get_function(self.0.handle, c_name(symbol)) };
                let handle = handle.during("load a kernel", context)?;
                // SAFETY: the handle is this module's, and every `Kernel` keeps the module loaded.
                let function = unsafe {
                    Function::new(
                        context,
                        handle,
                        symbol,
                        self.label(symbol),
                        entry.signature.clone(),
                    )
                }?;
                entry.function.get_or_init(|| Arc::new(function))
            }
        };
        Ok(Kernel::new(self.clone(), function.clone()))
    }

    /// The variable with this symbol, or this name from [`Program::instance`](crate::Program::instance).
    ///
    /// # Errors
    /// [`Error::UnknownGlobal`], which lists the known ones.
    pub fn global(&self, name: &str) -> Result<Global> {
        let context = self.context();
        make_current(context)?;
        match self.find_global(&c_name(self.symbol(name))) {
            Err(DriverError(
                CUresult::CUDA_ERROR_NOT_FOUND | CUresult::CUDA_ERROR_INVALID_VALUE,
            )) => {
                let known = self
                    .global_names()
                    .map(|symbol| self.label(symbol).to_owned())
                    .collect();
                Err(Error::UnknownGlobal {
                    name: name.to_owned(),
                    known,
                })
            }
            found => {
                let (address, size) = found.during("find a global", context)?;
                Ok(Global {
                    module: self.clone(),
                    name: name.to_owned(),
                    address,
                    size,
                })
            }
        }
    }

    fn find_global(&self, symbol: &CStr) -> Result<(u64, usize), DriverError> {
        let (mut address, mut size) = (0, 0);
        // SAFETY: the module is loaded, and the driver writes the two numbers.
        unsafe {
            sys::cuModuleGetGlobal_v2(&mut address, &mut size, self.0.handle, symbol.as_ptr())
        }
        .result()?;
        Ok((address, size))
    }

    fn symbol<'a>(&'a self, name: &'a str) -> &'a str {
        self.0
            .aliases
            .iter()
            .find(|(alias, _)| alias == name)
            .map_or(name, |(_, symbol)| symbol)
    }

    fn label<'a>(&'a self, symbol: &'a str) -> &'a str {
        self.0
            .aliases
            .iter()
            .find(|(_, known)| known == symbol)
            .map_or(symbol, |(alias, _)| alias)
    }
}

/// A name with a NUL in it becomes the empty name, which nothing has.
fn c_name(name: &str) -> CString {
    CString::new(name).unwrap_or_default()
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("kernels", &self.0.kernels.keys())
            .finish_non_exhaustive()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the context is alive, nothing else has the handle, and its kernels have ended
        // before it is unloaded. The thread gets its own context back.
        let unloaded = unsafe {
            sys::cuCtxPushCurrent_v2(self.context.cu_ctx())
                .result()
                .and_then(|()| {
                    let unloaded = result::ctx::synchronize()
                        .and_then(|()| result::module::unload(self.handle));
                    unloaded.and(sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result())
                })
        };
        if let Err(error) = unloaded {
            tracing::debug!(%error, "could not unload a module");
        }
    }
}
