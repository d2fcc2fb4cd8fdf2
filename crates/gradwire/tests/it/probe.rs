//! `probe` and `rendezvous` up to the point where Python takes over. The package tests the rest.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Sandbox, text};

/// Makes `folder/python3`, which answers the search for packages with `status`, and otherwise
/// prints its folder's name and its arguments.
fn fake_python(folder: &Path, status: u8) {
    let name = folder.file_name().unwrap().display();
    let script = format!("#!/bin/sh\n[ \"$1\" = -c ] && exit {status}\necho {name} \"$@\"\n");
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("script"), script).unwrap();
    // Linux refuses to run a file that a child of another test has inherited open for writing.
    install(&folder.join("script"), &folder.join("python3"));
}

pub(crate) fn install(from: &Path, to: &Path) {
    let mut install = std::process::Command::new("install");
    assert!(install.args([from, to]).status().unwrap().success());
}

fn sandbox_with_python(status: u8) -> Sandbox {
    let mut sandbox = crate::sandbox();
    let folder = sandbox.system.path().join("active");
    fake_python(&folder, status);
    sandbox.set("PATH", folder);
    sandbox
}

fn settings(sandbox: &Sandbox, arguments: &str) -> Value {
    let printed = sandbox.run(&format!("probe {arguments}"));
    let settings = printed.strip_prefix("active -m gradwire._probe ");
    settings.unwrap().parse().unwrap()
}

#[test]
fn python_gets_the_settings_in_plain_units() {
    let sandbox = sandbox_with_python(0);
    assert_eq!(
        settings(&sandbox, ""),
        json!({"parameters": null, "step_time": null, "device": "auto", "timeout": 120.0, "json": false})
    );
    let all = "--parameters 1.5B --step-time 350ms --device GPU --timeout 5M --json";
    assert_eq!(
        settings(&sandbox, all),
        json!({"parameters": 1_500_000_000, "step_time": 0.35, "device": "gpu", "timeout": 300.0, "json": true})
    );
    for size in ["124M", "124m", "0.124B", "1.24e8", "124_000_000", "124000k"] {
        let read = settings(&sandbox, &format!("--parameters {size} --step-time 1.5"));
        assert_eq!(read["parameters"], 124_000_000, "{size}");
        assert_eq!(read["step_time"], 1.5);
    }
}

#[test]
fn a_wrong_argument_is_named_before_python_starts() {
    let sandbox = sandbox_with_python(0);
    for (arguments, cause) in [
        ("--parameters 7", "such as 124M"),
        ("--parameters nan", "such as 124M"),
        ("--parameters=-1B", "such as 124M"),
        ("--parameters 7GB", "such as 124M"),
        ("--parameters 1B --step-time 0", "such as 350ms"),
        ("--parameters 1B --step-time inf", "such as 350ms"),
        ("--timeout soon", "such as 350ms"),
        ("--step-time 1s", "--parameters <N>"),
        ("--device 0", "auto, cpu, gpu"),
    ] {
        let mut command = sandbox.command(&format!("probe {arguments}"));
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{arguments}");
        assert!(text(&output).contains(cause), "{}", text(&output));
    }
}

#[test]
fn it_says_so_if_no_python_has_the_packages() {
    sandbox_with_python(1).refuses("probe", "no Python with both torch and gradwire");
}

/// pipx and uv link to a command in an environment of its own, which may lack PyTorch.
#[test]
fn its_own_environment_comes_first_if_that_has_the_packages() {
    for (status, chosen) in [(0, "own "), (1, "active ")] {
        let sandbox = sandbox_with_python(0);
        let [own, link] = ["own", "link"].map(|name| sandbox.system.path().join(name));
        fake_python(&own, status);
        install(
            env!("CARGO_BIN_EXE_gradwire").as_ref(),
            &own.join("gradwire"),
        );
        symlink(own.join("gradwire"), &link).unwrap();
        let printed = text(&sandbox.program(link).arg("probe").output().unwrap());
        assert!(printed.starts_with(chosen), "{printed}");
    }
}

#[test]
fn the_rendezvous_is_on_loopback_unless_told_otherwise() {
    let sandbox = sandbox_with_python(0);
    for (arguments, address) in [("", "127.0.0.1:29400"), (" --bind [::]:7", "[::]:7")] {
        let printed = sandbox.run(&format!("rendezvous{arguments}"));
        assert_eq!(
            printed.trim(),
            format!("active -m gradwire._rendezvous {address}")
        );
    }
}
