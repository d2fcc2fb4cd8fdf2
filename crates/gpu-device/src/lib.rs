//! CUDA devices, streams and memory.

pub use cudarc;
