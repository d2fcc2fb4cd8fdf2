//! Many processes, few cards and a killer. All append to one log, which is judged afterwards.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpu_select::{Selector, Wait};
use serde_json::json;

use crate::support::*;
use crate::{inside_machine, this_test};

const PROCESSES: usize = 64;
const ACQUISITIONS: usize = 2000;
const KILL_EVERY: usize = 20;
/// Later requests pass a waiter only on cards that it does not need, while it is asleep.
const MOST_OVERTAKERS: usize = 4 * PROCESSES;

fn note(folder: &Path, event: &str, pid: u32, cards: &str) {
    let mut log = File::options()
        .append(true)
        .create(true)
        .open(folder.join("log"))
        .unwrap();
    log.write_all(format!("{event} {pid} {cards}\n").as_bytes())
        .unwrap();
}

fn contend(folder: &Path) {
    let pid = std::process::id();
    let count = std::env::var("COUNT").unwrap().parse::<usize>().unwrap();
    let share = std::env::var("SHARE").unwrap();
    let mut selector = Selector::new().count(count).wait(Wait::For(4 * PATIENCE));
    if let Ok(gib) = share.parse::<u64>() {
        selector = selector.memory(gib << 30);
    }
    // The folder also goes away if the test fails.
    while folder.exists() && !folder.join("stop").exists() {
        note(folder, "ask", pid, &share);
        let mut queued = false;
        let selection = selector.select_with_progress(|_| {
            if !std::mem::replace(&mut queued, true) {
                note(folder, "queue", pid, "");
            }
        });
        let selection = selection.unwrap();
        assert_eq!(selection.gpus().len(), count);
        let cards: Vec<_> = selection
            .gpus()
            .iter()
            .map(|gpu| gpu.id().to_string())
            .collect();
        note(folder, "take", pid, &cards.join(" "));
        std::thread::sleep(Duration::from_millis(15));
        note(folder, "free", pid, &cards.join(" "));
    }
}

#[test]
fn sixty_four_processes_take_eight_cards_whole_and_in_shares_under_sigkill() {
    if let Some(folder) = inside_machine() {
        return contend(&folder);
    }
    let machine = Machine::new(&[H100; 8]);
    let read_log = || fs::read_to_string(machine.path().join("log")).unwrap_or_default();
    let start = |seat: usize| {
        let count = ["4", "2", "2"].get(seat % 16).unwrap_or(&"1");
        let share = ["whole", "whole", "12", "30", "55"][seat % 5];
        this_test(&machine)
            .env("COUNT", count)
            .env("SHARE", share)
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut workers: Vec<_> = (0..PROCESSES).map(start).collect();
    let (mut kills, mut random, started) = (0, 5u64, Instant::now());
    loop {
        let log = read_log();
        let taken = log.matches("take").count();
        if taken >= ACQUISITIONS {
            break;
        }
        assert!(started.elapsed() < 10 * PATIENCE, "stuck after {taken}");
        if kills < taken / KILL_EVERY {
            random = random
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            // Few are holders at any moment, so every other kill aims at the latest one.
            let latest = log
                .rsplit("take ")
                .next()
                .and_then(|rest| rest.split(' ').next());
            let holder = workers
                .iter()
                .position(|worker| Some(&*worker.id().to_string()) == latest);
            let seat = holder
                .filter(|_| kills % 2 == 0)
                .unwrap_or((random >> 33) as usize % PROCESSES);
            assert_eq!(workers[seat].try_wait().unwrap(), None);
            note(machine.path(), "kill", workers[seat].id(), "");
            workers[seat].kill().unwrap();
            workers[seat].wait().unwrap();
            workers[seat] = start(seat);
            kills += 1;
        }
        std::thread::sleep(Duration::from_millis(30));
    }
    fs::write(machine.path().join("stop"), "").unwrap();
    for mut worker in workers {
        assert!(worker.wait().unwrap().success());
    }

    let audit = audit(&read_log());
    println!("{kills} killed; {audit:?}");
    assert!(0 < audit.killed_holding && audit.killed_holding < kills);
    assert!(audit.most_sharers > 1);
    let overtakers = audit.most_overtakers;
    assert!(
        overtakers <= MOST_OVERTAKERS,
        "a waiter was overtaken {overtakers} times"
    );
    assert_eq!(machine.list("")["queue"], json!([]));
    assert_eq!(machine.choice("--gpus 8"), uuids(0..8));
}

#[derive(Debug, Default)]
struct Audit {
    killed_holding: usize,
    most_sharers: usize,
    /// The most requests that were made after one had queued and were served before it.
    most_overtakers: usize,
}

/// Asserts that no card ever had more reserved than it has, and so no sharer beside a whole holder.
fn audit(log: &str) -> Audit {
    const CARD_GIB: i64 = H100.total_gib;
    let mut audit = Audit::default();
    let mut holders: HashMap<&str, HashSet<&str>> = HashMap::new();
    let mut killed = HashSet::new();
    // Each process's latest request: when it was made, and for how many GiB.
    let mut asked: HashMap<&str, (usize, i64)> = HashMap::new();
    let mut queued: HashMap<&str, (usize, usize)> = HashMap::new();
    for (now, line) in log.lines().enumerate() {
        let words: Vec<_> = line.split_whitespace().collect();
        let (event, pid, rest) = (words[0], words[1], &words[2..]);
        match event {
            // The kill is logged before it is sent, so its victim may still write a few lines.
            "free" | "queue" if killed.contains(pid) => {}
            "ask" => _ = asked.insert(pid, (now, rest[0].parse().unwrap_or(CARD_GIB))),
            "queue" => _ = queued.insert(pid, (now, 0)),
            "kill" => {
                killed.insert(pid);
                queued.remove(pid);
                let cards = holders.values_mut().filter_map(|pids| pids.take(pid));
                audit.killed_holding += usize::from(cards.count() > 0);
            }
            "free" => {
                (rest.iter()).for_each(|card| assert!(holders.get_mut(card).unwrap().remove(pid)))
            }
            _ => {
                for card in rest {
                    let pids = holders.entry(card).or_default();
                    pids.insert(pid);
                    let reserved: i64 = pids.iter().map(|pid| asked[pid].1).sum();
                    assert!(
                        reserved <= CARD_GIB,
                        "line {now}: {pids:?} overfill card {card}"
                    );
                    audit.most_sharers = audit.most_sharers.max(pids.len());
                    pids.retain(|pid| !killed.contains(pid));
                }
                queued.remove(pid);
                for (since, overtakers) in queued.values_mut() {
                    *overtakers += usize::from(*since < asked[pid].0);
                    audit.most_overtakers = audit.most_overtakers.max(*overtakers);
                }
            }
        }
    }
    audit
}
