//! Sizing a launch to fill the GPU.

use gpu_device::During;
use gpu_device::cudarc::driver::result;
use gpu_device::cudarc::driver::sys::{self, CUdevice_attribute};

use crate::{Error, Kernel, LaunchConfig, Result, Signature};

impl Kernel {
    /// How many blocks of `threads` threads, with that much dynamic shared memory, fit on one
    /// multiprocessor at once.
    ///
    /// # Errors
    /// The driver's.
    pub fn blocks_per_multiprocessor(
        &self,
        threads: u32,
        dynamic_shared_bytes: u32,
    ) -> Result<u32> {
        let context = self.bound_context()?;
        let (threads, bytes) = (
            threads.try_into().unwrap_or(i32::MAX),
            dynamic_shared_bytes as usize,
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
    pub fn full_occupancy(&self, dynamic_shared_bytes: u32) -> Result<LaunchConfig> {
        self.allow_dynamic_shared_memory(dynamic_shared_bytes)?;
        let context = self.bound_context()?;
        let (blocks, block_dim) =
            if let Some(block) = self.signature().and_then(Signature::required_block) {
                let multiprocessors = context
                    .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                    .during("count the multiprocessors", context)?;
                let each = self.blocks_per_multiprocessor(threads(block), dynamic_shared_bytes)?;
                (each * multiprocessors.unsigned_abs(), block)
            } else {
                let (mut blocks, mut threads, bytes) = (0, 0, dynamic_shared_bytes as usize);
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
            shared_mem_bytes: dynamic_shared_bytes,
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
}

fn threads(block: (u32, u32, u32)) -> u32 {
    block.0.saturating_mul(block.1).saturating_mul(block.2)
}
