//! What the command shows, and how it hands over to the job.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::MISUSE;
use crate::support::*;

#[test]
fn list_shows_cards_holders_and_the_queue() {
    let machine = Machine::new(&[
        H100,
        BUSY_H100,
        Card {
            mode: 2,
            ..RTX_3090
        },
    ]);
    let expected = "\
GPU  NAME                     FREE MEMORY       LOAD  PROCESSES  SCORE  STATUS
0    NVIDIA H100              80.0 of 80.0 GiB  0%    0          1.00   available
1    NVIDIA H100              1.0 of 80.0 GiB   100%  1          0.36   available
2    NVIDIA GeForce RTX 3090  24.0 of 24.0 GiB  0%    0          -      its compute mode is prohibited";
    assert_eq!(machine.table(""), expected);
    let terms = "gpu load 0.00, memory load 0.00, speed 1.00, free memory 0.01, other jobs 0.50";
    assert!(
        machine
            .table("--explain")
            .contains(&format!("{}  {terms}", uuid(1)))
    );

    fs::write(machine.path().join("train.sh"), Job::SCRIPT).unwrap();
    let mut holder = Job::start(&mut machine.gpu_select("run -- sh train.sh --key=secret"));
    holder.line();
    let waiter = machine.enqueue("--gpus 2 --label sweep");
    let (table, [holder, waiter]) = (
        machine.table(""),
        [&holder, &waiter].map(|job| job.child.id()),
    );
    assert!(
        table.contains(&format!("locked by one (pid {holder}, sh train.sh) for ")),
        "{table}"
    );
    assert!(
        table.contains(&format!(
            "1      2     one (pid {waiter}, sweep)  waiting for "
        )),
        "{table}"
    );
    let since = machine.column("holder")[0]["since"].as_u64().unwrap();
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - since < 600);
}

#[test]
fn the_exit_status_and_the_signals_are_those_of_the_command() {
    let machine = Machine::new(&[H100]);
    assert_eq!(
        Outcome::of(&mut machine.script("", "exit 42"))
            .status
            .code(),
        Some(42)
    );
    for signal in [Signal::TERM, Signal::PIPE] {
        let job = machine.hold("");
        job.signal(signal);
        assert_eq!(job.end().signal(), Some(signal.as_raw()));
    }
}

#[test]
fn the_command_is_the_same_process_with_the_same_streams() {
    let machine = Machine::new(&[H100]);
    let mut job = Job::start(&mut machine.script("", "echo $$; read line; echo $line >&2"));
    assert_eq!(job.line(), job.child.id().to_string());
    std::io::Write::write_all(job.child.stdin.as_mut().unwrap(), b"typed\n").unwrap();
    assert_eq!(job.message(), "typed");
}

#[test]
fn arguments_reach_the_command_untouched() {
    let machine = Machine::new(&[H100]);
    let arguments = [b"$HOME; *".as_slice(), b"--gpus", b"", b"\xff"].map(OsStr::from_bytes);
    for start in ["run -- printf [%s]", "run printf [%s]"] {
        let output = machine.gpu_select(start).args(arguments).output().unwrap();
        assert_eq!(output.stdout, b"[$HOME; *][--gpus][][\xff]");
    }
}

#[test]
fn a_command_that_cannot_start_has_the_status_that_a_shell_gives() {
    let machine = Machine::new(&[H100]);
    Outcome::of(&mut machine.gpu_select("run -- ./missing")).fails(127, "cannot run \"./missing\"");
    Outcome::of(&mut machine.gpu_select("run -- ./cards")).fails(126, "Permission denied");
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn mistakes_on_the_command_line_are_explained() {
    let machine = Machine::new(&[H100]);
    machine
        .run("--min-free 20")
        .fails(MISUSE, "give a unit, such as 20GiB");
    machine.run("--timeout soon").fails(MISUSE, "such as 90s");
    machine.run("--gpus 0").fails(MISUSE, "from 1 up");
    machine.run("--wiat").fails(MISUSE, "--wait");
    Outcome::of(&mut machine.gpu_select("run --wait")).fails(MISUSE, "COMMAND");
}

#[test]
fn run_is_silent_unless_asked_why() {
    let machine = Machine::new(&[BUSY_H100, H100]);
    assert_eq!(machine.run("").stderr(), "");
    let why =
        "gpu-select: chose the best of 2 available; GPU 1: score 1.00, 80.0 GiB free, 0% load";
    assert_eq!(machine.run("--verbose").stderr(), why);
}

#[test]
fn the_command_has_the_signal_settings_of_a_direct_start() {
    let machine = Machine::new(&[H100]);
    let show = "grep -E ^Sig(Ign|Blk) /proc/self/status";
    let mut seen = Vec::new();
    for setup in [":", "trap '' PIPE", "trap '' HUP INT"] {
        let settings = |launcher: &str| {
            let script = format!("{setup}; exec {launcher} $0");
            Outcome::of(machine.command("sh").args(["-c", &script, show])).success()
        };
        assert_eq!(settings(r#""$GPU_SELECT" run --"#), settings(""), "{setup}");
        seen.push(settings(""));
    }
    assert_ne!(seen[0], seen[1]);
}

#[test]
fn a_variable_makes_indices_the_default_export() {
    let mut machine = Machine::new(&[RTX_3090, H100]);
    machine.set_variable("GPU_SELECT_EXPORT", "Index");
    assert_eq!(machine.choice(""), "1");
    assert_eq!(machine.choice("--export uuid"), uuid(1));
    machine.set_variable("GPU_SELECT_EXPORT", "");
    assert_eq!(machine.choice(""), uuid(1));
    machine.set_variable("GPU_SELECT_EXPORT", "numbers");
    machine
        .run("")
        .fails(MISUSE, "GPU_SELECT_EXPORT is \"numbers\"");
}

#[test]
fn a_watch_shows_changes_as_they_happen() {
    let machine = Machine::new(&[H100]);
    let mut table = Job::start(&mut machine.gpu_select("list --watch"));
    let mut json = Job::start(&mut machine.gpu_select("list --watch --json"));
    let mut next_gpu = || json.line().parse::<serde_json::Value>().unwrap()["gpus"][0].take();
    assert_eq!(next_gpu()["available"], true);
    eventually(|| table.line().ends_with("available"));
    machine.set_cards(&[BUSY_H100]);
    let _holder = machine.hold("");
    eventually(|| table.line().contains("locked by one"));
    eventually(|| next_gpu()["load"] == 100.0);
}
