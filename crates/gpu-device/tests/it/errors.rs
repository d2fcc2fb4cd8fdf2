use gpu_device::cudarc::driver::sys::CUresult;
use gpu_device::{Device, During, Error};

use crate::fake_driver;
#[cfg(unix)]
use crate::process::holds_after_fork;
use crate::process::{isolated, output_of};

#[test]
fn an_ordinary_error_names_its_operation_and_spares_the_context() {
    isolated(fake_driver("well"), || {
        let device = Device::options()
            .abort_on_context_loss(true)
            .open(0)
            .unwrap();
        let error = CUresult::CUDA_ERROR_INVALID_VALUE
            .during("copy", device.context())
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "failed to copy: CUDA_ERROR_OTHER (the driver's words)"
        );
        assert!(!error.is_context_lost());
        device.check_health().unwrap();
    });
}

#[test]
#[cfg(unix)]
fn a_forked_child_gets_an_error_that_names_the_fork() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let stream = device.stream().unwrap();
        assert!(holds_after_fork(|| {
            let errors = [
                gpu_device::devices().err(),
                Device::open(0).err(),
                device.stream().err(),
                device.cublas().err(),
                device.allocator().zeroed::<u8>(&stream, 1).err(),
                device.check_health().err(),
            ];
            errors
                .iter()
                .all(|error| matches!(error, Some(Error::Forked { .. })))
        }));
        device.check_health().unwrap();
    });
}

#[test]
#[cfg(unix)]
fn the_fork_is_named_if_the_parent_used_cuda_through_another_library() {
    isolated(fake_driver("uninitialised"), || {
        gpu_device::Library::Driver.load().unwrap();
        assert!(holds_after_fork(|| Device::open(0)
            .unwrap_err()
            .to_string()
            .contains("a fork of")));
    });
}

#[test]
fn a_driver_that_cannot_start_is_not_taken_for_a_fork() {
    isolated(fake_driver("uninitialised"), || {
        assert!(matches!(Device::open(0), Err(Error::Driver(failure)) if failure.code() == 3));
    });
}

#[test]
fn later_errors_keep_the_first_cause() {
    isolated(fake_driver("faults"), || {
        let [device, same, other] = [0, 0, 2].map(|index| Device::open(index).unwrap());
        let first = device.check_health().unwrap_err();
        assert_eq!(
            first.driver_failure().unwrap().name(),
            "CUDA_ERROR_ILLEGAL_ADDRESS"
        );
        for later in [
            device.synchronize(),
            same.synchronize(),
            device.check_health(),
        ] {
            let later = later.unwrap_err();
            assert!(later.is_context_lost());
            assert_eq!(later.driver_failure(), first.driver_failure());
        }
        gpu_device::check_context(other.context(), "go on").unwrap();
    });
}

#[test]
fn a_lost_context_aborts_the_process_on_request() {
    let output = output_of(fake_driver("faults"), || {
        let _ = Device::options()
            .abort_on_context_loss(true)
            .open(0)
            .unwrap()
            .check_health();
    });
    if let Some(output) = output {
        assert!(crate::process::has_aborted(&output), "{}", output.status);
        assert!(String::from_utf8_lossy(&output.stderr).contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
    }
}
