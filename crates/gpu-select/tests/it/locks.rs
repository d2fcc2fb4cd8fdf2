//! Who holds a card, and for how long.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;
use crate::{BROKEN, BUSY, NEVER};

#[test]
fn jobs_that_each_see_one_card_do_not_conflict() {
    let mut machine = Machine::new(&[H100; 4]);
    machine.see("2");
    let _first = machine.hold("");
    machine.run("").fails(BUSY, "GPU 2: locked by one");
    machine.see("3");
    assert_eq!(machine.choice(""), uuid(3));
}

#[test]
fn jobs_that_start_at_once_get_different_cards() {
    let machine = Machine::new(&[H100; 4]);
    for _ in 0..10 {
        let mut jobs = [(); 4].map(|()| machine.start(""));
        let mut cards = jobs.each_mut().map(Job::line);
        cards.sort();
        assert_eq!(cards, [0, 1, 2, 3].map(uuid));
        drop(jobs);
        fs::remove_dir_all(machine.locks()).unwrap();
    }
}

#[test]
fn a_lock_folder_that_cannot_be_made_is_an_error() {
    let machine = Machine::new(&[H100]);
    fs::write(machine.locks(), "").unwrap();
    machine
        .run("")
        .fails(BROKEN, machine.locks().to_str().unwrap())
        .fails(BROKEN, "GPU_SELECT_LOCK_DIR");
}

#[test]
fn the_folder_is_guarded_and_its_files_stay() {
    let machine = Machine::new(&[H100]);
    let holder = machine.hold("");
    let cleaner = File::open(machine.locks()).unwrap();
    assert!(
        cleaner.try_lock().is_err(),
        "systemd-tmpfiles would enter the folder"
    );
    holder.end();
    cleaner.try_lock().unwrap();
    assert!(machine.lock_file(0).exists());
}

#[test]
fn a_card_stays_locked_when_its_file_is_deleted() {
    let machine = Machine::new(&[H100]);
    let holder = machine.hold("");
    fs::remove_file(machine.lock_file(0)).unwrap();
    machine.run("").fails(BUSY, "locked by an unknown process");
    holder.end();
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn a_waiter_follows_a_folder_that_was_made_anew() {
    let machine = Machine::new(&[BUSY_H100]);
    let mut waiter = machine.enqueue("--idle");
    fs::rename(machine.locks(), machine.path().join("removed")).unwrap();
    eventually(|| machine.list("")["queue"][0]["pid"] == waiter.child.id());
    fs::remove_file(machine.locks().join("waiter-0.lock")).unwrap();
    eventually(|| machine.list("")["queue"][0]["pid"] == waiter.child.id());
    machine.set_cards(&[H100]);
    waiter.line();
    machine.run("").fails(BUSY, "locked by one");
}

#[test]
fn a_killed_holder_frees_the_card_at_once() {
    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
    let machine = Machine::new(&[H100]);
    let holder = machine.hold("");
    holder.signal(Signal::KILL);
    // It is left unreaped, as by a parent that is not watching.
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&holder.child)), options).unwrap();
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn the_lock_outlives_the_launcher() {
    let machine = Machine::new(&[H100]);
    let script = "exec 3<&0; cat <&3 & echo started; wait";
    let mut launcher = Job::start(&mut machine.script("", script));
    launcher.line();
    let keeps_job_alive = launcher.child.stdin.take();
    launcher.signal(Signal::KILL);
    launcher.end();
    machine.run("").fails(BUSY, "locked by one");
    drop(keeps_job_alive);
    eventually(|| machine.run("").status.success());
}

#[test]
fn the_lock_outlives_a_hangup_that_the_job_ignores() {
    let machine = Machine::new(&[H100]);
    let mut nohup = machine.command("nohup");
    let mut job = Job::start(nohup.args([GPU_SELECT, "run", "--", "sh", "-c", Job::SCRIPT]));
    job.line();
    job.signal(Signal::HUP);
    machine.run("").fails(BUSY, "locked by one");
    assert!(job.end().success());
}

