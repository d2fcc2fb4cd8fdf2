//! The facade and `gpu-select` on Windows, which has no locks, with stand-ins for the driver and NVML.
#![cfg(windows)]

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../../gpu-device/tests/support/process.rs"]
mod process;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gradwire::gpu_select::{Error, ErrorKind, Selector, Wait};
use gradwire::{DeviceChoice, DeviceRequest};

const GIB: u64 = 1 << 30;

fn with_two_gpus(test: impl FnOnce()) {
    let prepare = |command: &mut Command| {
        let folder =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap());
        for name in ["nvcuda.dll", "nvml.dll"] {
            stand_in::install(&folder.join(name));
        }
        std::fs::write(folder.join("gpus"), "sound sound sound").unwrap();
        command.env_clear().env("FAKE_GPUS", folder.join("gpus"));
        command.env("GPU_DEVICE_LIBRARY_PATH", folder);
    };
    process::isolated(prepare, test);
}

#[test]
fn gpus_are_surveyed_and_chosen_through_nvml() {
    with_two_gpus(|| {
        let survey = Selector::new().survey().unwrap();
        let free = survey.candidates().iter().map(|it| it.gpu().free_bytes());
        assert_eq!(Vec::from_iter(free), [Some(10 * GIB), Some(20 * GIB)]);

        let unlocked = Selector::new().lock(Selector::CAN_LOCK);
        let selection = unlocked.select().unwrap();
        assert_eq!(selection.gpu().free_bytes(), Some(20 * GIB));
        assert!(!selection.is_locked());

        let patient = unlocked.wait(Wait::For(Duration::from_millis(50)));
        let too_full = patient.min_free(22 * GIB).select();
        assert!(
            matches!(too_full, Err(Error::TimedOut { .. })),
            "{too_full:?}"
        );
    });
}

#[test]
fn asking_for_a_lock_is_an_error() {
    with_two_gpus(|| {
        let selector = Selector::new();
        for error in [
            selector.select().unwrap_err(),
            selector.clone().memory(GIB).select().unwrap_err(),
            selector.check_lock_dir().unwrap_err(),
            selector.cancel(1).unwrap_err(),
        ] {
            assert!(matches!(error, Error::LocksUnsupported), "{error}");
        }
        // Not even `auto` takes the CPU for it.
        let error = DeviceRequest::default()
            .selector(selector)
            .open()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains("only on Linux"));
    });
}

#[test]
fn the_best_gpu_opens_without_a_lock() {
    with_two_gpus(|| {
        let chosen = DeviceChoice::Auto.open().unwrap();
        assert_eq!(
            chosen.to_string(),
            "Fake GPU (cuda:1)",
            "{}",
            chosen.reason()
        );
        assert!(!chosen.selection().unwrap().is_locked());
    });
}
