//! How soon a freed GPU reaches a waiter, and what waiting costs, on a double of NVML with eight cards.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use rustix::process::Signal;
use support::*;

const ROUNDS: u64 = 51;
const WATCHED: Duration = Duration::from_secs(5);

fn main() {
    let machine = Machine::new(&[H100; 8]);
    println!(
        "{:<44}{:>10}{:>10}",
        "from the holder's end to the next job's start", "median ms", "worst ms"
    );
    let mut holders = Vec::from_iter((0..7).map(|_| machine.hold("")));
    hand_over(&machine, "it exits", |holder| {
        drop(holder.child.stdin.take())
    });
    hand_over(&machine, "it is killed", |holder| {
        holder.signal(Signal::KILL)
    });

    println!("\n{:<44}{:>10}", "one waiter's share of a core", "percent");
    holders.push(machine.hold(""));
    cost("all cards locked", &machine.enqueue(""));
    holders.truncate(5);
    let queue = Vec::from_iter((0..64).map(|_| machine.enqueue("--gpus 4")));
    cost("last of 64, three cards reserved for the first", &queue[63]);
    drop((queue, holders));
    machine.set_cards(&[BUSY_H100; 8]);
    cost(
        "all cards unlocked and too full",
        &machine.enqueue("--min-free 20GiB"),
    );
}

fn hand_over(machine: &Machine, how: &str, end: impl Fn(&mut Job)) {
    let mut holder = machine.hold("");
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        let mut waiter = machine.enqueue("");
        // Meet the waiter at every point of its polling cycle.
        std::thread::sleep(Duration::from_millis(round));
        let ended = Instant::now();
        end(&mut holder);
        assert_eq!(waiter.line(), uuid(7));
        times.push(ended.elapsed().as_secs_f64() * 1e3);
        holder = waiter;
    }
    times.sort_by(f64::total_cmp);
    println!(
        "{how:<44}{:>10.1}{:>10.1}",
        times[times.len() / 2],
        times[times.len() - 1]
    );
}

fn cost(situation: &str, waiter: &Job) {
    let cpu_time = || {
        let stat =
            std::fs::read_to_string(format!("/proc/{}/schedstat", waiter.child.id())).unwrap();
        Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())
    };
    let before = cpu_time();
    std::thread::sleep(WATCHED);
    let used = cpu_time() - before;
    assert!(!used.is_zero(), "the waiter has ended");
    println!(
        "{situation:<44}{:>10.2}",
        100.0 * used.div_duration_f64(WATCHED)
    );
}
