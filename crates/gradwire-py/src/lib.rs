//! The native half of the Python package `gradwire`.
//!
//! It knows nothing of PyTorch or NumPy: it gets addresses, sizes and streams, so one build serves
//! every version of both. It is private to the package, whose `_arrays.py` vouches for each address.

mod error;
mod gpu_select;
mod layout;
mod lossless;
mod memory;
mod place;
mod policy;
mod recipe;
mod schedule;
mod steps;

use pyo3::prelude::*;

#[pymodule]
mod _gradwire {
    use gradwire::quantize::Codec;
    use pyo3::prelude::*;

    use crate::error::Result;
    #[pymodule_export]
    use crate::gpu_select::{GpuLocks, cancel_waiter, started_gpus, survey_gpus};
    #[pymodule_export]
    use crate::schedule::{Pace, Schedule, Vote};
    #[pymodule_export]
    use crate::steps::{Among, Codings, Exchange, Finish, Pattern, Transfer};
    #[pymodule_export]
    use crate::{layout::Layout, place::Processor, recipe::Recipe};

    #[pymodule_export]
    use crate::policy::{bundle, travel};

    #[pymodule_export]
    use crate::lossless::{
        checksum, decode_lossless, encode_lossless, lossless_sizes, plan_lossless, write_lossless,
    };

    #[pymodule_export]
    use crate::memory::host_memory;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The usual spelling of a codec's name.
    #[pyfunction]
    fn codec_name(name: &str) -> Result<&'static str> {
        Ok(name.parse::<Codec>()?.name())
    }
}
