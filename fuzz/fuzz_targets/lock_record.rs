//! Whatever a lock file holds, reading it never panics and its holder prints as one short line.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gpu_select::fuzzing::lock_record(bytes));
