use std::time::Duration;

use gpu_device::{Capability, ComputeMode, CudaVersion, Device, DeviceId, Error, Library, Uuid};

use crate::process::isolated;
use crate::{ask, fake_driver};

const SECOND: &str = "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1";

#[test]
fn ids_parse_as_users_write_them() {
    let uuid: Uuid = SECOND.parse().unwrap();
    assert_eq!(uuid.to_string(), SECOND);
    for text in [
        &SECOND.to_uppercase(),
        &SECOND[4..],
        &format!(" {SECOND}\r\n"),
    ] {
        assert_eq!(text.parse(), Ok(DeviceId::Uuid(uuid)));
    }
    assert_eq!(" 3".parse(), Ok(DeviceId::Index(3)));
    let leading_zeros = "MIG-00000000-0001-0002-0003-000000000004";
    assert_eq!(
        leading_zeros.parse::<Uuid>().unwrap().to_string(),
        leading_zeros
    );

    let spoilt = ["+", "g", "-"].map(|first| SECOND.replacen('a', first, 1));
    for text in ["", "-1", "GPU-a1a1", "é"]
        .into_iter()
        .chain(spoilt.iter().map(String::as_str))
    {
        assert!(
            matches!(text.parse::<DeviceId>(), Err(Error::InvalidId { .. })),
            "{text}"
        );
    }
}

#[test]
fn devices_are_listed_without_a_context() {
    isolated(fake_driver("well"), || {
        let [first, second, third] = &gpu_device::devices().unwrap()[..] else {
            panic!()
        };
        assert_eq!(first.to_string(), "GPU 0: Fake GPU, capability 9.0, 64 MiB");
        assert_eq!((first.cores(), first.clock_mhz()), (Some(16896), 1980));
        assert_eq!((first.supports_f64(), first.f64_slowdown()), (true, 2));
        assert_eq!(first.pci_bus_id(), "00000000:3B:00.0");
        assert_eq!(second.uuid().to_string(), SECOND);
        assert_eq!(second.compute_mode(), ComputeMode::Exclusive);
        assert!(third.uuid().to_string().starts_with("MIG-eeeeeeee-"));
        assert_eq!(
            (third.capability(), third.cores()),
            (Capability::new(99, 0), None)
        );
        assert_eq!(gpu_device::driver_version(), Ok(CudaVersion::new(12, 4)));
        assert_eq!(ask(Library::Driver, "liveContexts"), 0);
    });
}

#[test]
fn a_driver_with_no_gpu_lists_none() {
    isolated(fake_driver("empty"), || {
        assert_eq!(gpu_device::devices(), Ok(vec![]));
        assert!(matches!(
            Device::open(0),
            Err(Error::NoSuchDevice { visible: 0, .. })
        ));
    });
}

#[test]
fn a_device_opens_by_index_or_uuid() {
    isolated(fake_driver("well"), || {
        assert_eq!(Device::open(2).unwrap().context().ordinal(), 2);
        assert_eq!(
            Device::open(SECOND.parse::<Uuid>().unwrap())
                .unwrap()
                .context()
                .ordinal(),
            1
        );
        for missing in [
            DeviceId::from(3),
            usize::MAX.into(),
            Uuid::from_bytes([0; 16]).into(),
        ] {
            assert!(matches!(
                Device::open(missing),
                Err(Error::NoSuchDevice { visible: 3, .. })
            ));
        }
    });
}

#[test]
fn a_gpu_taken_in_exclusive_mode_is_unavailable() {
    isolated(fake_driver("taken"), || {
        let error = Device::open(1).unwrap_err();
        assert!(matches!(
            error,
            Error::Unavailable {
                index: 1,
                mode: ComputeMode::Exclusive,
                ..
            }
        ));
        Device::open(0).unwrap();
    });
}

#[test]
fn a_stream_lasts_until_its_thread_ends_or_its_device_closes() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let mine = device.stream().unwrap().cu_stream().addr();
        let clone = device.clone();
        let theirs = std::thread::spawn(move || clone.stream().unwrap().cu_stream().addr());
        assert_ne!(theirs.join().unwrap(), mine);
        assert_eq!(device.stream().unwrap().cu_stream().addr(), mine);
        assert_eq!(ask(Library::Driver, "liveStreams"), 1);
        drop(device);
        assert_eq!(
            ["liveStreams", "liveContexts"].map(|count| ask(Library::Driver, count)),
            [0, 0]
        );
    });
}

#[test]
fn the_health_check_passes_a_sound_gpu_and_refuses_an_old_one() {
    isolated(fake_driver("well"), || {
        Device::options()
            .memory_cap(0)
            .open(0)
            .unwrap()
            .check_health()
            .unwrap();
        assert!(matches!(
            Device::open(1).unwrap().check_health(),
            Err(Error::Unsupported { .. })
        ));
    });
}

#[test]
fn the_health_check_sees_one_wrong_value() {
    isolated(fake_driver("miscalculates"), || {
        let error = Device::open(0).unwrap().check_health().unwrap_err();
        assert!(error.to_string().contains("row 255, column 63"), "{error}");
    });
}

#[test]
fn the_profiler_sums_threads_and_ranks_names() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let time = |name| drop(device.profiler().scope(name, &device.stream().unwrap()));
        time("while off");
        device.profiler().set_enabled(true);
        time("warm-up");
        device.profiler().reset();
        time("once");
        std::thread::scope(|threads| (0..3).for_each(|_| drop(threads.spawn(|| time("thrice")))));

        let report = device.profiler().report().unwrap();
        let entries: Vec<_> = report
            .entries()
            .iter()
            .map(|entry| (entry.name(), entry.calls()))
            .collect();
        assert_eq!(entries, [("thrice", 3), ("once", 1)]);
        assert_eq!(report.total(), Duration::from_millis(8));
        let top = format!("{report:.1}");
        assert!(
            top.contains("thrice") && !top.contains("once") && top.contains("MiB in use"),
            "{top}"
        );
    });
}
