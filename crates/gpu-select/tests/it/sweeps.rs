//! `gpu-select each`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;
use crate::survival::in_foreground;
use crate::{BUSY, MISUSE, NEVER};

/// A command that notes its GPUs, and then runs until the file `go` exists or the test has ended.
const HELD: &str =
    "echo $CUDA_VISIBLE_DEVICES >> started; while [ -e cards -a ! -e go ]; do sleep 0.2; done\n";

fn write(machine: &Machine, name: &str, text: impl AsRef<[u8]>) {
    fs::write(machine.path().join(name), text).unwrap();
}

fn read(machine: &Machine, name: &str) -> String {
    fs::read_to_string(machine.path().join(name)).unwrap_or_default()
}

fn each(machine: &Machine, options: &str) -> Outcome {
    Outcome::of(&mut machine.gpu_select(&format!("each {options} jobs")))
}

#[test]
fn forty_commands_of_6_gib_on_two_cards_of_80_run_26_at_once_evenly() {
    let machine = Machine::new(&[H100; 2]);
    write(&machine, "jobs", HELD.repeat(40));
    let mut sweep = Job::start(&mut machine.gpu_select("each --memory 6GiB jobs"));
    eventually(|| machine.list("")["queue"][0]["label"] == "jobs:27");
    eventually(|| read(&machine, "started").lines().count() == 26);
    for card in 0..2 {
        assert_eq!(read(&machine, "started").matches(&uuid(card)).count(), 13);
    }
    write(&machine, "go", "");
    assert!(sweep.message().contains("40 of 40 succeeded"));
    assert!(sweep.end().success());
    assert_eq!(read(&machine, "started").lines().count(), 40);
    assert_eq!(machine.choice("--gpus 2"), uuids(0..2));
}

#[test]
fn sweeps_that_start_together_reserve_no_more_than_the_card_has() {
    let machine = Machine::new(&[H100]);
    write(&machine, "jobs", HELD.repeat(14));
    let start = |logs| format!("each --memory 6GiB --logs {logs} jobs");
    let sweeps = ["a", "b", "c"].map(|logs| Job::start(&mut machine.gpu_select(&start(logs))));
    eventually(|| !machine.list("")["queue"][2].is_null());
    assert_eq!(machine.column("shares")[0].as_array().unwrap().len(), 13);
    write(&machine, "go", "");
    assert!(sweeps.into_iter().all(|sweep| sweep.end().success()));
}

#[test]
fn whole_cards_take_one_command_at_a_time_inside_a_job_too() {
    let alone = "mkdir $CUDA_VISIBLE_DEVICES && echo $CUDA_VISIBLE_DEVICES >> used && sleep 0.2 \
                 && rmdir $CUDA_VISIBLE_DEVICES\n";
    for around in [&[][..], &["run", "--gpus", "2", GPU_SELECT]] {
        let machine = Machine::new(&[H100; 2]);
        write(&machine, "jobs", alone.repeat(6));
        Outcome::of(machine.gpu_select("").args(around).args(["each", "jobs"])).success();
        let used = read(&machine, "used");
        assert!(
            used.lines().count() == 6 && used.contains(&uuid(0)),
            "{used}"
        );
    }
}

