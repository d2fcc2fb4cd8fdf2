//! Cards that jobs share by memory.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;
use crate::{BUSY, MISUSE, NEVER};

/// Asserts that a newcomer can reserve exactly this many GiB of a machine with one card.
#[track_caller]
fn assert_room(machine: &Machine, gib: u64) {
    assert_eq!(machine.choice(&format!("--memory {gib}GiB")), uuid(0));
    let one_mib_more = format!("--memory {}MiB", (gib << 10) + 1);
    machine.run(&one_mib_more).fails(BUSY, "needed");
}

fn share_counts(machine: &Machine) -> Vec<usize> {
    let count = |shares: &Value| shares.as_array().unwrap().len();
    let shares = machine.column("shares");
    shares.as_array().unwrap().iter().map(count).collect()
}

#[test]
fn forty_jobs_of_6_gib_on_two_cards_of_80_run_26_at_once_evenly() {
    let machine = Machine::new(&[H100; 2]);
    let mut jobs = Vec::from_iter((0..40).map(|_| machine.start("--memory 6GiB --wait")));
    let queue_len = || machine.list("")["queue"].as_array().unwrap().len();
    eventually(|| queue_len() == 14 && share_counts(&machine).iter().sum::<usize>() == 26);
    assert_eq!(share_counts(&machine), [13, 13]);
    machine
        .run("--memory 6GiB")
        .fails(BUSY, "its sharers leave 2.0 GiB");

    for job in &mut jobs {
        drop(job.child.stdin.take());
    }
    for mut job in jobs {
        assert!([uuid(0), uuid(1)].contains(&job.line()));
        assert!(job.end().success());
    }
    assert_eq!(machine.choice("--gpus 2"), uuids(0..2));
}

#[test]
fn jobs_spread_before_they_stack_even_onto_a_worse_card() {
    let machine = Machine::new(&[RTX_3090, H100]);
    let mut jobs = Vec::new();
    for card in [1, 0, 1, 0, 1, 1] {
        let mut job = machine.start("--memory 10GiB");
        assert_eq!(job.line(), uuid(card));
        jobs.push(job);
    }
}

#[test]
fn a_job_counts_by_the_larger_of_its_reservation_and_its_use() {
    let machine = Machine::new(&[H100]);
    let job = machine.hold("--memory 30GiB");
    assert_room(&machine, 50);
    for (used, room) in [(20, 50), (30, 50), (45, 35)] {
        machine.set_tenants(&[(0, job.child.id(), used)]);
        assert_room(&machine, room);
    }
}

#[test]
fn an_outgrown_job_a_late_job_and_a_process_without_a_lock_all_count() {
    let machine = Machine::new(&[H100]);
    let [outgrown, _late] = [(); 2].map(|()| machine.hold("--memory 10GiB"));
    machine.set_tenants(&[(0, outgrown.child.id(), 25), (0, std::process::id(), 15)]);
    assert_room(&machine, 80 - 25 - 10 - 15);
}

#[test]
fn the_children_of_a_job_count_as_that_job_even_after_its_launcher_has_died() {
    let machine = Machine::new(&[H100]);
    let script = "exec 3<&0; for worker in 1 2; do cat <&3 & echo $!; done; wait";
    let mut launcher = Job::start(&mut machine.script("--memory 30GiB", script));
    let workers = [(); 2].map(|()| (0, launcher.line().parse().unwrap(), 10));
    machine.set_tenants(&workers);
    assert_room(&machine, 50);
    let _keeps_workers_alive = launcher.child.stdin.take();
    launcher.signal(Signal::KILL);
    launcher.end();
    assert_room(&machine, 50);
}

#[test]
fn memory_that_nobody_can_be_charged_with_is_never_given_away() {
    let machine = Machine::new(&[H100]);
    let _job = machine.hold("--memory 30GiB");
    machine.set_cards(&[Card {
        free_gib: 60,
        processes: 1,
        ..H100
    }]);
    assert_room(&machine, 30);
    assert_eq!(machine.column("shares")[0][0]["used_bytes"], Value::Null);
}

