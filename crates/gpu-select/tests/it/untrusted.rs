//! What other users may leave in the lock folder.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, Mode};

use crate::support::*;
use crate::{BROKEN, BUSY};

fn make_fifo(path: &Path) {
    rustix::fs::mkfifoat(CWD, path, Mode::RWXU).unwrap();
}

/// Locks `path` as a process would that then never lets go.
fn seize(path: &Path) -> File {
    let file = File::options()
        .append(true)
        .create(true)
        .open(path)
        .unwrap();
    // SAFETY: `flock` holds only integers, for which zero is valid.
    let lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: the file is open, and the command reads one `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) };
    assert_eq!(status, 0);
    file
}

fn machine_with_folder(cards: &[Card]) -> Machine {
    let machine = Machine::new(cards);
    fs::create_dir(machine.locks()).unwrap();
    machine
}

#[test]
fn links_and_special_files_are_not_used_and_spoil_only_their_card() {
    let machine = machine_with_folder(&[H100; 6]);
    let [precious, absent] = ["precious", "absent"].map(|name| machine.path().join(name));
    fs::write(&precious, "thesis").unwrap();
    symlink(&precious, machine.lock_file(0)).unwrap();
    symlink(&absent, machine.lock_file(1)).unwrap();
    fs::hard_link(&precious, machine.lock_file(2)).unwrap();
    make_fifo(&machine.lock_file(3));
    fs::create_dir(machine.lock_file(4)).unwrap();
    make_fifo(&machine.locks().join("turn.lock"));
    make_fifo(&machine.locks().join("waiter-0.lock"));
    symlink(&precious, machine.locks().join("waiter-1.lock")).unwrap();

    let holder = machine.hold("");
    let mut waiter = machine.enqueue("");
    holder.end();
    assert_eq!(waiter.line(), uuid(5));
    for card in 0..5 {
        machine
            .run(&format!("--wait --only {card}"))
            .fails(BROKEN, "a link or a special file");
    }
    assert_eq!(fs::read_to_string(precious).unwrap(), "thesis");
    assert!(!absent.exists());
}

#[test]
fn a_link_in_place_of_the_folder_is_not_followed() {
    let mut machine = Machine::new(&[H100]);
    let elsewhere = machine.path().join("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    symlink(&elsewhere, machine.locks()).unwrap();
    machine.run("").fails(BROKEN, "symbolic link");
    machine.set_variable(
        "GPU_SELECT_LOCK_DIR",
        format!("{}/", machine.locks().display()),
    );
    machine.run("").fails(BROKEN, "symbolic link");
    assert_eq!(elsewhere.read_dir().unwrap().count(), 0);
}

#[test]
fn huge_and_garbled_records_are_held_by_an_unknown_process() {
    let machine = machine_with_folder(&[H100; 2]);
    fs::write(machine.lock_file(1), b"\xff\x1b[2J{{{").unwrap();
    let paths = [
        machine.lock_file(0),
        machine.lock_file(1),
        machine.locks().join("waiter-0.lock"),
    ];
    let seized = paths.map(|path| seize(&path));
    for file in [&seized[0], &seized[2]] {
        file.set_len(1 << 40).unwrap();
    }
    machine.run("").fails(
        BUSY,
        "GPU 0: locked by an unknown process; GPU 1: locked by an unknown",
    );
    drop(seized);
    // Another test's child may hold a copy of a descriptor until it starts its program.
    assert_eq!(machine.choice("--gpus 2 --wait"), uuids([0, 1]));
}

#[test]
fn the_text_of_holders_and_waiters_is_printed_as_text() {
    let mut machine = Machine::new(&[H100]);
    machine.set_variable(
        "USER",
        format!("eve\n\x1b]0;title\x07{}", "x".repeat(50_000)),
    );
    let _holder = machine.hold("--label \x1b[2J\u{202e}");
    let _waiter = machine.enqueue("--label \u{9b}31m");
    for shown in [&machine.table(""), machine.run("").stderr()] {
        assert!(
            shown.contains(r"eve\n\u{1b}]0;title") && shown.len() < 1500,
            "{shown}"
        );
        assert!(
            shown
                .chars()
                .all(|c| c.is_ascii_graphic() || c == ' ' || c == '\n'),
            "{shown:?}"
        );
    }
}

#[test]
fn a_process_that_stopped_in_its_turn_blocks_nobody_and_locks_still_exclude() {
    let machine = machine_with_folder(&[H100; 4]);
    let _turn = seize(&machine.locks().join("turn.lock"));
    let mut jobs = [(); 4].map(|()| machine.start(""));
    let mut cards = jobs.each_mut().map(Job::line);
    cards.sort();
    assert_eq!(cards, [0, 1, 2, 3].map(uuid));
}

#[test]
fn cancel_spares_a_process_whose_id_is_in_the_ticket_of_another() {
    let machine = Machine::new(&[H100]);
    let job = machine.hold("");
    let pid = job.child.id();
    let owner = serde_json::json!({"user": "one", "pid": pid, "label": "", "since": 0});
    let ticket = serde_json::json!({"owner": owner, "arrival": 1, "wanted": 1, "cards": []});
    let path = machine.locks().join("waiter-0.lock");
    fs::write(&path, ticket.to_string()).unwrap();
    let _place = seize(&path);
    Outcome::of(&mut machine.gpu_select(&format!("cancel {pid}"))).fails(2, "another container");
    assert!(job.end().success());
}

#[test]
fn sharers_that_choose_without_a_turn_never_reserve_more_than_a_card_has() {
    let machine = machine_with_folder(&[H100]);
    make_fifo(&machine.locks().join("turn.lock"));
    make_fifo(&machine.locks().join(format!("{}.share-0.lock", uuid(0))));
    let _jobs = [(); 12].map(|()| machine.start("--wait --memory 25GiB"));
    let count = |list: &serde_json::Value| list.as_array().unwrap().len();
    eventually(|| {
        let list = machine.list("");
        (count(&list["gpus"][0]["shares"]), count(&list["queue"])) == (3, 9)
    });
}
