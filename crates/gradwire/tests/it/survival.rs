//! Signals, a disk with no room, little memory and closed pipes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, PipeWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use safetensors::Dtype;

use crate::bad_input::with_header;
use crate::devices::fake_machine;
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

#[track_caller]
pub(crate) fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until the process has this many drafts open, and tells whether they are nameless.
fn await_drafts(process: &Child, count: usize) -> bool {
    eventually(|| {
        let handles = fs::read_dir(format!("/proc/{}/fd", process.id()))
            .unwrap()
            .flatten();
        let files = handles
            .filter_map(|handle| Some(fs::read_link(handle.path()).ok()?.to_str()?.to_owned()));
        let drafts: Vec<_> = files
            .filter(|file| file.contains("/#") || file.contains("/.gradwire-"))
            .collect();
        (drafts.len() == count).then(|| drafts[0].contains("/#"))
    })
}

/// Starts the command, and sends it `signal` when `ready` returns. It must die of that signal.
fn stop<T>(mut command: Command, signal: i32, ready: impl FnOnce(&mut Child) -> T) -> T {
    // SAFETY: `signal` may be called between fork and exec. It undoes what `nohup` or `&` did.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child = command.spawn().unwrap();
    let seen = catch_unwind(AssertUnwindSafe(|| ready(&mut child))).unwrap_or_else(|failure| {
        // Some of these commands never end by themselves.
        child.kill().unwrap();
        resume_unwind(failure)
    });
    // SAFETY: the process is this test's child, and has not been waited for.
    unsafe { libc::kill(child.id() as i32, signal) };
    assert_eq!(child.wait().unwrap().signal(), Some(signal), "{command:?}");
    seen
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
        let pack = sandbox.command("pack in out --residual residual");
        let nameless = stop(pack, signal, |child| await_drafts(child, 2));
        let mut files = sandbox.files();
        if signal == libc::SIGKILL && !nameless {
            files.retain(|path, _| before.0.contains_key(path));
        }
        assert_eq!((files, modified()), before);
    }
}

#[test]
fn ctrl_c_ends_an_unpack_and_leaves_the_old_file() {
    let sandbox = sandbox();
    save_sparse(&sandbox, "in", 1 << 30);
    sandbox.run("pack in packed --codec rot1");
    sandbox.write("out", "old");
    let before = sandbox.files();
    stop(
        sandbox.command("unpack packed out"),
        libc::SIGINT,
        |child| await_drafts(child, 1),
    );
    assert_eq!(sandbox.files(), before);
}

#[test]
fn ctrl_c_ends_a_measurement() {
    let sandbox = sandbox();
    save_sparse(&sandbox, "in", 64 << 30);
    for arguments in ["compare in", "bench"] {
        let mut command = sandbox.command(arguments);
        command.env("RAYON_NUM_THREADS", "2");
        stop(command, libc::SIGINT, |child| {
            let threads = format!("/proc/{}/task", child.id());
            eventually(|| fs::read_dir(&threads).unwrap().nth(2)?.ok());
        });
    }
}

#[test]
fn ctrl_c_ends_a_wait_for_a_gpu_and_a_doctor_whose_driver_hangs() {
    let machine = fake_machine("taken taken taken");
    machine.save("in", &Model::mixed());
    machine.run("pack in packed --device cpu");
    let before = machine.files();
    for arguments in ["pack in out", "unpack packed out", "compare", "bench"] {
        let mut command = machine.command(&format!("{arguments} --device wait"));
        command.stderr(Stdio::piped());
        stop(command, libc::SIGINT, |child| {
            let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
            assert!(lines.next().unwrap().unwrap().contains("waiting"));
        });
    }
    assert_eq!(machine.files(), before);

    // The stand-in reads this file, and a pipe whose writer is silent holds it there.
    let gpus = machine.system.path().join("gpus");
    fs::remove_file(&gpus).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &gpus, rustix::fs::Mode::RWXU).unwrap();
    stop(machine.command("doctor"), libc::SIGINT, |_| {
        eventually(|| {
            File::options()
                .write(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&gpus)
                .ok()
        })
    });
}

#[test]
fn a_run_with_no_room_leaves_the_old_files_and_no_others() {
    let sandbox = sandbox();
    sandbox.save(
        "in",
        &Model::of([("w", Tensor::noise(Dtype::F32, &[100, 1024]))]),
    );
    sandbox.run("pack in packed --codec rot4 --residual residual");
    sandbox.write("out", "old");
    // The packed file fits under this limit, and the other two do not.
    for (command, file) in [
        (
            "pack in packed --codec rot4 --residual residual",
            "residual",
        ),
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
        "pack in packed --codec rot4 --residual residual --device cpu",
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
fn a_measurement_that_memory_cannot_hold_is_refused() {
    let sandbox = sandbox();
    for command in ["bench --log2-values 28", "compare --timed-mib 1024"] {
        sandbox.assert_refused(sandbox.limited("-d 200000", command), "out of memory");
    }
}

const WRITERS: [&str; 2] = ["pack in packed", "unpack packed out"];
const PRINTERS: [&str; 8] = [
    "compare in --timed-mib 1",
    "compare in --timed-mib 1 --json",
    "bench --log2-values 16",
    "bench --log2-values 16 --json",
    "doctor",
    "doctor --json",
    "--help",
    "--version",
];

fn closed() -> PipeWriter {
    let (_, mut writer) = std::io::pipe().unwrap();
    // Another test's child holds the reading end until it starts its program.
    eventually(|| writer.write(b"x").err());
    writer
}

fn full() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

#[test]
fn a_closed_pipe_is_no_error() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    for command in WRITERS.into_iter().chain(PRINTERS) {
        let status = sandbox
            .command(command)
            .stdout(closed())
            .stderr(closed())
            .status();
        assert!(status.unwrap().success(), "{command}");
    }
    assert_eq!(sandbox.load("out").metadata, Model::mixed().metadata);
}

#[test]
fn a_full_output_is_an_error_where_it_loses_a_result() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    for command in PRINTERS {
        let mut command = sandbox.command(command);
        command.stdout(full());
        sandbox.assert_refused(command, "cannot write to standard output: No space left");
    }
    for command in WRITERS {
        let status = sandbox
            .command(command)
            .stdout(full())
            .stderr(full())
            .status();
        assert!(status.unwrap().success(), "{command}");
    }
}
