//! Programs that link cuDNN when they are built, and so cannot be part of this binary.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Runs a cargo command on a program of its own, and gives what that printed.
fn cargo(command: &str, name: &str, dependencies: &str, main: &str) -> String {
    let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cudnn-tensor-linked");
    let project = shared.join(name);
    if project.exists() {
        fs::remove_dir_all(&project).unwrap();
    }
    fs::create_dir_all(project.join("src")).unwrap();
    let dependencies = dependencies.replace("CRATE", &format!("{:?}", env!("CARGO_MANIFEST_DIR")));
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n{dependencies}"
    );
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    fs::write(project.join("src/main.rs"), main).unwrap();
    fs::copy(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../Cargo.lock"),
        project.join("Cargo.lock"),
    )
    .unwrap();

    // The linker wants the unversioned name, which the wheel lacks.
    let cudnn = gpu_device::Library::Cudnn.load().unwrap().path();
    std::os::unix::fs::symlink(cudnn, project.join("libcudnn.so")).unwrap();
    let output = Command::new(env!("CARGO"))
        .args([command, "--quiet", "--config", "profile.dev.debug=false"])
        .current_dir(&project)
        // Other crates' tests build there too, so the common dependencies are compiled once.
        .env("CARGO_TARGET_DIR", shared.with_file_name("linked-target"))
        .env("CUDNN_LIB_DIR", &project)
        .env("LD_LIBRARY_PATH", cudnn.parent().unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs cuDNN, cargo and the registry"]
fn cudnn_sys_reads_our_descriptor() {
    let dependencies = r#"cudnn-tensor = { path = CRATE, features = ["cudnn-sys"] }"#;
    let main = r#"use cudnn_tensor::{Descriptor, Handle, Layout, cudnn_sys};
    fn main() {
        let _: fn(&Handle) -> cudnn_tensor::Result<cudnn_sys::cudnnHandle_t> = Handle::bind_cudnn_sys;
        let ours = Descriptor::<f64>::new(&Layout::nhwc([2, 3, 4, 5]).unwrap()).unwrap();
        let (mut kind, mut rank) = (cudnn_sys::cudnnDataType_t::CUDNN_DATA_FLOAT, 0);
        let [mut dims, mut strides] = [[0; 4]; 2];
        let status = unsafe {
            cudnn_sys::cudnnGetTensorNdDescriptor(
                ours.as_cudnn_sys(), 4, &mut kind, &mut rank, dims.as_mut_ptr(), strides.as_mut_ptr())
        };
        print!("{status:?} {kind:?} {dims:?} {strides:?}");
    }"#;
    assert_eq!(
        cargo("run", "older-bindings", dependencies, main),
        "CUDNN_STATUS_SUCCESS CUDNN_DATA_DOUBLE [2, 3, 4, 5] [60, 1, 15, 3]"
    );
}

#[test]
#[ignore = "needs cuDNN, cargo and the registry"]
fn the_crate_compiles_beside_dynamic_linking_and_another_cuda_version() {
    let dependencies = r#"
        cudnn-tensor = { path = CRATE, default-features = false }
        cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking", "cuda-13000", "cudnn"] }"#;
    cargo(
        "check",
        "own-version",
        dependencies,
        "fn main() { cudnn_tensor::version().unwrap(); }",
    );
}
