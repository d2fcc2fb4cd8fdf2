//! Choices that are made when a GPU is opened.

/// How to open a [`Device`](crate::Device).
///
/// ```no_run
/// let device = gpu_device::Device::options().tensor_cores(true).seed(7).open(0)?;
/// # Ok::<(), gpu_device::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) tensor_cores: bool,
    pub(crate) seed: u64,
    pub(crate) caching: bool,
    pub(crate) memory_cap: Option<u64>,
    pub(crate) profile: bool,
    pub(crate) abort_on_context_loss: bool,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            tensor_cores: false,
            seed: 0,
            caching: true,
            memory_cap: None,
            profile: false,
            abort_on_context_loss: false,
        }
    }
}

impl DeviceOptions {
    /// Lets cuBLAS multiply f32 on tensor cores, as TF32, which keeps 10 bits of each input's
    /// mantissa. Off by default, and without effect below capability 8.0.
    pub fn tensor_cores(mut self, allow: bool) -> Self {
        self.tensor_cores = allow;
        self
    }

    /// Seeds the cuRAND generators; the default is 0.
    ///
    /// The first thread to ask for one gets this seed, and later ones get seeds derived from it.
    /// Where that order can vary, have each thread call
    /// [`Device::seed_curand`](crate::Device::seed_curand).
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Whether the allocator keeps freed memory, as it does by default. If not, each buffer is its
    /// own `cuMemAlloc`, and dropping it waits for its stream.
    pub fn caching(mut self, cache: bool) -> Self {
        self.caching = cache;
        self
    }

    /// Limits the bytes that the allocator has in use, and gives back whatever it caches past that.
    pub fn memory_cap(mut self, bytes: u64) -> Self {
        self.memory_cap = Some(bytes);
        self
    }

    /// Whether the [`Profiler`](crate::Profiler) starts on. It is off by default.
    pub fn profile(mut self, enabled: bool) -> Self {
        self.profile = enabled;
        self
    }

    /// Turns on [`abort_on_context_loss`](crate::abort_on_context_loss) for the GPU's context.
    pub fn abort_on_context_loss(mut self, abort: bool) -> Self {
        self.abort_on_context_loss = abort;
        self
    }
}
