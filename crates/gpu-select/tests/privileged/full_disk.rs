//! A lock folder on a small disk, which is mounted in a namespace of its own.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::process::Command;

use gpu_select::Selector;
use serde_json::json;

use crate::support::*;

/// Mounts the disk on `/tmp` of a new namespace, and keeps it until its input is closed.
fn mounter() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c"]);
    command.arg("mount -t tmpfs -o size=1m,nr_inodes=64 tmpfs /tmp && echo && exec cat");
    command
}

pub(crate) fn can_mount() -> bool {
    mounter()
        .output()
        .is_ok_and(|output| output.status.success())
}

pub(crate) fn test() {
    let mut mounter = Job::start(&mut mounter());
    mounter.line();
    let disk = PathBuf::from(format!("/proc/{}/root/tmp", mounter.child.id()));
    let locks = disk.join("locks");
    let mut machine = Machine::new(&[H100; 2]);
    machine.set_variable("GPU_SELECT_LOCK_DIR", locks.to_str().unwrap());
    let check = || Selector::new().lock_dir(&locks).check_lock_dir();
    let refuses = |options| {
        machine
            .run(options)
            .fails(125, "No space left on device")
            .fails(125, "make room on its disk");
    };
    let holder = machine.hold("");

    let mut filler = File::create(disk.join("filler")).unwrap();
    let filled = io::copy(&mut io::repeat(1).take(2 << 20), &mut filler);
    assert_eq!(filled.unwrap_err().kind(), ErrorKind::StorageFull);
    refuses("");
    refuses("--wait --gpus 2");
    assert!(check().unwrap_err().to_string().contains("make room"));
    assert_eq!(
        machine.list("")["gpus"][0]["holder"]["pid"],
        holder.child.id()
    );
    assert_eq!(machine.list("")["queue"], json!([]));
    assert_eq!(machine.choice("--no-lock"), uuid(1));

    // With room for bytes, and none for one more file.
    filler.set_len(0).unwrap();
    fs::remove_file(locks.join(format!("{}.lock", uuid(1)))).unwrap();
    let made = (0..64)
        .take_while(|n| File::create(disk.join(n.to_string())).is_ok())
        .count();
    refuses("");

    (0..made).for_each(|n| fs::remove_file(disk.join(n.to_string())).unwrap());
    check().unwrap();
    assert_eq!(machine.choice(""), uuid(1));
}
