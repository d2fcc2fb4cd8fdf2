use gpu_device::{Device, DevicePtr, Error};

use crate::gate::{Gate, is_held};
use crate::{alone, open};

const MIB: usize = 1 << 20;

#[test]
#[ignore = "needs a GPU"]
fn memory_is_not_reused_until_every_stream_has_finished_with_it() {
    alone(|| {
        let device = open();
        let (allocator, home) = (device.allocator(), device.stream().unwrap());
        let [slow, fast] = [(); 2].map(|()| device.context().new_stream().unwrap());
        let [mut late, mut early] =
            [&slow, &fast].map(|stream| allocator.zeroed::<u8>(stream, MIB).unwrap());
        let shared = allocator.copy_of(&home, &vec![5u8; MIB]).unwrap();
        let address = shared.device_ptr(&home).0;

        // A first copy may load a kernel, which would wait for the gate.
        slow.memcpy_dtod(&early, &mut late).unwrap();
        device.synchronize().unwrap();

        // The last reader to start is not the last to finish.
        let gate = Gate::close(&slow);
        slow.memcpy_dtod(&shared, &mut late).unwrap();
        fast.memcpy_dtod(&shared, &mut early).unwrap();
        assert_eq!(early.to_vec().unwrap(), vec![5; MIB]);
        drop(shared);
        let next = allocator.zeroed::<u8>(&home, MIB).unwrap();
        assert_eq!(
            next.device_ptr(&home).0,
            address,
            "the memory was not reused, so nothing was tested"
        );
        assert!(is_held(&home));
        drop(gate);
        assert_eq!(late.to_vec().unwrap(), vec![5; MIB]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_orders_writes_and_reads_across_streams() {
    alone(|| {
        let device = open();
        let (allocator, home) = (device.allocator(), device.stream().unwrap());
        let [writer, reader] = [(); 2].map(|()| device.context().new_stream().unwrap());
        let sevens = allocator.copy_of(&writer, &[7u32; 99]).unwrap();
        let mut seen = allocator.zeroed::<u32>(&reader, 99).unwrap();
        let mut buffer = allocator.zeroed::<u32>(&home, 99).unwrap();

        // A first copy may load a kernel, which would wait for the gate.
        home.memcpy_dtod(&seen, &mut buffer).unwrap();
        device.synchronize().unwrap();

        let gate = Gate::close(&home);
        home.memset_zeros(&mut buffer).unwrap();
        writer.memcpy_dtod(&sevens, &mut buffer).unwrap();
        assert!(is_held(&writer));
        drop(gate);

        let gate = Gate::close(&writer);
        writer.memcpy_dtod(&sevens, &mut buffer).unwrap();
        reader.memcpy_dtod(&buffer, &mut seen).unwrap();
        assert!(is_held(&reader));
        drop(gate);
        assert_eq!(seen.to_vec().unwrap(), [7; 99]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cached_memory_makes_way_under_the_cap() {
    let device = Device::options().memory_cap(1 << 30).open(0).unwrap();
    let (allocator, stream) = (device.allocator(), device.stream().unwrap());
    drop(allocator.zeroed::<u8>(&stream, 512 * MIB).unwrap());
    stream.synchronize().unwrap();
    assert_eq!(allocator.usage().unwrap().cached_bytes(), 512 << 20);

    let large = allocator.zeroed::<u8>(&stream, 768 * MIB).unwrap();
    let usage = allocator.usage().unwrap();
    assert!(
        usage.in_use_bytes() == 768 << 20 && usage.in_use_bytes() + usage.cached_bytes() <= 1 << 30,
        "{usage}"
    );
    assert!(matches!(
        allocator.zeroed::<u8>(&stream, 257 * MIB),
        Err(Error::OutOfMemory { .. })
    ));

    drop(large);
    allocator.trim().unwrap();
    let usage = allocator.usage().unwrap();
    assert_eq!(
        (
            usage.in_use_bytes(),
            usage.cached_bytes(),
            usage.peak_bytes()
        ),
        (0, 0, 768 << 20)
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_shortage_reports_asked_free_and_cached() {
    let device = open();
    let (allocator, stream) = (device.allocator(), device.stream().unwrap());
    drop(allocator.zeroed::<u8>(&stream, 64 * MIB).unwrap());
    // The context itself takes more than this leaves.
    let too_much = device.info().total_bytes() - (1 << 20);
    let error = allocator
        .zeroed::<u8>(&stream, too_much as usize)
        .unwrap_err();
    let Error::OutOfMemory {
        asked_bytes, usage, ..
    } = error
    else {
        panic!("{error}")
    };
    assert!(
        asked_bytes == too_much && usage.free_bytes() > 0 && usage.cached_bytes() == 64 << 20,
        "{error}"
    );
    device.check_health().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn with_caching_off_nothing_is_kept() {
    let device = Device::options().caching(false).open(0).unwrap();
    let buffer = device
        .allocator()
        .copy_of(&device.stream().unwrap(), &[1.5f64; 3])
        .unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [1.5; 3]);
    drop(buffer);
    let usage = device.allocator().usage().unwrap();
    assert_eq!(
        (
            usage.in_use_bytes(),
            usage.cached_bytes(),
            usage.peak_bytes()
        ),
        (0, 0, 24)
    );
}
