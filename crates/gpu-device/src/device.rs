//! An open GPU.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaStream};

use crate::failure::without_context;
use crate::per_thread::PerThread;
use crate::{ComputeMode, DeviceInfo, During, Error, Library, Result, Uuid, driver};

/// Which GPU to open. It converts from an index or a [`Uuid`], and parses from either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// CUDA's index in this process.
    Index(usize),
    /// The GPU's own identity.
    Uuid(Uuid),
}

impl From<usize> for DeviceId {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl From<Uuid> for DeviceId {
    fn from(uuid: Uuid) -> Self {
        Self::Uuid(uuid)
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let index = text.trim().parse().map(Self::Index);
        index
            .or_else(|_| text.parse().map(Self::Uuid))
            .map_err(|_| Error::InvalidId {
                text: text.into(),
                expected: "a GPU's index or UUID, as `nvidia-smi -L` shows it",
            })
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

impl DeviceId {
    fn find(self) -> Result<DeviceInfo> {
        let visible = driver::device_count()?;
        let missing = Error::NoSuchDevice {
            wanted: self,
            visible,
        };
        match self {
            Self::Index(index) if index < visible => DeviceInfo::query(index),
            Self::Index(_) => Err(missing),
            // A broken GPU must not hide a sound one.
            Self::Uuid(uuid) => (0..visible)
                .filter_map(|ordinal| DeviceInfo::query(ordinal).ok())
                .find(|info| info.uuid() == uuid)
                .ok_or(missing),
        }
    }
}

/// A GPU, opened on its primary context: the one that PyTorch, candle and the CUDA runtime use.
///
/// Clones are cheap and share everything. Dropping the last one releases this crate's hold on the
/// context, and never resets the device.
#[derive(Clone, Debug)]
pub struct Device(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    info: DeviceInfo,
    streams: PerThread<Arc<CudaStream>>,
    context: Arc<CudaContext>,
}

impl Device {
    /// Opens a GPU by index or UUID, and makes its context current on this thread.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchDevice`]; [`Error::Unavailable`] if another process holds the GPU in
    /// exclusive mode; those of [`Library::load`] if there is no driver.
    pub fn open(id: impl Into<DeviceId>) -> Result<Self> {
        let info = id.into().find()?;
        Library::Driver
            .load()?
            .require(driver::CONTEXT_SYMBOLS.split_whitespace())?;
        let context = open_context(&info)?;
        tracing::info!("opened {info}");
        Ok(Self(Arc::new(Shared {
            info,
            streams: PerThread::default(),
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
        driver::refuse_fork("use a stream")?;
        self.0.streams.get_or_make(|| {
            self.context()
                .new_stream()
                .during("create a stream", self.context())
        })
    }

    /// Waits for all work on the context, from every thread and library.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if any of that work faulted.
    pub fn synchronize(&self) -> Result<()> {
        const OPERATION: &str = "wait for the GPU";
        driver::refuse_fork(OPERATION)?;
        self.context()
            .synchronize()
            .during(OPERATION, self.context())
    }
}

fn open_context(info: &DeviceInfo) -> Result<Arc<CudaContext>> {
    let (ordinal, mode) = (info.ordinal(), info.compute_mode());
    CudaContext::new(ordinal).map_err(|error| {
        // Older drivers report a GPU that is taken or prohibited as an invalid one.
        let refused = error.0 == CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE
            || (error.0 == CUresult::CUDA_ERROR_INVALID_DEVICE && mode != ComputeMode::Shared)
            || mode == ComputeMode::Prohibited;
        match without_context(error, &format!("open GPU {ordinal}")) {
            Error::Driver(failure) if refused => Error::Unavailable {
                ordinal,
                mode,
                failure,
            },
            other => other,
        }
    })
}
