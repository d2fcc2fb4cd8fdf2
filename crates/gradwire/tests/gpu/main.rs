//! The facade and the command on a real GPU.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

use gradwire::gpu_select::{Selector, Wait};
use gradwire::{DeviceChoice, DeviceRequest};
use safetensors::Dtype;
use serde_json::Value;
use support::{Model, Sandbox, Tensor, error, general_codecs};

/// The command is where cargo builds it, or else on the `PATH`, as in the bundle.
fn sandbox() -> Sandbox {
    let test = std::env::current_exe().unwrap();
    let built = test
        .ancestors()
        .nth(2)
        .map(|folder| folder.join("gradwire"));
    Sandbox::of(
        built
            .filter(|path| path.is_file())
            .unwrap_or("gradwire".into()),
    )
}

#[test]
#[ignore = "needs a GPU"]
fn one_call_gives_a_locked_and_working_gpu() {
    let locks = tempfile::tempdir().unwrap();
    let open = |choice| {
        DeviceRequest::new(choice)
            .selector(Selector::new().lock_dir(locks.path()))
            .open()
    };
    let chosen = open(DeviceChoice::Auto).unwrap();
    let gpu = chosen.gpu().unwrap_or_else(|| panic!("{chosen:?}"));
    let copy = gpu
        .allocator()
        .copy_of(&gpu.stream().unwrap(), &[1, 2, 3])
        .unwrap();
    assert_eq!(copy.to_vec().unwrap(), [1, 2, 3]);
    assert!(chosen.selection().unwrap().is_locked() && chosen.skipped().is_empty());

    let info = gpu.info().clone();
    let by_name = [
        DeviceChoice::Index(info.index()),
        info.uuid().to_string().parse().unwrap(),
    ];
    assert!(
        open(by_name[0].clone())
            .unwrap_err()
            .to_string()
            .contains("locked by")
    );
    drop(chosen);
    for choice in by_name {
        // A child that another test has just forked shares the lock until it starts its program.
        let request = DeviceRequest::new(choice).wait(Wait::Forever);
        let again = request
            .selector(Selector::new().lock_dir(locks.path()))
            .open()
            .unwrap();
        assert_eq!(again.gpu().unwrap().info().uuid(), info.uuid());
    }
}

/// Packs twice with a residual on each device, and unpacks the GPU's file on both.
#[test]
#[ignore = "needs a GPU"]
fn unsanitized_a_file_packed_on_the_gpu_unpacks_to_the_same_bits_on_the_cpu() {
    let mut model = Model::mixed();
    model
        .tensors
        .insert("large".into(), Tensor::noise(Dtype::F32, &[1000, 1100]));
    let check = |codec| {
        let sandbox = sandbox();
        sandbox.save("in", &model);
        for device in ["gpu", "cpu"] {
            for seed in [1, 2] {
                let options = format!("--codec {codec} --seed {seed} --residual {device}.residual");
                let said = sandbox.run(&format!(
                    "pack in {device}.packed {options} --device {device}"
                ));
                assert_eq!(said.contains("(cuda:"), device == "gpu", "{said}");
            }
            sandbox.run(&format!("unpack gpu.packed on-{device} --device {device}"));
        }
        let [on_gpu, on_cpu] = ["on-gpu", "on-cpu"].map(|file| sandbox.load(file).tensors);
        for (name, tensor) in &on_gpu {
            assert!(
                *tensor == on_cpu[name],
                "{codec} decodes {name:?} differently"
            );
        }
        // Each device rounds in its own way, but loses as much, and keeps as much in its residual.
        sandbox.run("unpack cpu.packed from-cpu --device cpu");
        let large = |file| sandbox.load(file).tensors["large"].floats().unwrap();
        let input = large("in");
        let lost = ["from-cpu", "on-cpu"].map(|file| error(&input, &large(file)));
        let kept = ["cpu.residual", "gpu.residual"]
            .map(|file| large(file).iter().map(|&value| value * value).sum::<f64>());
        for [cpu, gpu] in [lost, kept] {
            assert!((cpu - gpu).abs() <= 0.02 * cpu, "{codec}: {gpu}, not {cpu}");
        }
    };
    std::thread::scope(|scope| {
        general_codecs().for_each(|codec| _ = scope.spawn(move || check(codec)))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_both_devices_write_one_lossless_file() {
    let (sandbox, mut model) = (sandbox(), Model::mixed());
    sandbox.save("old", &model);
    model.tensors.get_mut("weight").unwrap().bytes[40] ^= 1;
    (model.tensors).insert("added".into(), Tensor::noise(Dtype::BF16, &[200_000]));
    sandbox.save("new", &model);
    for device in ["gpu", "cpu"] {
        sandbox.run(&format!("pack new {device} --base old --device {device}"));
    }
    assert!(sandbox.read("gpu") == sandbox.read("cpu"));
    sandbox.run("unpack gpu out --base old --device gpu");
    assert!(sandbox.load("out") == model);
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_compare_finds_the_same_errors_on_both_devices() {
    let report: Value = sandbox().run("compare --json").parse().unwrap();
    assert_eq!(report["device"]["kind"], "gpu", "{report:#}");
    assert!(report["timed"]["bytes"].as_u64().unwrap() > 128 << 20);
    let on_cpu: Value = sandbox()
        .run("compare --json --device cpu --timed-mib 1")
        .parse()
        .unwrap();
    let [gpu, cpu] = [&report, &on_cpu].map(|report| report["codecs"].as_array().unwrap());
    assert_eq!((gpu.len(), cpu.len()), (14, 14));
    for (gpu, cpu) in gpu.iter().zip(cpu) {
        let [found, expected] = [gpu, cpu].map(|row| row["error"].as_f64().unwrap());
        assert!((found - expected).abs() <= 0.01 * expected, "{gpu} {cpu}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn unsanitized_doctor_finds_a_healthy_gpu() {
    let report = sandbox().run("doctor");
    assert!(report.contains(": healthy"), "{report}");
}
