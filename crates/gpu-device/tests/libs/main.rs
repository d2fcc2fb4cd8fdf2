//! Programs that choose their own way of linking, built by cargo and run on the fake driver.
#![cfg(target_os = "linux")]

#[path = "../support/build.rs"]
mod build;

use std::fs;
use std::path::Path;
use std::process::Command;

/// Builds and runs a program that links `libcuda`, and gives what it printed.
fn run_linked(name: &str, dependencies: &str, main: &str) -> String {
    let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-device-linked");
    let (project, workspace) = (
        shared.join(name),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."),
    );
    let toolkit = shared.join(name).join("cuda");
    let lib = toolkit.join("lib64");
    build::shared_library(build::DRIVER, &lib, "libcuda.so.1", "current");
    fs::copy(lib.join("libcuda.so.1"), lib.join("libcuda.so")).unwrap();

    let dependencies = dependencies.replace("CRATE", &format!("{:?}", env!("CARGO_MANIFEST_DIR")));
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n{dependencies}"
    );
    fs::create_dir_all(project.join("src")).unwrap();
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    fs::write(project.join("src/main.rs"), main).unwrap();
    fs::copy(workspace.join("Cargo.lock"), project.join("Cargo.lock")).unwrap();

    let output = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--config", "profile.dev.debug=false"])
        .current_dir(&project)
        // Other crates' tests build there too, so the common dependencies are compiled once.
        .env("CARGO_TARGET_DIR", shared.with_file_name("linked-target"))
        .envs([
            ("CUDA_HOME", &toolkit),
            ("CUDA_LIBRARY_PATH", &toolkit),
            ("LD_LIBRARY_PATH", &lib),
        ])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

const CHECK_HEALTH: &str = r#"fn main() {
    let device = gpu_device::Device::open(0).unwrap();
    device.check_health().unwrap();
    print!("{}", device.info().name());
}"#;

#[test]
#[ignore = "needs cargo and the registry"]
fn a_program_may_link_cudarc_dynamically_for_another_cuda_version() {
    let dependencies = r#"
        gpu-device = { path = CRATE, default-features = false }
        cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking", "cuda-13020"] }"#;
    assert_eq!(
        run_linked("own-version", dependencies, CHECK_HEALTH),
        "Fake GPU"
    );
}

#[test]
#[ignore = "needs cargo and the registry"]
fn the_default_features_give_way_to_dynamic_linking() {
    let dependencies = r#"
        gpu-device = { path = CRATE }
        cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking"] }"#;
    assert_eq!(
        run_linked("defaults", dependencies, CHECK_HEALTH),
        "Fake GPU"
    );
}

#[test]
#[ignore = "needs cargo and the registry"]
fn cuda_driver_sys_takes_our_handles() {
    let dependencies = r#"gpu-device = { path = CRATE, features = ["cuda-driver-sys"] }"#;
    let main = r#"fn main() {
        use gpu_device::{AsDriverSys, cuda_driver_sys};
        let stream = gpu_device::Device::open(0).unwrap().stream().unwrap();
        print!("{:?}", unsafe { cuda_driver_sys::cuStreamQuery(stream.as_driver_sys()) });
    }"#;
    assert_eq!(
        run_linked("older-bindings", dependencies, main),
        "CUDA_SUCCESS"
    );
}
