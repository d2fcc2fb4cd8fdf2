//! `gradwire run` up to the point where it becomes the command. The Python package tests the rest.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::probe::install;
use crate::support::{Sandbox, text};

/// Its `python3` finds the package in `/site`, and watches as `watch.py` does.
fn sandbox_with_python(status: u8) -> Sandbox {
    let mut sandbox = crate::sandbox();
    let folder = sandbox.system.path().to_owned();
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = -c ] && printf /site/_run && exit {status}\n\
         exec 3<&0; (read -r _ <&3; [ -e \"$4\" ] && cat \"$4\" >&2; rm -f \"$4\") &\n"
    );
    fs::write(folder.join("script"), script).unwrap();
    install(&folder.join("script"), &folder.join("python3"));
    let paths = [folder, PathBuf::from("/usr/bin"), PathBuf::from("/bin")];
    sandbox.set("PATH", env::join_paths(paths).unwrap());
    sandbox
}

fn shell(sandbox: &Sandbox, options: &str, script: &str) -> Command {
    let mut command = sandbox.command(&format!("run {options}-- sh -c"));
    command.arg(script);
    command
}

#[test]
fn the_command_keeps_the_process_its_arguments_and_the_users_python_path() {
    let sandbox = sandbox_with_python(0);
    let script = r#"printf '%s|' $$ "$GRADWIRE_RUN_PID" "$PYTHONPATH" "$GRADWIRE_RUN_CODEC" "$@""#;
    let mut command = shell(&sandbox, "--codec ROT2 ", script);
    command.args(["sh", "--codec", "a $b"]);
    command.env("PYTHONPATH", "mine").stdout(Stdio::piped());
    let child = command.stderr(Stdio::null()).spawn().unwrap();
    let id = child.id();
    let expected = format!("{id}|{id}|/site/_run/boot:mine|rot2|--codec|a $b|");
    assert_eq!(text(&child.wait_with_output().unwrap()), expected);
}

#[test]
fn the_status_and_the_signals_are_the_commands() {
    let sandbox = sandbox_with_python(0);
    let status = |script| shell(&sandbox, "", script).output().unwrap().status;
    assert_eq!(status("exit 7").code(), Some(7));
    assert_eq!(status("kill -PIPE $$").signal(), Some(13));
}

#[test]
fn it_says_so_at_the_end_if_no_job_began() {
    let sandbox = sandbox_with_python(0);
    let said = |script| text(&shell(&sandbox, "", script).output().unwrap());
    assert!(said("echo over >&2").starts_with("over\ngradwire: compressed nothing"));
    assert_eq!(said(r#"rm "$GRADWIRE_RUN_NOTICE""#), "");
}

#[test]
fn what_cannot_be_started_gets_one_line_and_a_shells_status() {
    let sandbox = sandbox_with_python(0);
    for (program, status) in [("no-such-program", 127), ("/", 126)] {
        let output = sandbox.command(&format!("run {program}")).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        let said = text(&output);
        assert!(said.starts_with(&format!("gradwire: cannot run {program}: ")));
        assert_eq!(said.lines().count(), 1, "{said}");
    }
    for wrong in ["run", "run --codec rot7 -- true"] {
        assert_eq!(
            sandbox.command(wrong).output().unwrap().status.code(),
            Some(2)
        );
    }
    sandbox_with_python(1).refuses("run -- true", "no Python with the gradwire package");
}
