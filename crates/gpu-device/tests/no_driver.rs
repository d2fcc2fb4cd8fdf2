//! The systems for which NVIDIA makes no driver.
#![cfg(not(any(target_os = "linux", windows)))]

use gpu_device::{Device, Error};

#[test]
fn opening_a_gpu_says_that_there_is_no_driver() {
    let error = Device::open(0).unwrap_err();
    assert!(matches!(error, Error::LibraryNotFound { .. }));
    assert!(error.to_string().contains("no CUDA driver for this system"));
}
