//! Shares in a PID namespace, where NVML's process ids are the host's and lead to no process.

use std::process::Command;

use crate::support::*;

const UNSHARE: [&str; 5] = [
    "--map-root-user",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
];
const BUSY: i32 = 75;

pub(crate) fn can_start() -> bool {
    let output = Command::new("unshare").args(UNSHARE).arg("true").output();
    output.is_ok_and(|output| output.status.success())
}

fn contained(machine: &Machine, gib: u64, script: &str) -> Command {
    let mut command = machine.command("unshare");
    command.args(UNSHARE).args([GPU_SELECT, "run", "--memory"]);
    command.arg(format!("{gib}GiB")).args(["sh", "-c", script]);
    command
}

pub(crate) fn test() {
    let machine = Machine::new(&[H100]);
    let assert_room = |gib: u64| {
        Outcome::of(&mut contained(&machine, gib, "true")).success();
        Outcome::of(&mut contained(&machine, gib + 1, "true")).fails(BUSY, "needed");
        machine.choice(&format!("--memory {gib}GiB"));
        machine
            .run(&format!("--memory {}GiB", gib + 1))
            .fails(BUSY, "needed");
    };
    let stranger = (0, std::process::id(), 20);
    machine.set_tenants(&[stranger]);
    let mut job = Job::start(&mut contained(&machine, 30, Job::SCRIPT));
    job.line();
    assert_room(30);

    let is_child = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|text| text.contains(&format!("PPid:\t{}\n", job.child.id())))
    };
    let names = std::fs::read_dir("/proc").unwrap().flatten();
    let mut pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let host_pid = pids.find(is_child).unwrap();
    for (used, room) in [(25, 30), (40, 20)] {
        machine.set_tenants(&[stranger, (0, host_pid, used)]);
        assert_room(room);
    }
}
