use gpu_device::{Device, Error, Library};

use crate::process::isolated;
use crate::{ask, fake_driver};

const MIB: usize = 1 << 20;

#[test]
fn the_cap_counts_live_buffers() {
    isolated(fake_driver("well"), || {
        for caching in [true, false] {
            let device = Device::options()
                .caching(caching)
                .memory_cap(4 << 20)
                .open(0)
                .unwrap();
            let (allocator, stream) = (device.allocator(), device.stream().unwrap());
            let held = allocator.zeroed::<u8>(&stream, 3 * MIB).unwrap();
            assert_eq!(
                allocator
                    .zeroed::<u8>(&stream, 2 * MIB)
                    .unwrap_err()
                    .to_string(),
                "out of GPU memory: asked for 2.0 MiB with 3.0 MiB in use under a cap of 4.0 MiB \
                 (peak 3.0 MiB), 0.0 MiB cached, 32.0 MiB free of 64.0 MiB on the GPU"
            );
            drop(held);
            allocator.zeroed::<u8>(&stream, 4 * MIB).unwrap();
            assert_eq!(
                allocator
                    .usage()
                    .map(|usage| (usage.in_use_bytes(), usage.peak_bytes())),
                Ok((0, 4 << 20))
            );
            allocator.reset_peak();
            assert_eq!(allocator.usage().unwrap().peak_bytes(), 0);
        }
    });
}

#[test]
fn refused_requests_leave_no_trace() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let (allocator, stream) = (device.allocator(), device.stream().unwrap());
        assert!(matches!(
            allocator.zeroed::<u8>(&stream, 65 * MIB),
            Err(Error::OutOfMemory { .. })
        ));
        assert!(matches!(
            allocator.zeroed::<f32>(&stream, usize::MAX / 4 + 2),
            Err(Error::TooLarge { .. })
        ));
        for wrong in [
            Device::open(2).unwrap().stream().unwrap(),
            device.context().per_thread_stream(),
        ] {
            assert!(matches!(
                allocator.zeroed::<u8>(&wrong, 1),
                Err(Error::WrongStream { .. })
            ));
        }
        assert_eq!(
            allocator
                .usage()
                .map(|usage| (usage.in_use_bytes(), usage.peak_bytes())),
            Ok((0, 0))
        );
    });
}

#[test]
fn a_shortage_does_not_leave_the_pool_holding_the_gpu() {
    isolated(fake_driver("fragmented"), || {
        let device = Device::open(0).unwrap();
        let cached_after_asking = |bytes| match device
            .allocator()
            .zeroed::<u8>(&device.stream().unwrap(), bytes)
        {
            Err(Error::OutOfMemory { usage, .. }) => usage.cached_bytes(),
            other => panic!("{other:?}"),
        };
        assert_eq!(cached_after_asking(33 * MIB), 0);
        assert_eq!(ask(Library::Driver, "poolShortages"), 0);
        assert_eq!(cached_after_asking(MIB), 0);
        assert!(ask(Library::Driver, "poolShortages") > 0);
    });
}
