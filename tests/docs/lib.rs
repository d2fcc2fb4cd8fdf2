//! Makes a doctest of every Rust sample in the manual. `tests/test_docs.py` checks that no page
//! with one is missing here.
#![cfg(doctest)]

#[doc = include_str!("../../docs/cudnn-tensor.md")]
mod cudnn_tensor {}

#[doc = include_str!("../../docs/gpu-device.md")]
mod gpu_device {}

#[doc = include_str!("../../docs/gpu-select.md")]
mod gpu_select {}

#[doc = include_str!("../../docs/pipeline.md")]
mod pipeline {}

#[doc = include_str!("../../docs/ptx-jit.md")]
mod ptx_jit {}
