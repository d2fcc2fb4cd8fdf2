//! Building stand-ins for NVIDIA's libraries.

use std::path::Path;
use std::process::Command;

pub(crate) const DRIVER: &str = include_str!("fake_driver.rs");

/// Compiles `source` into `folder`, with `soname` as its file's name too.
pub(crate) fn shared_library(source: &str, folder: &Path, soname: &str, cfg: &str) {
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("fake.rs"), source).unwrap();
    std::fs::create_dir_all(folder).unwrap();
    let status = Command::new("rustc")
        .args([
            "--edition=2021",
            "--crate-type=cdylib",
            "-Cstrip=debuginfo",
            "--cfg",
            cfg,
        ])
        .arg(format!("-Clink-arg=-Wl,-soname,{soname}"))
        .arg(scratch.path().join("fake.rs"))
        .arg("-o")
        .arg(folder.join(soname))
        .status();
    assert!(status.unwrap().success());
}
