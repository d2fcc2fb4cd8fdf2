//! Each thread's cuBLAS, cuSPARSE, cuRAND and cuSOLVER handles.
//!
//! They are made through symbols, not cudarc's wrappers, which panic in `Drop` and would make a
//! `dynamic-linking` program link all four libraries.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUresult};

use crate::{During, Error, Library, Result, fork};

type Raw = *mut c_void;

/// A handle of one of NVIDIA's maths libraries, bound to this thread's stream.
///
/// It cannot leave the thread, since the libraries keep per-call state in it. Leave its stream as
/// it is, and do not destroy it.
#[derive(Clone, Debug)]
pub struct Handle {
    owned: Arc<OwnedHandle>,
    this_thread: PhantomData<Raw>,
}

impl Handle {
    pub(crate) fn new(owned: Arc<OwnedHandle>) -> Self {
        Self {
            owned,
            this_thread: PhantomData,
        }
    }

    /// The raw handle, as the pointer type that the bindings in use ask for, such as
    /// `cudarc::cublas::sys::cublasHandle_t`. It is valid while this value lives.
    pub fn as_raw<T>(&self) -> *mut T {
        self.owned.raw.cast()
    }

    /// The stream on which its work runs.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.owned.stream
    }

    /// Maps the status that one of the library's calls returned, as [`During`] does the driver's.
    ///
    /// # Errors
    ///
    /// Unless `status` is zero: [`Error::ContextLost`] if that is the cause, or else
    /// [`Error::LibraryCall`].
    pub fn check(&self, status: u32, operation: &str) -> Result<()> {
        check(self.owned.library, &self.owned.stream, status, operation)
    }
}

#[derive(Debug)]
pub(crate) struct OwnedHandle {
    library: Library,
    raw: Raw,
    destroy: unsafe extern "C" fn(Raw) -> u32,
    stream: Arc<CudaStream>,
}

// SAFETY: only the thread that made it gets to use the handle. Any thread may destroy it.
unsafe impl Send for OwnedHandle {}
// SAFETY: as above.
unsafe impl Sync for OwnedHandle {}

impl OwnedHandle {
    pub(crate) fn cublas(stream: Arc<CudaStream>, tensor_cores: bool) -> Result<Self> {
        const CUBLAS_TF32_TENSOR_OP_MATH: c_int = 3;
        let handle = Self::new(
            Library::Cublas,
            ["cublasCreate_v2", "cublasSetStream_v2", "cublasDestroy_v2"],
            stream,
        )?;
        if tensor_cores {
            // SAFETY: the call takes a handle and an enum.
            unsafe { handle.set("cublasSetMathMode", CUBLAS_TF32_TENSOR_OP_MATH) }?;
        }
        Ok(handle)
    }

    pub(crate) fn cusparse(stream: Arc<CudaStream>) -> Result<Self> {
        Self::new(
            Library::Cusparse,
            ["cusparseCreate", "cusparseSetStream", "cusparseDestroy"],
            stream,
        )
    }

    pub(crate) fn cusolver(stream: Arc<CudaStream>) -> Result<Self> {
        Self::new(
            Library::Cusolver,
            [
                "cusolverDnCreate",
                "cusolverDnSetStream",
                "cusolverDnDestroy",
            ],
            stream,
        )
    }

    pub(crate) fn curand(stream: Arc<CudaStream>, seed: u64) -> Result<Self> {
        let calls = [
            "curandCreateGenerator",
            "curandSetStream",
            "curandDestroyGenerator",
        ];
        let handle = Self::new(Library::Curand, calls, stream)?;
        handle.seed(seed)?;
        Ok(handle)
    }

    fn new(
        library: Library,
        [create, set_stream, destroy]: [&str; 3],
        stream: Arc<CudaStream>,
    ) -> Result<Self> {
        const CURAND_RNG_PSEUDO_DEFAULT: c_int = 100;
        let loaded = library.load()?;
        let mut raw = null_mut();
        // SAFETY: the callers above name each library's calls, which have these signatures.
        unsafe {
            let destroy = loaded.symbol(destroy)?;
            let status = if library == Library::Curand {
                loaded.symbol::<unsafe extern "C" fn(*mut Raw, c_int) -> u32>(create)?(
                    &mut raw,
                    CURAND_RNG_PSEUDO_DEFAULT,
                )
            } else {
                loaded.symbol::<unsafe extern "C" fn(*mut Raw) -> u32>(create)?(&mut raw)
            };
            check(library, &stream, status, "create a handle")?;
            let handle = Self {
                library,
                raw,
                destroy,
                stream,
            };
            handle.set(set_stream, handle.stream.cu_stream())?;
            Ok(handle)
        }
    }

    /// Restarts a cuRAND generator.
    pub(crate) fn seed(&self, seed: u64) -> Result<()> {
        // SAFETY: both calls take a generator and a 64-bit integer.
        unsafe {
            self.set("curandSetPseudoRandomGeneratorSeed", seed)?;
            self.set("curandSetGeneratorOffset", 0u64)
        }
    }

    /// # Safety
    ///
    /// `call` must take this library's handle and a `V`.
    unsafe fn set<V>(&self, call: &str, value: V) -> Result<()> {
        // SAFETY: the caller vouches for the signature.
        let status = unsafe {
            self.library
                .load()?
                .symbol::<unsafe extern "C" fn(Raw, V) -> u32>(call)?(self.raw, value)
        };
        check(self.library, &self.stream, status, &format!("call {call}"))
    }
}

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        // In a forked child, or once the driver has shut down at exit, there is nothing to free.
        if fork::is_forked() || self.stream.context().bind_to_thread().is_err() {
            return;
        }
        // SAFETY: the handle is alive, and nothing else refers to it.
        let status = unsafe { (self.destroy)(self.raw) };
        if status != 0 {
            tracing::debug!(
                "{} returned status {status} for destroying a handle",
                self.library
            );
        }
    }
}

fn check(library: Library, stream: &CudaStream, status: u32, operation: &str) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // A library reports a lost context as a failure of its own, so ask the driver.
    // SAFETY: the stream is alive.
    let polled = unsafe { sys::cuStreamQuery(stream.cu_stream()) };
    if polled != CUresult::CUDA_ERROR_NOT_READY {
        polled.during(operation, stream.context())?;
    }
    Err(Error::LibraryCall {
        library,
        operation: operation.into(),
        status,
        name: status_name(library, status).into(),
    })
}

/// cuRAND and cuSOLVER have no call that names a status.
fn status_name(library: Library, status: u32) -> &'static str {
    use Library::{Cublas, Curand, Cusolver, Cusparse};
    match (library, status) {
        (Curand, 100) => "version mismatch",
        (Curand, 101) | (Cublas | Cusparse | Cusolver, 1) => "not initialised",
        (Curand, 102) | (Cublas, 3) | (Cusparse | Cusolver, 2) => "allocation failed",
        (Curand, 103) => "wrong type of generator",
        (Curand, 104) | (Cublas, 7) | (Cusparse | Cusolver, 3) => "invalid value",
        (Curand, 105) => "length is not a multiple of the dimension",
        (Curand, 204) | (Cublas, 8) | (Cusparse | Cusolver, 4) => "architecture mismatch",
        (Curand, 201) | (Cublas, 13) | (Cusparse | Cusolver, 6) => "execution failed",
        (Curand, 203) => "initialisation failed",
        (Curand, 999) | (Cublas, 14) | (Cusparse | Cusolver, 7) => "internal error",
        (Cublas, 15) | (Cusparse, 10) | (Cusolver, 9) => "not supported",
        _ => "see the library's manual",
    }
}
