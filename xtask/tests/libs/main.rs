//! `cargo xtask ptx`, on a small workspace of its own. Run these with `cargo xtask ci libs`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.write(
            "xtask/requirements/ptx.txt",
            include_str!("../../requirements/ptx.txt"),
        );
        workspace.write(
            "xtask/requirements/installer.txt",
            include_str!("../../requirements/installer.txt"),
        );
        workspace.write("crates/demo/Cargo.toml", "");
        workspace
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn ptx(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.path().join("crates/demo/ptx").join(name)).ok()
    }

    /// What it printed, or on failure its errors.
    fn run(&self, args: &[&str]) -> Result<String, String> {
        let venv = std::env::var_os("VIRTUAL_ENV").expect("`cargo xtask ci libs` sets this");
        let output = Command::new(env!("CARGO_BIN_EXE_xtask"))
            .arg("ptx")
            .args(args)
            .env("CARGO_MANIFEST_DIR", self.0.path().join("xtask"))
            .env("GRADWIRE_TOOLS", Path::new(&venv).parent().unwrap())
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() {
            Ok(text(output.stdout))
        } else {
            Err(text(output.stderr))
        }
    }
}

#[test]
#[ignore = "needs NVRTC and ptxas"]
fn variants_are_built_and_stale_or_orphaned_files_are_caught() {
    let workspace = Workspace::new();
    let kernel = "#include \"n.cuh\"\nextern \"C\" __global__ void k(T* x) { assert(x); *x = x[1] * x[2] + N; }";
    workspace.write("kernels/demo/n.cuh", "#define N 1");
    workspace.write(
        "kernels/demo/a.cu",
        &format!("// variant f32: T=float\n// variant int: T=int\n{kernel}"),
    );
    assert!(
        workspace
            .run(&["--check"])
            .unwrap_err()
            .contains("a_f32.ptx is stale")
    );
    assert_eq!(workspace.ptx("a_f32.ptx"), None);

    assert!(
        workspace
            .run(&["--verbose"])
            .unwrap()
            .contains("stack  a_int: k")
    );
    let ptx = workspace.ptx("a_f32.ptx").unwrap();
    assert!(
        ptx.contains(".version 8.0\n.target sm_70")
            && ptx.contains("mul.rn.f32")
            && !ptx.contains("fma."),
        "{ptx}"
    );
    let elsewhere = Workspace::new();
    elsewhere.write("kernels/demo/n.cuh", "#define N (1)");
    elsewhere.write(
        "kernels/demo/a.cu",
        &format!("// variant f32: T=float\n\n{kernel}"),
    );
    elsewhere.run(&[]).unwrap();
    // The first line has a hash of the sources, which differ here.
    assert!(
        (elsewhere.ptx("a_f32.ptx").unwrap().lines().skip(1)).eq(ptx.lines().skip(1)),
        "the output depends on the folder"
    );
    workspace.run(&["--check"]).unwrap();

    workspace.write("kernels/demo/n.cuh", "#define N 2");
    workspace.run(&["a_int"]).unwrap();
    let stale = workspace.run(&["--check"]).unwrap_err();
    assert!(
        stale.contains("a_f32.ptx is stale") && !stale.contains("a_int"),
        "{stale}"
    );

    workspace.write("kernels/demo/a.cu", &format!("#define T float\n{kernel}"));
    assert!(
        workspace
            .run(&["--check"])
            .unwrap_err()
            .contains("a_int.ptx has no source")
    );
    workspace.run(&[]).unwrap();
    assert_eq!(
        ["a.ptx", "a_int.ptx"].map(|name| workspace.ptx(name).is_some()),
        [true, false]
    );
    assert!(
        workspace
            .run(&["typo"])
            .unwrap_err()
            .contains("no module matches")
    );
}

#[test]
#[ignore = "needs NVRTC and ptxas"]
fn a_spill_fails_every_time() {
    let workspace = Workspace::new();
    let source = r#"extern "C" __global__ void __launch_bounds__(1024, 2) hungry(volatile int* x) {
        int live[60];
        for (int i = 0; i < 60; ++i) live[i] = x[i];
        for (int i = 0; i < 60; ++i) x[i] = live[59 - i];
    }"#;
    workspace.write(
        "kernels/demo/a.cu",
        &source.replace("for (", "_Pragma(\"unroll\") for ("),
    );
    for args in [&[][..], &["--check"]] {
        let errors = workspace.run(args).unwrap_err();
        assert!(
            ["`hungry` spills", "on sm_70", "on sm_90"]
                .iter()
                .all(|part| errors.contains(part)),
            "{errors}"
        );
    }
}
