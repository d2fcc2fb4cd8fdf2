//! The facade and `doctor`, with no GPU and with a stand-in for the driver that has three.

#[path = "../../../gpu-device/tests/support/build.rs"]
mod build;

use std::fs;
use std::time::Duration;

use gradwire::gpu_select::{ErrorKind, GpuId, Selector, Wait};
use gradwire::{ChosenDevice, DeviceChoice, DeviceRequest};
use serde_json::{Value, json};

use crate::sandbox;
use crate::support::{Model, Sandbox, text};

pub(crate) fn fake_machine(gpus: &str) -> Sandbox {
    let mut sandbox = Sandbox::of(env!("CARGO_BIN_EXE_gradwire"));
    let folder = sandbox.system.path().to_owned();
    build::shared_library(build::DRIVER, &folder, "libcuda.so.1", "current");
    // A file that does not load keeps a real NVML from being found.
    fs::write(folder.join("libnvidia-ml.so.1"), "").unwrap();
    fs::write(folder.join("gpus"), gpus).unwrap();
    sandbox.set("FAKE_GPUS", folder.join("gpus"));
    sandbox.set("LD_LIBRARY_PATH", &folder);
    sandbox.set("GPU_DEVICE_LIBRARY_PATH", &folder);
    sandbox.set("CUDA_VISIBLE_DEVICES", "0,1,2");
    sandbox
}

/// Runs the current test again in a process that has the stand-in, and calls `body` there.
fn on_fake_machine(gpus: &str, body: impl FnOnce()) {
    if std::env::var_os("FAKE_GPUS").is_some() {
        return body();
    }
    let machine = fake_machine(gpus);
    let mut test = machine.program(std::env::current_exe().unwrap());
    let output = text(
        &test
            .args([std::thread::current().name().unwrap(), "--exact"])
            .output()
            .unwrap(),
    );
    assert!(output.contains("ok. 1 passed"), "{output}");
}

fn ordinal(device: &ChosenDevice) -> Option<usize> {
    device.gpu().map(|gpu| gpu.info().index())
}

fn kind(result: gradwire::Result<ChosenDevice>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[test]
fn kaldis_words_and_cntks_read_as_text_and_through_serde() {
    for (spellings, choice) in [
        (json!(["auto", "Optional"]), DeviceChoice::Auto),
        (json!(["CPU", "no", "-1", -1, false]), DeviceChoice::Cpu),
        (json!(["gpu", "cuda", " yes ", true]), DeviceChoice::Gpu),
        (json!(["wait"]), DeviceChoice::Wait),
        (json!(["2", "CUDA:2", 2]), DeviceChoice::Index(2)),
        (json!(["GPU-8d3c"]), DeviceChoice::Uuid("GPU-8d3c".into())),
    ] {
        assert_eq!(choice.to_string().parse::<DeviceChoice>().unwrap(), choice);
        assert_eq!(json!(choice), choice.to_string());
        for spelling in spellings.as_array().unwrap() {
            assert_eq!(
                serde_json::from_value::<DeviceChoice>(spelling.clone()).unwrap(),
                choice
            );
        }
    }
    for wrong in [
        json!(""),
        json!("tpu"),
        json!("0,1"),
        json!(-2),
        json!(0.5),
        json!("gpu:0"),
    ] {
        let error = serde_json::from_value::<DeviceChoice>(wrong).unwrap_err();
        assert!(error.to_string().contains("auto, cpu, gpu"), "{error}");
    }
}

#[test]
fn a_gpu_that_was_asked_for_is_never_replaced_by_the_cpu() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    for device in ["gpu", "wait", "0", "GPU-8d3c"] {
        sandbox.refuses(&format!("pack in out --device {device}"), "GPU");
    }
    let said = sandbox.run("pack in out");
    assert!(said.contains("on CPU") && said.contains("no GPU"), "{said}");
}

#[test]
fn a_gpu_that_does_not_open_or_fails_its_check_gives_way_to_the_next() {
    on_fake_machine("taken miscalculates sound", || {
        let device = DeviceChoice::Gpu.open().unwrap();
        assert_eq!(
            (device.to_string().as_str(), device.skipped().len()),
            ("Fake GPU (cuda:2)", 2)
        );
        assert!(
            device.reason().contains("unavailable")
                && device.reason().contains("multiplies wrongly")
        );
        let survey = Selector::new().survey().unwrap();
        assert!(
            survey
                .candidates()
                .iter()
                .map(|gpu| gpu.holder().is_some())
                .eq([false, false, true])
        );

        let fallback = DeviceChoice::Auto.open().unwrap();
        assert_eq!((ordinal(&fallback), fallback.skipped().len()), (None, 2));
        assert_eq!(kind(DeviceChoice::Gpu.open()), ErrorKind::Busy);
        let error = DeviceChoice::Index(1).open().unwrap_err().to_string();
        assert!(error.contains("multiplies wrongly"), "{error}");
    });
}