#[test]
fn failures_are_summed_up_with_their_logs_and_only_they_are_resumed() {
    let machine = Machine::new(&[H100]);
    let flaky = "echo out; echo err >&2; test -e mended # \x1b[2J";
    let once = "echo a >> ran";
    write(&machine, "jobs", format!("{once}\n{flaky}\nkill -9 $$\n"));
    each(&machine, "")
        .fails(1, r#"line 2 failed (exit status: 1): "echo out;"#)
        .fails(1, r#"\u{1b}[2J"; see "jobs.logs/2.log""#)
        .fails(1, "line 3 failed (signal: 9")
        .fails(1, "1 of 3 succeeded, 2 failed");

    // The file is edited between the runs, and now lists the first command twice.
    write(&machine, "mended", "");
    write(&machine, "jobs", format!("{once}\n{flaky}\n{once}\n"));
    each(&machine, "--gpus 2").fails(NEVER, "0 of 3 succeeded");
    each(&machine, "--resume").fails(0, "3 of 3 succeeded (1 earlier)");
    each(&machine, "--resume").fails(0, "3 of 3 succeeded (3 earlier)");
    assert_eq!(read(&machine, "ran"), "a\na\n");
    for log in ["jobs.logs/2.log", "jobs.logs/2-2.log"] {
        assert_eq!(read(&machine, log), "out\nerr\n");
    }
    assert_eq!(each(&machine, "--quiet").fails(0, "").stderr(), "");
    assert_eq!(read(&machine, "ran"), "a\na\na\na\n");
}

#[test]
fn a_file_saved_on_windows_runs_like_a_clean_one() {
    let machine = Machine::new(&[H100]);
    write(
        &machine,
        "jobs",
        "\u{feff}printf [%s] a\r\n\r\n  # a note\r\nprintf [%s] 'b c'",
    );
    each(&machine, "--logs out").fails(0, "2 of 2 succeeded");
    let logs = ["out/1.log", "out/4.log"].map(|log| read(&machine, log));
    assert_eq!(logs, ["[a]", "[b c]"]);
    write(&machine, "jobs", "printf [%s] a\nprintf [%s] 'b c'\n");
    each(&machine, "--logs out --resume").fails(0, "(2 earlier)");
}

#[test]
fn a_file_that_cannot_be_meant_is_refused_before_anything_runs() {
    let machine = Machine::new(&[H100]);
    each(&machine, "").fails(MISUSE, r#"cannot read commands from "jobs": No such file"#);
    for (text, cause) in [
        (&b"# only a note\n"[..], "it has none"),
        (b"\xff\xfet\0r\0u\0e\0", "UTF-16"),
        (
            b"touch ran\npython train.py \\\r\n  --lr 1\n",
            "line 2 ends in a backslash",
        ),
        (b"touch ran\nexport LR=0.1\n", "line 2 can have no effect"),
        (
            b"for i in 1; do\ntouch ran\ndone",
            "line 3 is part of a longer",
        ),
    ] {
        write(&machine, "jobs", text);
        each(&machine, "").fails(MISUSE, cause);
    }
    write(&machine, "jobs", "touch ran");
    each(&machine, "--no-lock").fails(MISUSE, "needs locks");
    assert!(!machine.path().join("ran").exists());
}

#[test]
fn a_timeout_stops_new_commands_and_lets_running_ones_finish() {
    let machine = Machine::new(&[H100]);
    write(&machine, "jobs", "sleep 1; echo done\necho never\n");
    each(&machine, "--timeout 0")
        .fails(BUSY, "1 of 2 succeeded, 1 not finished")
        .fails(BUSY, "gave up");
    assert_eq!(read(&machine, "jobs.logs/1.log"), "done\n");
}

#[test]
fn ctrl_c_leaves_nothing_running_and_counts_no_stopped_command_as_done() {
    let machine = Machine::new(&[H100; 2]);
    let polite = "trap 'echo saved; exit 0' INT; echo $$ >> pids; while sleep 0.1; do :; done";
    let stubborn =
        r#"trap '' INT; setsid sh -c 'echo $$ >> pids; exec sleep 99' & echo $$ >> pids; wait"#;
    write(
        &machine,
        "jobs",
        format!("true\n{polite}\n{stubborn}\ntouch ran\n"),
    );
    let mut sweep = in_foreground(machine.gpu_select("each jobs"));
    eventually(|| read(&machine, "pids").lines().count() == 3);
    each(&machine, "").fails(125, "another sweep");

    sweep.signal(Signal::INT);
    assert!(sweep.message().contains("stopping"));
    eventually(|| read(&machine, "jobs.logs/2.log").contains("saved"));
    sweep.signal(Signal::INT);
    assert!(sweep.message().contains("1 of 4 succeeded, 3 not finished"));
    assert_eq!(sweep.end().signal(), Some(libc::SIGINT));
    for pid in read(&machine, "pids").lines() {
        assert!(!Path::new("/proc").join(pid).exists(), "{pid} lives");
    }
    assert_eq!(read(&machine, "jobs.logs/succeeded"), "true\n");
    assert!(!machine.path().join("ran").exists());
    assert_eq!(machine.list("")["queue"], json!([]));
    assert_eq!(machine.choice("--gpus 2"), uuids(0..2));
}

#[test]
fn a_command_keeps_its_share_when_the_sweep_is_killed() {
    let machine = Machine::new(&[H100]);
    write(
        &machine,
        "jobs",
        format!("echo $PPID > pid; {HELD}").repeat(2),
    );
    let sweep = Job::start(&mut machine.gpu_select("each --memory 50GiB jobs"));
    eventually(|| !machine.list("")["queue"][0].is_null() && !read(&machine, "started").is_empty());
    drop(sweep);
    let sharer = machine.column("shares")[0][0]["pid"].to_string();
    assert_eq!(sharer, read(&machine, "pid").trim());
    machine.run("--memory 50GiB").fails(BUSY, "leave 30.0 GiB");
    write(&machine, "go", "");
    assert_eq!(machine.choice("--wait"), uuid(0));
}

#[test]
fn a_line_counts_by_how_all_its_processes_ended() {
    let failing = [
        "fail &> log",
        "fail &",
        "nohup fail & disown",
        "fail | tee log",
        "fail | cat & sleep 0.1",
        "sleep 0.1 & fail & sleep 0.1 & wait; true",
        "sh -c 'kill -9 $$' & sleep 0.1",
        "({ sleep 0.2; fail; } &)",
        "sh -c '{ sleep 0.2; fail; } &'",
        "yes | head -1 && touch skipped",
    ];
    let succeeding = [
        "[[ $(echo {1..2}) == '1 2' ]]",
        "{ sleep 0.2; touch late; } &",
        "fail & wait $! || true",
        "sleep 99 & kill $!",
        "sleep 99 & trap \"kill $!\" EXIT",
        "exec > >(cat); mkdir made && cd $_ && test ${PWD##*/} = made",
        "yes | head -1",
        "setsid -f sh -c 'while [ -e cards ]; do sleep 0.2; done'",
    ];
    let machine = Machine::new(&[H100]);
    let lines = failing.map(|line| line.replace("fail", "sh -c \"exit 3\""));
    let good = succeeding.map(|line| line.replace("fail", "false"));
    write(&machine, "jobs", [&lines[..], &good].concat().join("\n"));
    let outcome = each(&machine, "--memory 1GiB");
    outcome.fails(1, "8 of 18 succeeded, 10 failed");
    for number in 1..=failing.len() {
        outcome.fails(1, &format!("line {number} failed"));
    }
    assert!(machine.path().join("late").exists());
    each(&machine, "--memory 1GiB --resume").fails(1, "8 of 18 succeeded (8 earlier), 10 failed");
}

#[test]
fn a_command_that_outlives_its_sweep_is_waited_for_and_runs_again_only_if_it_fails() {
    let machine = Machine::new(&[H100; 4]);
    let held = |name: &str, end: &str| format!("echo {name} >> ran; {}; {end}\n", HELD.trim());
    let lines = held("good", "true") + &held("flaky", "! mkdir tried");
    write(&machine, "jobs", &lines);
    let sweep = Job::start(&mut machine.gpu_select("each jobs"));
    eventually(|| read(&machine, "started").lines().count() == 2);
    drop(sweep);

    write(&machine, "jobs", format!("{lines}echo new >> ran"));
    let mut sweep = Job::start(&mut machine.gpu_select("each --resume jobs"));
    assert!(sweep.message().contains("an earlier sweep still runs"));
    eventually(|| read(&machine, "ran").contains("new"));
    assert_eq!(read(&machine, "ran").lines().count(), 3);
    write(&machine, "go", "");
    assert!(sweep.end().success());
    let ran = read(&machine, "ran");
    assert!(
        ran.lines().count() == 4 && ran.ends_with("flaky\n"),
        "{ran}"
    );
}

#[test]
fn a_start_without_resume_takes_back_only_the_successes_that_now_fail() {
    let machine = Machine::new(&[H100]);
    let held = format!("test ! -e broken || {{ {}; }}", HELD.trim());
    let lines = format!("echo a >> ran; test ! -e broken\n{held}\necho c >> ran\n");
    write(&machine, "jobs", lines);
    each(&machine, "").fails(0, "3 of 3 succeeded");

    write(&machine, "broken", "");
    let sweep = Job::start(&mut machine.gpu_select("each jobs"));
    eventually(|| !read(&machine, "started").is_empty());
    sweep.signal(Signal::TERM);
    sweep.end();
    fs::remove_file(machine.path().join("broken")).unwrap();
    each(&machine, "--resume").fails(0, "3 of 3 succeeded (2 earlier)");
    assert_eq!(read(&machine, "ran"), "a\nc\na\na\n");
}

#[test]
fn the_logs_of_version_0_1_resume_and_an_entry_that_was_cut_short_counts_for_nothing() {
    let machine = Machine::new(&[H100]);
    fs::create_dir(machine.path().join("jobs.logs")).unwrap();
    write(&machine, "jobs.logs/succeeded", "echo a\nfalse");
    write(&machine, "jobs", "echo a\necho b\nfalse");
    each(&machine, "--resume").fails(1, "2 of 3 succeeded (1 earlier)");
    each(&machine, "--resume").fails(1, "2 of 3 succeeded (2 earlier)");
}

#[test]
fn a_sweep_of_small_shares_does_not_look_at_the_machine_for_each_line() {
    let machine = Machine::new(&[H100]);
    write(&machine, "jobs", "true\n".repeat(130));
    each(&machine, "--memory 10MiB").fails(0, "130 of 130 succeeded");
    assert!(read(&machine, "nvml-starts").len() <= 3);
}

#[test]
fn a_terminal_shows_a_progress_bar() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let machine = Machine::new(&[H100]);
    write(&machine, "jobs", format!("false\n{HELD}"));
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let mut command = machine.gpu_select("each jobs");
    command
        .env("TERM", "xterm")
        .stderr(ioctl_tiocgptpeer(&screen, flags).unwrap());
    let mut sweep = command.spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    eventually(|| {
        let mut bytes = [0; 4096];
        let len = rustix::io::read(&screen, &mut bytes).unwrap();
        shown.extend(&bytes[..len]);
        String::from_utf8_lossy(&shown).contains("1 of 2 ended, 1 running, 1 failed")
    });
    write(&machine, "go", "");
    drop(screen);
    assert_eq!(sweep.wait().unwrap().code(), Some(1));
}
