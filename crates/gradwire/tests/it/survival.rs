//! Signals, a disk with no room, little memory and closed pipes.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::{Duration, Instant};

use safetensors::Dtype;

use crate::bad_input::with_header;
use crate::sandbox;
use crate::support::{Model, Sandbox, Tensor};

/// One tensor of zeros, which takes no room on disk.
fn save_sparse(sandbox: &Sandbox, name: &str, bytes: u64) {
    let len = bytes / 4;
    let header = with_header(&format!(
        r#"{{"w":{{"dtype":"F32","shape":[{len}],"data_offsets":[0,{bytes}]}}}}"#
    ));
    sandbox.write(name, &header);
    let file = File::options()
        .write(true)
        .open(sandbox.path(name))
        .unwrap();
    file.set_len(header.len() as u64 + bytes).unwrap();
}

/// Waits until the process has both drafts open, and tells whether they are nameless.
fn await_drafts(process: u32) -> bool {
    let started = Instant::now();
    loop {
        let handles = fs::read_dir(format!("/proc/{process}/fd"))
            .unwrap()
            .flatten();
        let files = handles
            .filter_map(|handle| Some(fs::read_link(handle.path()).ok()?.to_str()?.to_owned()));
        let drafts: Vec<_> = files
            .filter(|file| file.contains("/#") || file.contains("/.gradwire-"))
            .collect();
        if drafts.len() == 2 {
            return drafts[0].contains("/#");
        }
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "it never began to write"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_run_that_is_stopped_or_killed_leaves_the_old_files_and_no_others() {
    let sandbox = sandbox();
    save_sparse(&sandbox, "in", 64 << 30);
    save_sparse(&sandbox, "residual", 64 << 30);
    sandbox.write("out", "old");
    let modified = || {
        sandbox
            .path("residual")
            .metadata()
            .unwrap()
            .modified()
            .unwrap()
    };
    let before = (sandbox.files(), modified());
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGKILL] {
        let mut command = sandbox.command("pack in out --residual residual");
        // SAFETY: `signal` may be called between fork and exec. It undoes what `nohup` or `&` did.
        unsafe {
            command.pre_exec(move || {
                libc::signal(signal, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.spawn().unwrap();
        let nameless = await_drafts(child.id());
        // SAFETY: the process is this test's child, and has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        let mut files = sandbox.files();
        if signal == libc::SIGKILL && !nameless {
            files.retain(|path, _| before.0.contains_key(path));
        }
        assert_eq!((files, modified()), before);
    }
}

#[test]
fn a_run_with_no_room_leaves_the_old_files_and_no_others() {
    let sandbox = sandbox();
    sandbox.save(
        "in",
        &Model::of([("w", Tensor::noise(Dtype::F32, &[100, 1024]))]),
    );
    sandbox.run("pack in packed --residual residual");
    sandbox.write("out", "old");
    // The packed file fits under this limit, and the other two do not.
    for (command, file) in [
        ("pack in packed --residual residual", "residual"),
        ("unpack packed out", "out"),
    ] {
        sandbox.assert_refused(
            sandbox.limited("-f 200", command),
            &format!("cannot write {file:?}: File too large"),
        );
    }
}

#[test]
fn memory_does_not_grow_with_the_file() {
    let sandbox = sandbox();
    save_sparse(&sandbox, "in", 64 << 20);
    let limited = |command| sandbox.limited("-d 32000", command);
    for command in [
        "pack in packed --residual residual --device cpu",
        "unpack packed out --device cpu",
    ] {
        assert!(
            limited(command).output().unwrap().status.success(),
            "{command}"
        );
    }
    // To CNTK's codecs a vector is one column, which is read whole.
    sandbox.assert_refused(
        limited("pack in packed --codec cntk1 --device cpu"),
        "out of memory",
    );
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_output_is_one() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    for command in [
        "pack in packed",
        "unpack packed out",
        "doctor",
        "doctor --json",
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let status = sandbox
            .command(command)
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .status();
        assert!(status.unwrap().success(), "{command}");
    }
    assert_eq!(sandbox.load("out").metadata, Model::mixed().metadata);

    let mut doctor = sandbox.command("doctor");
    doctor.stdout(File::options().write(true).open("/dev/full").unwrap());
    sandbox.assert_refused(doctor, "cannot write to standard output: No space left");
}
