//! Any `CUDA_VISIBLE_DEVICES` gives distinct devices, which a child process sees as the same ones.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gpu_select::fuzzing::visible_devices(bytes));
