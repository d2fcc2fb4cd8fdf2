//! The order in which waiters are served.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;
use crate::{BUSY, MISUSE};

#[test]
fn waiters_are_served_in_order_of_arrival() {
    let machine = Machine::new(&[H100]);
    let mut holder = machine.hold("");
    let quitter = machine.enqueue("");
    let mut waiters = vec![machine.enqueue(""), machine.enqueue("")];
    // The next to come reuses the first file of the queue, and must not inherit its place.
    drop(quitter);
    waiters.extend([machine.enqueue(""), machine.enqueue("")]);
    let queue = machine.list("")["queue"].take();
    for (place, mut next) in waiters.into_iter().enumerate() {
        assert_eq!(queue[place]["pid"], next.child.id());
        holder.end();
        assert_eq!(next.line(), uuid(0));
        holder = next;
    }
    assert_eq!(machine.list("")["queue"], json!([]));
}

#[test]
fn a_request_for_four_is_not_starved_by_requests_for_one() {
    let machine = Machine::new(&[H100; 4]);
    let holders = [(); 4].map(|()| machine.hold(""));
    let mut large = machine.enqueue("--gpus 4");
    let mut small = Vec::new();
    for holder in holders {
        small.push(machine.enqueue(""));
        holder.end();
        machine.run("").fails(BUSY, "0 of 4 free");
    }
    assert_eq!(large.line(), uuids(0..4));
    large.end();
    small.iter_mut().for_each(|job| _ = job.line());
}

#[test]
fn a_waiter_keeps_its_claim_while_the_memory_of_the_last_job_drains() {
    let machine = Machine::new(&[BUSY_H100]);
    let holder = machine.hold("");
    let mut waiter = machine.enqueue("--min-free 20G");
    holder.end();
    assert!(waiter.message().contains("1.0 GiB free"));
    machine.run("").fails(BUSY, "ahead in the queue");
    machine.set_cards(&[H100]);
    assert_eq!(waiter.line(), uuid(0));
}

#[test]
fn a_waiter_does_not_block_cards_that_it_cannot_use() {
    let machine = Machine::new(&[H100, RTX_3090, BUSY_H100]);
    let _holder = machine.hold("--only 0");
    let _waiters = [
        machine.enqueue("--min-free 40G"),
        machine.enqueue("--only 0"),
    ];
    assert_eq!(machine.choice("--gpus 2"), uuids([1, 2]));
}

#[test]
fn a_waiter_that_is_held_up_from_outside_blocks_nobody_and_is_served_later() {
    let machine = Machine::new(&[H100, BUSY_H100]);
    let mut waiter = machine.enqueue("--gpus 2 --idle");
    assert_eq!(machine.choice("--idle"), uuid(0));
    machine.set_cards(&[H100; 2]);
    assert_eq!(waiter.line(), uuids([0, 1]));
}

#[test]
fn a_dead_waiter_does_not_block_the_queue() {
    let machine = Machine::new(&[H100; 2]);
    let _holder = machine.hold("");
    let waiter = machine.enqueue("--gpus 2");
    machine.run("").fails(BUSY, "ahead in the queue");
    waiter.signal(Signal::KILL);
    waiter.end();
    assert_eq!(machine.choice(""), uuid(1));
}

#[test]
fn a_stopped_waiter_is_passed_and_keeps_its_place() {
    let machine = Machine::new(&[H100]);
    let holder = machine.hold("");
    let mut stopped = machine.enqueue("");
    let mut second = machine.enqueue("");
    let _third = machine.enqueue("");
    stopped.signal(Signal::STOP);
    holder.end();
    second.line();
    assert_eq!(machine.list("")["queue"][0]["stopped"], true);
    stopped.signal(Signal::CONT);
    eventually(|| machine.list("")["queue"][0]["stopped"] == false);
    second.end();
    assert_eq!(stopped.line(), uuid(0));
}

#[test]
fn a_timeout_gives_up_and_says_what_for() {
    let machine = Machine::new(&[H100]);
    let _holder = machine.hold("--label training");
    let started = std::time::Instant::now();
    let outcome = machine.run("--wait --timeout 300ms");
    assert!(started.elapsed().as_millis() >= 300);
    outcome.fails(
        BUSY,
        "waiting: 1 GPU wanted, 0 of 1 free; GPU 0: locked by one (pid ",
    );
    outcome.fails(BUSY, "training)\ngpu-select: gave up after 300ms");
    assert_eq!(outcome.stderr().lines().count(), 2);
    assert_eq!(
        machine
            .run("--quiet --timeout 0.1")
            .fails(BUSY, "gave up")
            .stderr()
            .lines()
            .count(),
        1
    );
}

#[test]
fn cancel_ends_a_waiter_even_a_stopped_one_and_nothing_else() {
    let machine = Machine::new(&[H100]);
    let cancel = |pid: u32| Outcome::of(&mut machine.gpu_select(&format!("cancel {pid}")));
    cancel(0).fails(MISUSE, "not in the queue");
    let holder = machine.hold("");
    let [waiter, stopped, mut last] = [(); 3].map(|()| machine.enqueue(""));
    stopped.signal(Signal::STOP);
    cancel(holder.child.id()).fails(MISUSE, "not in the queue");
    for job in [waiter, stopped] {
        cancel(job.child.id()).success();
        assert_eq!(job.end().signal(), Some(libc::SIGTERM));
    }
    assert_eq!(machine.list("")["queue"][0]["pid"], last.child.id());
    assert!(holder.end().success());
    assert_eq!(last.line(), uuid(0));
}
