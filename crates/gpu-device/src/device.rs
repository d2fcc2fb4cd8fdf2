//! An open GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaStream};

use crate::failure::without_context;
use crate::handle::OwnedHandle;
use crate::per_thread::PerThread;
use crate::{
    Allocator, ComputeMode, DeviceId, DeviceInfo, DeviceOptions, During, Error, Handle, Library,
    Profiler, Result, driver, fork,
};

/// A GPU, opened on its primary context: the one that PyTorch, candle and the CUDA runtime use.
///
/// Clones are cheap and share everything. Dropping the last one releases this crate's hold on the
/// context, and never resets the device.
#[derive(Clone, Debug)]
pub struct Device(Arc<Shared>);

type Handles = PerThread<Arc<OwnedHandle>>;

#[derive(Debug)]
struct Shared {
    info: DeviceInfo,
    options: DeviceOptions,
    cublas: Handles,
    cusparse: Handles,
    cusolver: Handles,
    curand: Handles,
    generators_made: AtomicU64,
    streams: PerThread<Arc<CudaStream>>,
    profiler: Profiler,
    allocator: Allocator,
    context: Arc<CudaContext>,
}

impl DeviceOptions {
    /// Opens a GPU by index or UUID.
    ///
    /// # Errors
    ///
    /// Those of [`Device::open`].
    pub fn open(&self, id: impl Into<DeviceId>) -> Result<Device> {
        Device::open_with(id.into(), self)
    }
}

impl Device {
    /// Opens a GPU by index or UUID, and makes its context current on this thread.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchDevice`]; [`Error::Unavailable`] if another process holds the GPU in
    /// exclusive mode; those of [`Library::load`] if there is no driver.
    pub fn open(id: impl Into<DeviceId>) -> Result<Self> {
        Self::options().open(id)
    }

    /// The default options, to change and then open a GPU with.
    pub fn options() -> DeviceOptions {
        DeviceOptions::default()
    }

    fn open_with(id: DeviceId, options: &DeviceOptions) -> Result<Self> {
        let info = id.find()?;
        Library::Driver
            .load()?
            .require(driver::CONTEXT_SYMBOLS.split_whitespace())?;
        let context = open_context(&info)?;
        if options.abort_on_context_loss {
            crate::abort_on_context_loss(&context, true);
        }
        let allocator = Allocator::new(&context, options.caching, options.memory_cap)?;
        tracing::info!("opened {info}");
        Ok(Self(Arc::new(Shared {
            info,
            options: options.clone(),
            cublas: Handles::default(),
            cusparse: Handles::default(),
            cusolver: Handles::default(),
            curand: Handles::default(),
            generators_made: AtomicU64::new(0),
            streams: PerThread::default(),
            profiler: Profiler::new(&context, &allocator, options.profile),
            allocator,
            context,
        })))
    }

    /// The fixed facts about this GPU.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The primary context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
    }

    /// This thread's stream, made on first use. It does not wait for the default stream.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`], or the driver's error if the stream cannot be made.
    pub fn stream(&self) -> Result<Arc<CudaStream>> {
        fork::refuse_fork("use a stream")?;
        self.0.streams.get_or_make(|| {
            self.context()
                .new_stream()
                .during("create a stream", self.context())
        })
    }

    /// The caching allocator.
    pub fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }

    /// The profiler.
    #[inline]
    pub fn profiler(&self) -> &Profiler {
        &self.0.profiler
    }

    /// This thread's cuBLAS handle, made on first use. Asking for it makes the context current.
    ///
    /// # Errors
    ///
    /// [`Error::LibraryNotFound`], or the library's or driver's error.
    pub fn cublas(&self) -> Result<Handle> {
        self.handle(&self.0.cublas, |stream| {
            OwnedHandle::cublas(stream, self.0.options.tensor_cores)
        })
        .map(Handle::new)
    }

    /// This thread's cuSPARSE handle.
    ///
    /// # Errors
    ///
    /// As for [`cublas`](Self::cublas).
    pub fn cusparse(&self) -> Result<Handle> {
        self.handle(&self.0.cusparse, OwnedHandle::cusparse)
            .map(Handle::new)
    }

    /// This thread's handle for cuSOLVER's dense routines.
    ///
    /// # Errors
    ///
    /// As for [`cublas`](Self::cublas).
    pub fn cusolver(&self) -> Result<Handle> {
        self.handle(&self.0.cusolver, OwnedHandle::cusolver)
            .map(Handle::new)
    }

    /// This thread's cuRAND generator, seeded as [`DeviceOptions::seed`] says.
    ///
    /// # Errors
    ///
    /// As for [`cublas`](Self::cublas).
    pub fn curand(&self) -> Result<Handle> {
        self.generator().map(Handle::new)
    }

    /// Restarts this thread's cuRAND generator from `seed`.
    ///
    /// # Errors
    ///
    /// As for [`cublas`](Self::cublas).
    pub fn seed_curand(&self, seed: u64) -> Result<()> {
        self.generator()?.seed(seed)
    }

    fn generator(&self) -> Result<Arc<OwnedHandle>> {
        // The step between the seeds of one device's threads. It is large, so that they do not meet
        // the seeds of other ranks, which are often 1, 2, 3 and so on.
        const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        self.handle(&self.0.curand, |stream| {
            let earlier = self.0.generators_made.fetch_add(1, Ordering::Relaxed);
            OwnedHandle::curand(
                stream,
                self.0.options.seed.wrapping_add(earlier.wrapping_mul(STEP)),
            )
        })
    }

    fn handle(
        &self,
        handles: &Handles,
        make: impl FnOnce(Arc<CudaStream>) -> Result<OwnedHandle>,
    ) -> Result<Arc<OwnedHandle>> {
        const OPERATION: &str = "use a library handle";
        fork::refuse_fork(OPERATION)?;
        self.context()
            .bind_to_thread()
            .during(OPERATION, self.context())?;
        handles.get_or_make(|| make(self.stream()?).map(Arc::new))
    }

    /// Waits for all work on the context, from every thread and library.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if any of that work faulted.
    pub fn synchronize(&self) -> Result<()> {
        const OPERATION: &str = "wait for the GPU";
        fork::refuse_fork(OPERATION)?;
        self.context()
            .synchronize()
            .during(OPERATION, self.context())
    }
}

fn open_context(info: &DeviceInfo) -> Result<Arc<CudaContext>> {
    let (index, mode) = (info.index(), info.compute_mode());
    CudaContext::new(index).map_err(|error| {
        // Older drivers report a GPU that is taken or prohibited as an invalid one.
        let refused = error.0 == CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE
            || (error.0 == CUresult::CUDA_ERROR_INVALID_DEVICE && mode != ComputeMode::Shared)
            || mode == ComputeMode::Prohibited;
        match without_context(error, &format!("open GPU {index}")) {
            Error::Driver(failure) if refused => Error::Unavailable {
                index,
                mode,
                failure,
            },
            other => other,
        }
    })
}
