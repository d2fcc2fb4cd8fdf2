//! Making a context current.

use gpu_device::{CudaContext, During};

use crate::Result;

#[inline]
pub(crate) fn make_current(context: &CudaContext) -> Result<()> {
    Ok(context
        .bind_to_thread()
        .during("make the context current", context)?)
}
