//! The cuDNN handle of each GPU and thread.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::sys::{CUresult, cuStreamQuery};
use gpu_device::{Capability, CudaContext, CudaStream, During};

use crate::status::log_failure;
use crate::{Result, Version, check, sys};

const OPERATION: &str = "use cuDNN";

thread_local! {
    static HANDLES: RefCell<Vec<Rc<Owned>>> = const { RefCell::new(Vec::new()) };
}

/// This thread's cuDNN handle for a GPU, together with the stream on which to run.
///
/// It cannot leave the thread, since cuDNN's handles are not thread-safe. Values for different
/// streams of one GPU share the raw handle, which is bound again at each use.
#[derive(Clone, Debug)]
pub struct Handle {
    owned: Rc<Owned>,
    stream: Arc<CudaStream>,
}

impl Handle {
    /// The handle for `stream`'s GPU. It is made on first use, and kept until the thread ends.
    ///
    /// # Errors
    ///
    /// Those of [`version`](crate::version), [`Error::OldGpu`](crate::Error::OldGpu), or cuDNN's
    /// or the driver's own.
    pub fn for_stream(stream: &Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        let kept = HANDLES.try_with(|handles| {
            handles
                .borrow()
                .iter()
                .find(|owned| owned.is_for(context))
                .cloned()
        });
        let owned = match kept {
            Ok(Some(owned)) => owned,
            _ => {
                let owned = Rc::new(Owned::new(context)?);
                // This fails only in a thread that is ending, where the handle is simply not kept.
                let _ = HANDLES.try_with(|handles| handles.borrow_mut().push(owned.clone()));
                owned
            }
        };
        Ok(Self {
            owned,
            stream: stream.clone(),
        })
    }

    /// Stops keeping this thread's handle for `context`, which otherwise keeps the context open.
    pub fn release(context: &CudaContext) {
        let _ =
            HANDLES.try_with(|handles| handles.borrow_mut().retain(|owned| !owned.is_for(context)));
    }

    /// Gives the raw handle to `call`, which makes one cuDNN call, and maps the status.
    ///
    /// `operation` is a verb phrase that follows "failed to".
    ///
    /// # Errors
    ///
    /// [`Error::Cudnn`](crate::Error::Cudnn) with cuDNN's explanation, or
    /// [`Error::Device`](crate::Error::Device) if the true cause is a lost context or a fork.
    pub fn call(
        &self,
        operation: &str,
        call: impl FnOnce(sys::cudnnHandle_t) -> sys::cudnnStatus_t,
    ) -> Result<()> {
        let outcome = check(call(self.bind()?), operation);
        if outcome.is_err() {
            // SAFETY: the stream is alive.
            let polled = unsafe { cuStreamQuery(self.stream.cu_stream()) };
            if polled != CUresult::CUDA_ERROR_NOT_READY {
                polled.during(operation, self.stream.context())?;
            }
        }
        outcome
    }

    /// Makes the context current, binds the raw handle to the stream, and gives it.
    ///
    /// It is valid while `self` lives, and stays bound until this thread uses another `Handle`.
    ///
    /// # Errors
    ///
    /// cuDNN's or the driver's own.
    pub fn bind(&self) -> Result<sys::cudnnHandle_t> {
        make_current(self.stream.context())?;
        // SAFETY: the handle and the stream are alive, and of one context.
        let status = unsafe { sys::cudnnSetStream(self.owned.raw, self.stream.cu_stream().cast()) };
        check(status, "bind a stream")?;
        Ok(self.owned.raw)
    }

    /// As [`bind`](Self::bind), for the calls in `cudnn-sys`.
    ///
    /// # Errors
    ///
    /// cuDNN's or the driver's own.
    #[cfg(feature = "cudnn-sys")]
    pub fn bind_cudnn_sys(&self) -> Result<cudnn_sys::cudnnHandle_t> {
        self.bind().map(<*mut _>::cast)
    }

    /// The stream on which its work runs.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The version of cuDNN.
    pub fn version(&self) -> Version {
        self.owned.version
    }
}

#[derive(Debug)]
struct Owned {
    raw: sys::cudnnHandle_t,
    version: Version,
    context: Arc<CudaContext>,
}

impl Owned {
    fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let version = crate::version()?;
        make_current(context)?;
        let (major, minor) = context.compute_capability().during(OPERATION, context)?;
        version.check_capability(Capability::new(major.unsigned_abs(), minor.unsigned_abs()))?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: cuDNN writes one pointer.
        check(unsafe { sys::cudnnCreate(&mut raw) }, "create a handle")?;
        Ok(Self {
            raw,
            version,
            context: context.clone(),
        })
    }

    fn is_for(&self, context: &CudaContext) -> bool {
        self.context.cu_ctx() == context.cu_ctx()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // After a fork, a fault or the driver's shutdown, there is nothing that can be freed.
        if make_current(&self.context).is_ok() {
            // SAFETY: the handle is ours, and its context is current.
            log_failure(unsafe { sys::cudnnDestroy(self.raw) }, "destroy a handle");
        }
    }
}

fn make_current(context: &CudaContext) -> Result<()> {
    gpu_device::check_context(context, OPERATION)?;
    Ok(context.bind_to_thread().during(OPERATION, context)?)
}