#[test]
fn a_device_is_locked_for_as_long_as_it_lives() {
    on_fake_machine("sound sound sound", || {
        let second = DeviceChoice::Uuid("gpu-A1A1".into()).open().unwrap();
        assert_eq!(ordinal(&second), Some(1));
        assert_eq!(kind(DeviceChoice::Index(1).open()), ErrorKind::Busy);
        assert_eq!(kind(DeviceChoice::Index(3).open()), ErrorKind::Invalid);
        let _others = [(); 2].map(|()| DeviceChoice::Gpu.open().unwrap());

        let brief =
            DeviceRequest::new(DeviceChoice::Auto).wait(Wait::For(Duration::from_millis(50)));
        assert!(brief.open().unwrap().reason().contains("locked by"));
        let mut second = Some(second);
        let waited =
            DeviceRequest::new(DeviceChoice::Wait).open_with_progress(|_| drop(second.take()));
        assert_eq!(ordinal(&waited.unwrap()), Some(1));
    });
}

#[test]
fn a_selector_does_not_widen_the_choice_of_one_gpu() {
    on_fake_machine("sound sound sound", || {
        let selector = Selector::new().only([0, 1].map(GpuId::CudaIndex));
        let open = |index| {
            DeviceRequest::new(DeviceChoice::Index(index))
                .selector(selector.clone())
                .open()
        };
        assert_eq!(ordinal(&open(1).unwrap()), Some(1));
        assert_eq!(kind(open(2)), ErrorKind::Unsuitable);
    });
}

#[test]
fn all_that_it_returns_can_cross_threads() {
    fn is_shared<T: Send + Sync + 'static>() {}
    is_shared::<(DeviceRequest, ChosenDevice, gradwire::Error)>();
}

#[test]
fn a_waiter_comes_back_to_a_gpu_that_was_taken_without_a_lock() {
    on_fake_machine("miscalculates taken miscalculates", || {
        let brief =
            DeviceRequest::new(DeviceChoice::Gpu).wait(Wait::For(Duration::from_millis(50)));
        let error = brief.open().unwrap_err();
        assert!(error.to_string().contains("unavailable"), "{error}");
        assert_eq!(error.kind(), ErrorKind::Busy);

        let become_so = |gpus| fs::write(std::env::var_os("FAKE_GPUS").unwrap(), gpus).unwrap();
        let request = DeviceRequest::new(DeviceChoice::Wait);
        let device = request.open_with_progress(|_| become_so("miscalculates sound miscalculates"));
        assert_eq!(ordinal(&device.unwrap()), Some(1));

        // Waiting cannot repair these faults.
        become_so("miscalculates miscalculates miscalculates");
        assert_eq!(kind(request.open()), ErrorKind::Broken);
    });
}

/// The exit status, and the findings by their subjects.
fn doctor(sandbox: &Sandbox) -> (Option<i32>, Value) {
    let output = sandbox.command("doctor --json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| {
            assert_eq!(
                finding["remedy"].is_string(),
                finding["status"] != "ok",
                "{finding}"
            );
            (finding["subject"].as_str().unwrap(), finding.clone())
        });
    (output.status.code(), findings.collect())
}

#[test]
fn doctor_is_content_with_no_gpu() {
    let sandbox = sandbox();
    let (status, findings) = doctor(&sandbox);
    assert_eq!(status, Some(0), "{findings:#}");
    for subject in ["CPU", "driver", "lock folder", "NVRTC", "cuDNN", "NCCL"] {
        assert!(
            findings[subject].is_object() && sandbox.run("doctor").contains(subject),
            "{subject}"
        );
    }
    assert!(
        findings["--device auto"]["detail"]
            .as_str()
            .unwrap()
            .starts_with("CPU: no GPU")
    );
}

#[test]
fn doctor_checks_each_gpu_even_without_a_lock_folder() {
    let mut machine = fake_machine("taken miscalculates sound");
    let statuses = |machine: &Sandbox| {
        let (status, findings) = doctor(machine);
        assert_eq!(status, Some(1), "{findings:#}");
        ["driver", "GPU 0", "GPU 1", "GPU 2", "lock folder"]
            .map(|subject| findings[subject]["status"].clone())
    };
    assert_eq!(statuses(&machine), ["ok", "note", "problem", "ok", "ok"]);
    machine.write("file", "");
    machine.set("GPU_SELECT_LOCK_DIR", machine.path("file/locks"));
    assert_eq!(
        statuses(&machine),
        ["ok", "note", "problem", "ok", "problem"]
    );
}

#[test]
fn doctor_heeds_the_locks_of_a_folder_that_it_cannot_use() {
    on_fake_machine("sound sound sound", || {
        let _held = DeviceChoice::Index(1).open().unwrap();
        let locks = Selector::new().check_lock_dir().unwrap().path().to_owned();
        fs::remove_file(locks.join("turn.lock")).unwrap();
        fs::create_dir(locks.join("turn.lock")).unwrap();
        let mut sandbox = Sandbox::of(env!("CARGO_BIN_EXE_gradwire"));
        sandbox.set("GPU_SELECT_LOCK_DIR", locks);
        let (_, findings) = doctor(&sandbox);
        let statuses =
            ["GPU 0", "GPU 1", "lock folder"].map(|subject| &findings[subject]["status"]);
        assert_eq!(statuses, ["ok", "note", "problem"]);
    });
}
