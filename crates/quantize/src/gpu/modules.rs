//! The embedded PTX. Each module is linked when it is first used.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use gpu_device::CudaContext;
use ptx_jit::{Kernel, Module};

use super::ampere::for_ampere;
use crate::{ElementType, Result};

/// A source file of `kernels/quantize`.
#[derive(Clone, Copy)]
pub(super) enum Source {
    BlockEncode,
    BlockDecode,
    BlockRecode,
    TileEncode,
    TileDecode,
    TileRecode,
    TallEncode,
    TallDecode,
    ColumnScales,
    LosslessEncode,
    LosslessDecode,
}

macro_rules! ptx {
    ($name:literal: $($variant:literal)+) => {
        &[$(include_str!(concat!("../../ptx/", $name, "_", $variant, ".ptx"))),+]
    };
}

/// In the order of [`Source`]. A recode has only wide types.
static PTX: [&[&str]; 11] = [
    ptx!("block_encode": "f32" "f64" "f16" "bf16"),
    ptx!("block_decode": "f32" "f64" "f16" "bf16"),
    ptx!("block_recode": "f32" "f64"),
    ptx!("tile_encode": "f32" "f64" "f16" "bf16"),
    ptx!("tile_decode": "f32" "f64" "f16" "bf16"),
    ptx!("tile_recode": "f32" "f64"),
    ptx!("tall_encode": "f32" "f64" "f16" "bf16"),
    ptx!("tall_decode": "f32" "f64" "f16" "bf16"),
    ptx!("column_scales": "f32" "f64" "f16" "bf16"),
    &[include_str!("../../ptx/lossless_encode.ptx")],
    &[include_str!("../../ptx/lossless_decode.ptx")],
];

pub(super) struct Modules {
    is_ampere: bool,
    linked: [[Slot; 4]; 11],
}

#[derive(Default)]
struct Slot {
    module: OnceLock<Module>,
    /// Keeps two threads from linking the same module at once. One of them would have to unload its
    /// copy, which waits for all work on the GPU. That work may include a collective that is waiting
    /// for this very thread, which would then never end.
    linking: Mutex<()>,
}

impl Slot {
    fn get_or_link(&self, link: impl FnOnce() -> Result<Module>) -> Result<&Module> {
        if let Some(module) = self.module.get() {
            return Ok(module);
        }
        let _linking = self.linking.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = self.module.get() {
            return Ok(module);
        }
        let module = link()?;
        Ok(self.module.get_or_init(|| module))
    }
}

impl Modules {
    pub(super) fn new(is_ampere: bool) -> Self {
        Self {
            is_ampere,
            linked: Default::default(),
        }
    }

    pub(super) fn kernel(
        &self,
        context: &Arc<CudaContext>,
        source: Source,
        element: ElementType,
        name: &str,
    ) -> Result<Kernel> {
        let variant = match element {
            ElementType::F32 => 0,
            ElementType::F64 => 1,
            ElementType::F16 => 2,
            ElementType::Bf16 => 3,
        };
        let module = self.linked[source as usize][variant].get_or_link(|| {
            let ptx = PTX[source as usize][variant];
            Ok(if self.is_ampere {
                Module::from_ptx(context, &for_ampere(ptx))
            } else {
                Module::from_ptx(context, ptx)
            }?)
        })?;
        Ok(module.kernel(name)?)
    }
}