#[test]
fn a_reservation_ends_with_its_job_and_no_sooner() {
    let machine = Machine::new(&[H100]);
    let script = r#"for fd in {3..200}; do eval "exec $fd>&-"; done; echo closed; exec cat"#;
    let mut careless = Job::start(
        machine
            .gpu_select("run --memory 10GiB -- bash -c")
            .arg(script),
    );
    careless.line();
    let killed = machine.hold("--memory 30GiB");
    assert_room(&machine, 40);
    killed.signal(Signal::KILL);
    killed.end();
    assert_room(&machine, 70);
    machine.run("").fails(BUSY, "locked by one");
    careless.end();
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn a_share_whose_file_is_deleted_keeps_others_off_its_card() {
    let machine = Machine::new(&[H100]);
    let [first, second] = [(); 2].map(|()| machine.hold("--memory 30GiB"));
    std::fs::remove_file(machine.locks().join(format!("{}.share-0.lock", uuid(0)))).unwrap();
    machine
        .run("--memory 1GiB")
        .fails(BUSY, "an unknown process");
    first.end();
    drop(second);
    assert_eq!(machine.choice("--memory 80GiB"), uuid(0));
}

#[test]
fn sharers_and_whole_holders_exclude_each_other() {
    let machine = Machine::new(&[H100]);
    let whole = machine.hold("");
    machine.run("--memory 1GiB").fails(BUSY, "locked by one");
    std::fs::remove_file(machine.lock_file(0)).unwrap();
    machine.run("--memory 1GiB").fails(BUSY, "locked");
    whole.end();
    let _sharer = machine.hold("--memory 1GiB");
    for options in ["", "--no-lock"] {
        machine.run(options).fails(BUSY, "locked by one");
    }
}

#[test]
fn a_card_in_exclusive_mode_takes_one_sharer() {
    let machine = Machine::new(&[Card { mode: 3, ..H100 }]);
    let _sharer = machine.hold("--memory 1GiB");
    machine.run("--memory 1GiB").fails(BUSY, "locked by one");
}

#[test]
fn a_stream_of_small_jobs_starves_neither_a_whole_request_nor_a_large_share() {
    for large in ["", "--memory 78GiB"] {
        let machine = Machine::new(&[H100; 2]);
        let running = [(); 4].map(|()| machine.hold("--memory 6GiB"));
        let mut large = machine.enqueue(large);
        machine
            .run("--memory 6GiB")
            .fails(BUSY, "ahead in the queue");
        let mut small = machine.enqueue("--memory 6GiB");
        let [first, _second, third, _fourth] = running;
        drop([first, third]);
        assert_eq!(large.line(), uuid(0));
        assert_eq!(small.line(), uuid(1));
    }
}

#[test]
fn a_share_that_a_process_without_a_lock_holds_up_blocks_nobody() {
    let machine = Machine::new(&[H100]);
    let sharer = machine.hold("--memory 6GiB");
    let stranger = (0, std::process::id(), 40);
    machine.set_tenants(&[(0, sharer.child.id(), 6), stranger]);
    let mut large = machine.enqueue("--memory 60GiB");
    assert_eq!(machine.choice("--memory 6GiB"), uuid(0));
    machine.set_tenants(&[]);
    assert_eq!(large.line(), uuid(0));
}

#[test]
fn list_shows_each_share_reserved_against_used() {
    let machine = Machine::new(&[H100]);
    let jobs = ["a", "b"].map(|label| machine.hold(&format!("--memory 30GiB --label {label}")));
    let [a, b] = jobs.each_ref().map(|job| job.child.id());
    machine.set_tenants(&[(0, a, 12), (0, b, 33)]);
    let _waiter = machine.enqueue("--memory 20GiB");
    let table = machine.table("");
    for row in [
        "shared by 2, 60.0 GiB reserved\n".into(),
        format!("0    30.0 GiB  12.0 GiB  one (pid {a}, a)"),
        format!("0    30.0 GiB  33.0 GiB  one (pid {b}, b)"),
        "1      1 x 20.0 GiB  one".into(),
    ] {
        assert!(table.contains(&row), "no {row:?} in {table}");
    }
    let list = machine.list("");
    let share = &list["gpus"][0]["shares"][0];
    assert_eq!(
        json!([share["pid"], share["reserved_bytes"], share["used_bytes"]]),
        json!([a, 30_u64 << 30, 12_u64 << 30])
    );
    assert_eq!(list["queue"][0]["memory_bytes"], 20_u64 << 30);
}

#[test]
fn a_share_that_can_never_be_had_is_refused_at_once() {
    let machine = Machine::new(&[H100]);
    machine
        .run("--wait --memory 81GiB")
        .fails(NEVER, "80.0 GiB in all");
    machine.run("--memory 0").fails(MISUSE, "0 bytes");
    machine
        .run("--memory 1GiB --no-lock")
        .fails(MISUSE, "without a lock");
    machine.run("--memory 1GiB --idle").fails(MISUSE, "idle");
}

#[test]
fn selections_inside_a_job_divide_its_cards_and_then_stack_without_waiting() {
    let machine = Machine::new(&[H100; 4]);
    let ranks = format!(
        r#"exec 3<&0; for rank in 1 2 3 4 5 6; do "$GPU_SELECT" run -- sh -c '{}' <&3 & done; wait"#,
        Job::SCRIPT
    );
    let mut job = Job::start(&mut machine.script("--gpus 3 --exclude 1", &ranks));
    let mut cards = [(); 6].map(|()| job.line());
    cards.sort();
    assert_eq!(cards, [0, 0, 2, 2, 3, 3].map(uuid));
    assert_eq!(machine.column("holder")[2]["pid"], job.child.id());
    assert!(job.end().success());
}

#[test]
fn shares_inside_a_job_divide_what_it_has_and_are_not_counted_twice() {
    for (outer, left) in [("", "76.0 GiB"), ("--memory 10GiB", "6.0 GiB")] {
        let machine = Machine::new(&[H100]);
        let inside = |script: &str| Outcome::of(&mut machine.script(outer, script));
        let run = r#""$GPU_SELECT" run"#;
        inside(&format!(
            "{run} --memory 4GiB -- {run} --memory 5GiB --wait -- true"
        ))
        .fails(NEVER, "4.0 GiB in all");

        let size = if outer.is_empty() { "77GiB" } else { "7GiB" };
        let first = format!("{run} --memory 4GiB -- sh -c 'echo; exec yes'");
        inside(&format!(
            "{first} | (read started; {run} --memory {size} -- true)"
        ))
        .fails(BUSY, &format!("its sharers leave {left}"));
    }
    let machine = Machine::new(&[H100]);
    let mut nested = machine.gpu_select("run --memory 10GiB --");
    nested.args([
        GPU_SELECT,
        "run",
        "--memory",
        "4GiB",
        "sh",
        "-c",
        Job::SCRIPT,
    ]);
    let mut job = Job::start(&mut nested);
    job.line();
    machine.set_tenants(&[(0, job.child.id(), 3)]);
    assert_room(&machine, 70);
}
