//! What NVRTC gives back.

use std::fmt;
use std::sync::Arc;

use gpu_device::CudaContext;

use crate::ptx::signatures_of;
use crate::{Input, Linker, Module, Result};

/// The result of compiling a [`Program`](crate::Program).
#[derive(Clone)]
pub struct Compiled {
    pub(crate) ptx: String,
    /// Empty for a PTX target.
    pub(crate) cubin: Vec<u8>,
    pub(crate) log: String,
    /// Each instance's expression and symbol.
    pub(crate) symbols: Vec<(String, String)>,
    pub(crate) is_cached: bool,
}

impl Compiled {
    /// The PTX, which either target gives.
    pub fn ptx(&self) -> &str {
        &self.ptx
    }

    /// The machine code, for a [`Target::Cubin`](crate::Target::Cubin).
    pub fn cubin(&self) -> Option<&[u8]> {
        (!self.cubin.is_empty()).then_some(&self.cubin)
    }

    /// The compiler's warnings, from the cache too. Empty if there were none.
    pub fn log(&self) -> &str {
        &self.log
    }

    /// The mangled name of an expression that was given to [`Program::instance`](crate::Program::instance).
    pub fn symbol(&self, instance: &str) -> Option<&str> {
        self.symbols
            .iter()
            .find(|(known, _)| known == instance)
            .map(|(_, symbol)| symbol.as_str())
    }

    /// Whether this came from the cache.
    pub fn is_cached(&self) -> bool {
        self.is_cached
    }

    /// Loads the code on a context. Code that was compiled with `-rdc=true` needs a [`Linker`].
    ///
    /// # Errors
    /// Those of [`Module::from_cubin`], or for a PTX target those of [`Module::from_ptx`].
    pub fn load(&self, context: &Arc<CudaContext>) -> Result<Module> {
        let linked;
        let cubin = match self.cubin() {
            Some(cubin) => cubin,
            None => {
                linked = Linker::new().input(Input::ptx(&self.ptx)).link(context)?;
                linked.cubin()
            }
        };
        Module::load(
            context,
            cubin,
            signatures_of(&self.ptx),
            self.symbols.clone(),
        )
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled")
            .field("log", &self.log)
            .field("symbols", &self.symbols)
            .field("is_cached", &self.is_cached)
            .finish_non_exhaustive()
    }
}
