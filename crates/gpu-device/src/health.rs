//! Checking that a GPU computes correctly.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, result, sys};

use crate::{Allocator, Capability, CudaVersion, Device, During, Error, Result};

const OPERATION: &str = "run the health check";
const PTX: &str = concat!(include_str!("../ptx/health.ptx"), "\0");
const OLDEST_CARD: Capability = Capability::new(7, 0);
const OLDEST_DRIVER: CudaVersion = CudaVersion::new(12, 0);

/// The kernel has one thread block for each row. No GPU has this many multiprocessors, so each gets
/// work.
const ROWS: usize = 256;
const DEPTH: usize = 32;
const COLUMNS: usize = 64;

impl Device {
    /// Multiplies two small matrices on the GPU, and compares the result with the CPU's.
    ///
    /// It needs only the driver, and leaves the allocator's cap and figures alone.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the card or driver is too old, [`Error::Unhealthy`] for a wrong
    /// result, [`Error::ContextLost`], or the driver's error.
    pub fn check_health(&self) -> Result<()> {
        crate::check_context(self.context(), OPERATION)?;
        let (capability, driver) = (self.info().capability(), crate::driver_version()?);
        if capability < OLDEST_CARD || driver < OLDEST_DRIVER {
            return Err(Error::Unsupported { capability, driver });
        }

        let (left, right) = (matrix(ROWS * DEPTH, 37), matrix(DEPTH * COLUMNS, 53));
        let product = multiply(&self.stream()?, &left, &right)?;
        for (at, actual) in product.into_iter().enumerate() {
            let (row, column) = (at / COLUMNS, at % COLUMNS);
            let expected: f32 = (0..DEPTH)
                .map(|k| left[row * DEPTH + k] * right[k * COLUMNS + column])
                .sum();
            if actual != expected {
                let mismatch =
                    format!("{actual} at row {row}, column {column}, where the CPU has {expected}");
                return Err(Error::Unhealthy {
                    index: self.info().index(),
                    mismatch,
                });
            }
        }
        Ok(())
    }
}

/// Makes a matrix of small multiples of 1/8. Sums of their products are exact in f32, in any order
/// and with or without fused multiply-add, so the GPU's result must equal the CPU's.
fn matrix(len: usize, step: usize) -> Vec<f32> {
    (0..len)
        .map(|at| ((at * step % 251) as f32 - 125.0) / 8.0)
        .collect()
}

fn multiply(stream: &Arc<CudaStream>, left: &[f32], right: &[f32]) -> Result<Vec<f32>> {
    let context = stream.context();
    let allocator = Allocator::new(context, false, None)?;
    let (left, right) = (
        allocator.copy_of(stream, left)?,
        allocator.copy_of(stream, right)?,
    );
    let mut product = allocator.zeroed::<f32>(stream, ROWS * COLUMNS)?;

    // SAFETY: the text ends with a NUL, and allocating made the context current.
    let raw =
        unsafe { result::module::load_data(PTX.as_ptr().cast()) }.during(OPERATION, context)?;
    let module = Module { raw, context };
    let mut addresses = [
        left.device_ptr(stream).0,
        right.device_ptr(stream).0,
        product.device_ptr_mut(stream).0,
    ];
    let mut depth = DEPTH as u32;
    let [left_at, right_at, product_at] = addresses
        .each_mut()
        .map(|address| std::ptr::from_mut(address).cast::<c_void>());
    let mut arguments = [left_at, right_at, product_at, (&raw mut depth).cast()];
    // SAFETY: the arguments are the kernel's, the grid matches the matrices, and the buffers are
    // used only on the stream that will free them.
    unsafe {
        result::module::get_function(module.raw, c"health_matmul".into()).and_then(|kernel| {
            result::launch_kernel(
                kernel,
                (ROWS as u32, 1, 1),
                (COLUMNS as u32, 1, 1),
                0,
                stream.cu_stream(),
                &mut arguments,
            )
        })
    }
    .during(OPERATION, context)?;
    stream.synchronize().during(OPERATION, context)?;
    product.to_vec()
}

/// cudarc loads modules only with its `nvrtc` feature, which would link NVRTC into some programs.
struct Module<'a> {
    raw: sys::CUmodule,
    context: &'a CudaContext,
}

impl Drop for Module<'_> {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and its kernel has ended or failed.
        let unloaded = unsafe { result::module::unload(self.raw) };
        if let Err(error) = unloaded.during(OPERATION, self.context) {
            tracing::debug!("{error}");
        }
    }
}