#[test]
fn the_lock_outlives_the_descriptors_of_the_job() {
    let machine = Machine::new(&[H100]);
    let script = r#"for fd in {3..200}; do eval "exec $fd>&-"; done; echo closed; exec cat"#;
    let mut job = Job::start(machine.gpu_select("run -- bash -c").arg(script));
    job.line();
    File::open(machine.locks())
        .unwrap()
        .try_lock()
        .expect("the descriptors are closed");
    machine.run("").fails(BUSY, "locked by one");
    job.end();
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn an_explicit_device_is_locked_too() {
    let machine = Machine::new(&[H100, RTX_3090]);
    let _holder = machine.hold("--only 1");
    machine
        .run(&format!("--only {}", uuid(1).to_uppercase()))
        .fails(BUSY, "locked");
}

#[test]
fn a_job_without_a_lock_avoids_locked_cards_and_blocks_nobody() {
    let machine = Machine::new(&[H100, RTX_3090]);
    let _unlocked = machine.hold("--no-lock");
    assert!(!machine.locks().exists());
    let _holder = machine.hold("");
    assert_eq!(machine.column("available"), json!([false, true]));
    assert_eq!(machine.choice("--no-lock"), uuid(1));
}

#[test]
fn a_selection_inside_a_job_gets_the_cards_of_that_job() {
    let machine = Machine::new(&[
        H100,
        Card {
            free_gib: 5,
            ..H100
        },
        H100,
    ]);
    let inside = |script: &str| Outcome::of(&mut machine.script("--only 1,2 --gpus 2", script));
    let show = "printenv CUDA_VISIBLE_DEVICES";
    let nested = format!(r#""$GPU_SELECT" run --wait --gpus 2 --min-free 20G -- {show}"#);
    assert_eq!(inside(&nested).success(), uuids([2, 1]));
    let twice =
        format!(r#"unset CUDA_VISIBLE_DEVICES; "$GPU_SELECT" run -- "$GPU_SELECT" run -- {show}"#);
    assert_eq!(inside(&twice).success(), uuid(2));
    inside(r#""$GPU_SELECT" run --wait --gpus 3 -- true"#).fails(NEVER, "3 GPUs wanted, 2 of 3");
}

#[test]
fn the_token_of_a_job_that_has_ended_gives_no_right() {
    let mut machine = Machine::new(&[H100]);
    let token = Outcome::of(&mut machine.gpu_select("run -- printenv GPU_SELECT_JOB")).success();
    machine.set_variable("GPU_SELECT_JOB", token);
    let _holder = machine.hold("");
    machine.run("").fails(BUSY, "locked");
}

#[test]
fn a_waiter_goes_on_waiting_for_a_holder_whose_folder_was_removed() {
    let closing = r#"for fd in {3..200}; do eval "exec $fd>&-"; done; "#;
    for (options, preamble) in [("", ""), ("", closing), ("--memory 50GiB", "")] {
        let machine = Machine::new(&[H100]);
        let mut run = machine.gpu_select(&format!("run {options} -- bash -c"));
        let mut holder = Job::start(run.arg(format!("{preamble}{}", Job::SCRIPT)));
        holder.line();
        let mut waiter = machine.enqueue(options);
        // The waiter may put a file back while the folder is being emptied.
        eventually(|| fs::remove_dir_all(machine.locks()).is_ok());
        let ticket = machine.locks().join("waiter-0.lock");
        let touched = || ticket.metadata().and_then(|file| file.modified()).ok();
        eventually(|| machine.list("")["queue"][0]["pid"] == waiter.child.id());
        let joined = touched();
        eventually(|| touched() > joined);
        machine.run("").fails(BUSY, "ahead in the queue");
        holder.end();
        assert_eq!(waiter.line(), uuid(0));
    }
}

#[test]
fn locks_work_on_a_file_system_whose_rename_takes_no_flags() {
    use std::os::unix::fs::MetadataExt;
    let machine = Machine::new(&[H100]);
    let mut command = machine.script("", Job::SCRIPT);
    let mut holder = Job::start(old_file_system::without_rename_flags(&mut command));
    assert_eq!(holder.line(), uuid(0));
    machine.run("").fails(BUSY, "locked by one");
    let modes = [machine.locks(), machine.lock_file(0)].map(|path| path.metadata().unwrap().mode());
    assert_eq!(modes.map(|mode| mode & 0o7777), [0o1777, 0o666]);
}
