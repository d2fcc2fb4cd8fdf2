//! The real NVML against the real driver. No kernel runs, so there is nothing to sanitize.
#![cfg(target_os = "linux")]

#[path = "../support/installed.rs"]
mod installed;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use gpu_select::{Rejection, Selector};
use installed::gpu_select;

/// Set in a child that one of these tests has started to play a part.
const CHILD: &str = "GPU_SELECT_TEST_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Makes `command` pass on the program and arguments that run this test again as a child.
fn then_this_test(command: &mut Command) -> &mut Command {
    let test = std::thread::current().name().unwrap().to_owned();
    command
        .arg(std::env::current_exe().unwrap())
        .env(CHILD, "1");
    command.args(["--ignored", "--exact", "--nocapture", "--quiet", &test])
}

fn driver_uuids() -> Vec<String> {
    // The driver reports a device that is named twice as an error.
    let devices = gpu_device::devices().unwrap_or_else(|error| {
        assert_eq!(
            error.driver_failure().map(|failure| failure.name()),
            Some("CUDA_ERROR_INVALID_DEVICE")
        );
        Vec::new()
    });
    devices
        .iter()
        .map(|device| device.uuid().to_string())
        .collect()
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_nvml_agrees_with_the_driver_and_does_not_start_it() {
    let locks = tempfile::tempdir().unwrap();
    if !is_child() {
        let mut fresh = Command::new("env");
        return assert!(then_this_test(&mut fresh).status().unwrap().success());
    }
    let selection = Selector::new().lock_dir(locks.path()).select().unwrap();
    let gpu = selection.gpu();
    println!("{gpu:?}\n{}", selection.reason());

    type GetCurrent = unsafe extern "C" fn(*mut usize) -> u32;
    let driver = gpu_device::Library::Driver.load().unwrap();
    // SAFETY: this is the call's signature, and it writes one pointer.
    let status = unsafe { driver.symbol::<GetCurrent>("cuCtxGetCurrent").unwrap()(&mut 0) };
    assert_eq!(status, 3, "CUDA_ERROR_NOT_INITIALIZED was expected");

    let devices = gpu_device::devices().unwrap();
    let device = devices
        .iter()
        .find(|device| device.uuid().to_string() == gpu.uuid())
        .unwrap();
    let capability = device.capability();
    assert_eq!(
        gpu.capability(),
        Some((capability.major(), capability.minor()))
    );
    let close = |a: f64, b: f64| (0.8..1.25).contains(&(a / b));
    assert!(close(
        gpu.total_bytes().unwrap() as f64,
        device.total_bytes() as f64
    ));
    let flops = 2e6 * f64::from(device.cores().unwrap()) * f64::from(device.clock_mhz());
    assert!(close(gpu.peak_flops().unwrap(), flops), "{flops}");
    assert!(gpu.free_bytes().is_some() && gpu.load().is_some() && gpu.processes().is_some());
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_visible_devices_are_read_as_the_driver_reads_them() {
    if is_child() {
        let locks = tempfile::tempdir().unwrap();
        let survey = Selector::new().lock_dir(locks.path()).survey().unwrap();
        let visible = survey
            .candidates()
            .iter()
            .filter(|c| c.rejection() != Some(&Rejection::Hidden));
        let mut ours: Vec<_> = visible.map(|candidate| candidate.gpu().uuid()).collect();
        let mut drivers = driver_uuids();
        ours.sort_unstable();
        drivers.sort_unstable();
        eprintln!("read as {}, by the driver as {}", ours.len(), drivers.len());
        std::process::exit(i32::from(ours != drivers));
    }
    let uuid = driver_uuids().into_iter().next().expect("a GPU");
    let digits = &uuid[4..];
    let wrong_at = |n: usize| {
        format!(
            "{}{}",
            &digits[..n],
            if &digits[n..=n] == "0" { 1 } else { 0 }
        )
    };
    let forms = include_str!("visible_devices.txt").lines().map(|form| {
        form.trim_matches('"')
            .replace("{uuid}", &uuid)
            .replace("{digits}", digits)
            .replace("{DIGITS}", &digits.to_uppercase())
            .replace("{undashed}", &digits.replace('-', ""))
            .replace("{2, wrong}", &wrong_at(2))
            .replace("{all, wrong}", &wrong_at(digits.len() - 1))
            .replace("{8}", &digits[..8])
            .replace("{3}", &digits[..3])
            .replace("{1}", &digits[..1])
    });
    let mut disagreements = 0;
    for batch in forms.collect::<Vec<_>>().chunks(8) {
        let start = |value| {
            let mut command = Command::new("env");
            then_this_test(&mut command).env("CUDA_VISIBLE_DEVICES", value);
            command
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        for (value, child) in batch.iter().zip(Vec::from_iter(batch.iter().map(start))) {
            let output = child.wait_with_output().unwrap();
            let verdict = if output.status.success() {
                "same"
            } else {
                "DIFFERENT"
            };
            print!(
                "{verdict} {value:?}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            disagreements += usize::from(!output.status.success());
        }
    }
    assert_eq!(disagreements, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_a_job_sees_the_card_that_is_locked_for_it() {
    if is_child() {
        let inherited = Selector::new().select().unwrap();
        assert_eq!(driver_uuids(), [inherited.gpu().uuid()]);
        eprintln!("{}", inherited.gpu().uuid());
        return assert_eq!(std::io::stdin().lines().count(), 0);
    }
    let locks = tempfile::tempdir().unwrap();
    for export in ["uuid", "index"] {
        let mut run = gpu_select(locks.path());
        then_this_test(run.args(["run", "--export", export, "--"]));
        let mut job = run
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let uuid = BufReader::new(job.stderr.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let rival = || {
            gpu_select(locks.path())
                .args(["run", "--only", &uuid, "true"])
                .status()
        };
        assert_eq!(rival().unwrap().code(), Some(75), "{uuid}");
        job.kill().unwrap();
        job.wait().unwrap();
        assert!(rival().unwrap().success());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_without_nvml_the_driver_names_the_same_cards() {
    let folder = tempfile::tempdir().unwrap();
    // A file that does not load stops the search for the real one.
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "").unwrap();
    let rest = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let mut list = gpu_select(folder.path());
    list.env(
        "LD_LIBRARY_PATH",
        format!("{}:{rest}", folder.path().display()),
    );
    let output = list
        .args(["list", "--json"])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let listed: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(listed["gpus"][0]["uuid"], driver_uuids()[0]);
    assert!(listed["gpus"][0]["free_bytes"].is_null() && listed["gpus"][0]["available"] == true);

    let ask = list.args(["--min-free", "1MiB"]).output().unwrap();
    let asked: serde_json::Value = serde_json::from_slice(&ask.stdout).unwrap();
    let [free, total] = ["free_bytes", "total_bytes"].map(|key| asked["gpus"][0][key].as_u64());
    assert!(Some(1 << 20) < free && free < total, "{asked}");
}
