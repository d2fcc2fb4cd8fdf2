use std::process::Command;
use std::time::Duration;

use gpu_device::cudarc::driver::{result, sys};
use gpu_device::{CudaContext, Device, ForeignSlice, PinnedBuffer};

use crate::gate::{Gate, is_busy, is_held};
use crate::{alone, open};

#[test]
#[ignore = "needs a GPU"]
fn enumeration_agrees_with_nvidia_smi_and_makes_no_context() {
    alone(|| {
        let info = gpu_device::devices().unwrap().remove(0);
        let (mut flags, mut active) = (0, 1);
        // SAFETY: the driver writes two integers.
        unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut flags, &mut active) }
            .result()
            .unwrap();
        assert_eq!(active, 0);

        let query = [
            "--query-gpu=uuid,name,compute_cap,pci.bus_id",
            "--format=csv,noheader",
        ];
        let listed = String::from_utf8(
            Command::new("nvidia-smi")
                .args(query)
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap();
        let ours = format!(
            "{}, {}, {}, {}",
            info.uuid(),
            info.name(),
            info.capability(),
            info.pci_bus_id()
        );
        assert!(listed.contains(&ours), "{ours} is not in {listed}");
        assert!(
            info.cores().is_some() && info.clock_mhz() > 100 && info.total_bytes() > 1 << 30,
            "{info:?}"
        );
        assert_eq!(Device::open(info.uuid()).unwrap().info(), &info);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn closing_a_device_leaves_other_users_of_the_context_alone() {
    alone(|| {
        let theirs = CudaContext::new(0).unwrap();
        let values = theirs.default_stream().clone_htod(&[7u8; 9]).unwrap();
        let device = open();
        assert_eq!(device.context().cu_ctx(), theirs.cu_ctx());
        device.check_health().unwrap();
        drop(device);
        assert_eq!(theirs.default_stream().clone_dtoh(&values).unwrap(), [7; 9]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_copies_return_at_once_and_keep_their_order_across_streams() {
    alone(|| {
        let device = open();
        let (first, second) = (
            device.stream().unwrap(),
            device.context().new_stream().unwrap(),
        );
        let source = device.allocator().copy_of(&first, &[3u32; 1000]).unwrap();
        let mut target = device.allocator().zeroed::<u32>(&second, 1000).unwrap();
        let mut host = PinnedBuffer::zeroed(device.context(), 1000).unwrap();

        let gate = Gate::close(&first);
        host.copy_from_device(&first, &source).unwrap();
        host.copy_to_device(&second, &mut target).unwrap();
        assert!(is_held(&second) && !host.is_ready().unwrap());
        drop(gate);
        host.as_mut_slice().unwrap().fill(9);
        assert_eq!(target.to_vec().unwrap(), [3; 1000]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn empty_buffers_work() {
    let device = open();
    let stream = device.stream().unwrap();
    let mut empty = device.allocator().zeroed::<f32>(&stream, 0).unwrap();
    let mut host = PinnedBuffer::zeroed(device.context(), 0).unwrap();
    host.copy_from_device(&stream, &empty).unwrap();
    host.copy_to_device(&stream, &mut empty).unwrap();
    assert_eq!(host.as_slice().unwrap(), empty.to_vec().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn foreign_streams_and_memory_are_used_and_not_freed() {
    let device = open();
    let raw_stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream and the memory outlive their borrowers, and all work is on that stream.
    unsafe {
        let address = result::malloc_sync(12).unwrap();
        let stream = gpu_device::borrow_stream(device.context(), raw_stream.expose_provenance());
        stream
            .memcpy_htod(&[1u32, 2, 3], &mut ForeignSlice::new(&stream, address, 3))
            .unwrap();
        assert_eq!(
            stream
                .clone_dtoh(&ForeignSlice::<u32>::new(&stream, address + 4, 2))
                .unwrap(),
            [2, 3]
        );
        drop(stream);
        result::free_sync(address).unwrap();
        result::stream::destroy(raw_stream).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_profiler_times_the_gpu_without_stalling() {
    alone(|| {
        let device = Device::options().profile(true).open(0).unwrap();
        let stream = device.stream().unwrap();
        let scope = device.profiler().scope("held", &stream);
        stream.synchronize().unwrap();
        let gate = Gate::close(&stream);
        drop(scope);
        drop(device.profiler().scope("empty", &stream));
        assert!(is_busy(&stream));
        std::thread::sleep(Duration::from_millis(300));
        drop(gate);

        let report = device.profiler().report().unwrap();
        let [held, empty] = report.entries() else {
            panic!("{report}")
        };
        assert_eq!((held.name(), empty.name()), ("held", "empty"));
        assert!(held.time() >= Duration::from_millis(290), "{report}");
    });
}

#[cfg(feature = "cuda-driver-sys")]
#[test]
#[ignore = "needs a GPU"]
fn cuda_driver_sys_works_on_our_handles() {
    use cuda_driver_sys as old;
    use gpu_device::{AsDriverSys, DevicePtrMut};

    let device = open();
    let stream = device.stream().unwrap();
    let mut buffer = device.allocator().zeroed::<u32>(&stream, 5).unwrap();
    let event = device.context().new_event(None).unwrap();
    let mut current = -1;
    // SAFETY: the handles are alive, and the buffer holds five words.
    let statuses = unsafe {
        [
            old::cuCtxSetCurrent(device.context().as_driver_sys()),
            old::cuCtxGetDevice(&mut current),
            old::cuMemsetD32Async(
                buffer.device_ptr_mut(&stream).0,
                42,
                5,
                stream.as_driver_sys(),
            ),
            old::cuEventRecord(event.as_driver_sys(), stream.as_driver_sys()),
            old::cuEventSynchronize(event.as_driver_sys()),
        ]
    };
    assert_eq!(statuses, [old::CUresult::CUDA_SUCCESS; 5]);
    assert_eq!(current, device.as_driver_sys());
    assert_eq!(buffer.to_vec().unwrap(), [42; 5]);
}
