use gpu_device::Device;
use gpu_device::cudarc::driver::result;
#[cfg(unix)]
use gpu_device::{During, Error};

#[cfg(unix)]
use crate::process::holds_after_fork;
use crate::process::output_of;
use crate::{alone, open};

fn launch_illegal_access(device: &Device) {
    let ptx = c".version 8.0\n.target sm_70\n.address_size 64\n\
        .visible .entry fault() { .reg .u64 %at; mov.u64 %at, 8; st.global.u64 [%at], %at; ret; }";
    let stream = device.stream().unwrap();
    // SAFETY: the kernel takes no arguments, and can harm only this process's context.
    unsafe {
        let module = result::module::load_data(ptx.as_ptr().cast()).unwrap();
        let kernel = result::module::get_function(module, c"fault".into()).unwrap();
        result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream.cu_stream(), &mut [])
            .unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(unix)]
fn a_forked_child_gets_an_error_that_names_the_fork() {
    alone(|| {
        let device = open();
        let stream = device.stream().unwrap();
        assert!(holds_after_fork(|| {
            let results = [
                device.check_health(),
                stream.synchronize().during("wait", device.context()),
            ];
            results
                .iter()
                .all(|result| matches!(result, Err(Error::Forked { .. })))
        }));
        device.check_health().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(unix)]
fn the_fork_is_named_if_the_parent_used_cuda_through_another_library() {
    alone(|| {
        let _theirs = gpu_device::CudaContext::new(0).unwrap();
        assert!(holds_after_fork(|| matches!(
            Device::open(0),
            Err(Error::Forked { .. })
        )));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn handles_in_thread_locals_are_dropped_quietly_at_exit() {
    let output = output_of(
        |_| (),
        || {
            thread_local!(static KEPT: (Device, [gpu_device::Handle; 2]) = {
                let device = open();
                let handles = [device.cublas().unwrap(), device.curand().unwrap()];
                (device, handles)
            });
            std::thread::spawn(|| KEPT.with(|_| ())).join().unwrap();
            KEPT.with(|_| ());
            std::process::exit(42);
        },
    );
    if let Some(output) = output {
        assert_eq!(
            (
                output.status.code(),
                &*String::from_utf8_lossy(&output.stderr)
            ),
            (Some(42), "")
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_illegal_access_stays_the_cause_and_fails_the_health_check_unsanitized() {
    alone(|| {
        let device = open();
        let (stream, cublas) = (device.stream().unwrap(), device.cublas().unwrap());
        let buffer = device.allocator().zeroed::<u8>(&stream, 1).unwrap();
        launch_illegal_access(&device);
        let first = device.synchronize().unwrap_err();
        assert_eq!(
            first.driver_failure().unwrap().name(),
            "CUDA_ERROR_ILLEGAL_ADDRESS"
        );

        let later = [
            buffer.to_vec().err(),
            device.allocator().zeroed::<u8>(&stream, 1).err(),
            cublas.check(13, "multiply").err(),
            device.check_health().err(),
        ];
        for error in later.map(Option::unwrap) {
            assert!(error.is_context_lost(), "{error}");
            assert_eq!(error.driver_failure(), first.driver_failure());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_illegal_access_aborts_the_process_on_request_unsanitized() {
    let output = output_of(
        |_| (),
        || {
            let device = Device::options()
                .abort_on_context_loss(true)
                .open(0)
                .unwrap();
            launch_illegal_access(&device);
            let _ = device.synchronize();
        },
    );
    if let Some(output) = output {
        assert!(crate::process::has_aborted(&output), "{}", output.status);
        assert!(String::from_utf8_lossy(&output.stderr).contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
    }
}
