//! Starting the driver.

use cudarc::driver::{result, sys};

use crate::failure::without_context;
use crate::fork::{refuse_fork, watch_for_fork};
use crate::{CudaVersion, Library, Result};

/// What enumeration calls. cudarc panics on a missing symbol, so each is looked up beforehand.
const ENUMERATION_SYMBOLS: &str = "cuInit cuGetErrorName cuGetErrorString cuDeviceGetCount \
    cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2";

/// What an open device calls, here or through cudarc's contexts, streams, slices and modules.
pub(crate) const CONTEXT_SYMBOLS: &str = "cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuCtxGetCurrent cuCtxSetCurrent cuCtxSynchronize cuStreamCreate cuStreamDestroy_v2 \
    cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuEventCreate cuEventDestroy_v2 \
    cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime cuMemGetInfo_v2 \
    cuMemAlloc_v2 cuMemFree_v2 cuMemAllocAsync cuMemFreeAsync cuMemAllocFromPoolAsync \
    cuMemPoolCreate cuMemPoolDestroy cuMemPoolTrimTo cuMemPoolGetAttribute cuMemPoolSetAttribute \
    cuMemHostAlloc cuMemFreeHost cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuMemcpyDtoDAsync_v2 cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel";

/// The newest CUDA release that the driver supports. This does not start the driver.
///
/// # Errors
///
/// Those of [`Library::load`], if there is no driver.
pub fn driver_version() -> Result<CudaVersion> {
    Library::Driver.load()?.require([
        "cuDriverGetVersion",
        "cuGetErrorName",
        "cuGetErrorString",
    ])?;
    let mut version = 0;
    // SAFETY: the driver writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }
        .result()
        .map_err(|error| without_context(error, "read the driver's version"))?;
    let version = version.unsigned_abs();
    Ok(CudaVersion::new(version / 1000, version % 1000 / 10))
}

/// Starts the driver and counts the GPUs that it shows to this process.
pub(crate) fn device_count() -> Result<usize> {
    const OPERATION: &str = "start the CUDA driver";
    refuse_fork(OPERATION)?;
    Library::Driver
        .load()?
        .require(ENUMERATION_SYMBOLS.split_whitespace())?;
    watch_for_fork();
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(count) => Ok(count.unsigned_abs() as usize),
        Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => Ok(0),
        Err(error) => Err(without_context(error, OPERATION)),
    }
}
