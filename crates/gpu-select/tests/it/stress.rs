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
    let selector = Selector::new().count(count).wait(Wait::For(4 * PATIENCE));
    // The folder also goes away if the test fails.
    while folder.exists() && !folder.join("stop").exists() {
        note(folder, "ask", pid, "");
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
fn sixty_four_processes_share_eight_cards_under_sigkill() {
    if let Some(folder) = inside_machine() {
        return contend(&folder);
    }
    let machine = Machine::new(&[H100; 8]);
    let read_log = || fs::read_to_string(machine.path().join("log")).unwrap_or_default();
    let start = |seat: usize| {
        let count = ["4", "2", "2"].get(seat % 16).unwrap_or(&"1");
        this_test(&machine)
            .env("COUNT", count)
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

    let (killed_holding, overtakers) = audit(&read_log());
    println!("{kills} killed, {killed_holding} holding; overtaken at most {overtakers} times");
    assert!(0 < killed_holding && killed_holding < kills);
    assert!(
        overtakers <= MOST_OVERTAKERS,
        "a waiter was overtaken {overtakers} times"
    );
    assert_eq!(machine.list("")["queue"], json!([]));
    assert_eq!(machine.choice("--gpus 8"), uuids(0..8));
}

/// Asserts that no card ever had two holders. Returns how many died holding cards, and the most
/// requests that were made after one had queued and were served before it.
fn audit(log: &str) -> (usize, usize) {
    let mut holders: HashMap<&str, &str> = HashMap::new();
    let (mut doomed, mut died_holding) = (HashSet::new(), HashSet::new());
    let mut asked_at = HashMap::new();
    let mut queued: HashMap<&str, (usize, usize)> = HashMap::new();
    let mut most_overtakers = 0;
    for (now, line) in log.lines().enumerate() {
        let words: Vec<_> = line.split_whitespace().collect();
        let (event, pid, cards) = (words[0], words[1], &words[2..]);
        match event {
            "ask" => _ = asked_at.insert(pid, now),
            "queue" => _ = queued.insert(pid, (now, 0)),
            "kill" => _ = doomed.insert(pid),
            "free" => cards
                .iter()
                .for_each(|card| assert_eq!(holders.remove(card), Some(pid))),
            _ => {
                for earlier in cards.iter().filter_map(|card| holders.insert(card, pid)) {
                    assert!(
                        doomed.contains(earlier),
                        "line {now}: {earlier} and {pid} share a card"
                    );
                    died_holding.insert(earlier);
                }
                queued.retain(|waiter, _| *waiter != pid && !doomed.contains(waiter));
                for (since, overtakers) in queued.values_mut() {
                    *overtakers += usize::from(*since < asked_at[pid]);
                    most_overtakers = most_overtakers.max(*overtakers);
                }
            }
        }
    }
    (died_holding.len(), most_overtakers)
}
