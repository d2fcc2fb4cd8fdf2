//! Scores, filters and groups.

use crate::support::*;
use crate::{BUSY, MISUSE, NEVER};

#[test]
fn an_idle_card_beats_a_fast_one_that_is_full_and_busy() {
    let machine = Machine::new(&[BUSY_H100, RTX_3090]);
    assert_eq!(machine.choice(""), uuid(1));
    assert_eq!(machine.choice("--prefer speed"), uuid(1));
    assert_eq!(machine.choice("--policy peak-flops"), uuid(0));
}

#[test]
fn much_free_memory_beats_a_small_empty_card() {
    let small = Card {
        total_gib: 8,
        free_gib: 8,
        ..H100
    };
    let machine = Machine::new(&[
        small,
        Card {
            free_gib: 70,
            processes: 1,
            ..H100
        },
    ]);
    assert_eq!(machine.choice(""), uuid(1));
    assert_eq!(machine.choice("--policy free-share"), uuid(0));
    assert_eq!(machine.choice("--prefer no-sharing"), uuid(0));
}

#[test]
fn all_or_nothing_and_the_impossible_fails_at_once() {
    let machine = Machine::new(&[H100; 4]);
    let _holder = machine.hold("--gpus 2");
    machine
        .run("--gpus 3")
        .fails(BUSY, "3 GPUs wanted, 2 of 4 free");
    machine.run("--gpus all").fails(BUSY, "4 GPUs wanted");
    assert_eq!(machine.choice("--gpus 2"), uuids([2, 3]));
    machine
        .run("--gpus 5 --wait")
        .fails(NEVER, "5 GPUs wanted, 4 of 4 suitable");
    machine
        .run("--min-free 81GiB --wait")
        .fails(NEVER, "80.0 GiB in all, 81.0 GiB needed");
}

#[test]
fn each_filter_gives_its_reason() {
    let exclusive = Card {
        mode: 3,
        processes: 1,
        ..H100
    };
    let cards = [
        H100,
        H100,
        RTX_3090,
        BUSY_H100,
        Card { load: 50, ..H100 },
        exclusive,
        H100,
    ];
    let machine = Machine::new(&cards);
    let filters = "--only 1,2,3,4,5,GPU-06 --exclude 1 --min-capability 9 --min-free 2GiB --idle";
    let listed = machine.list(filters);
    let reasons: Vec<_> = listed["gpus"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gpu| gpu["rejection"].as_str())
        .collect();
    let expected = [
        Some("not among the GPUs asked for"),
        Some("excluded"),
        Some("capability 8.0, 9.0 needed"),
        Some("1.0 GiB free, 2.0 GiB needed"),
        Some("not idle"),
        Some("in exclusive mode and in use"),
        None,
    ];
    assert_eq!(reasons, expected);
    assert_eq!(machine.choice(filters), uuid(6));
}

#[test]
fn a_name_that_fits_no_single_card_is_a_mistake() {
    let machine = Machine::new(&[H100; 2]);
    for options in [
        "--only 2",
        "--only GPU-0",
        "--exclude 7",
        "--only cuda:2",
        "--only 0:1",
    ] {
        machine.run(options).fails(MISUSE, "names no single GPU");
    }
    machine.run("--only gpu:01").fails(MISUSE, "names no GPU");
}

#[test]
fn several_cards_are_joined_by_nvlink_or_else_close_on_pcie() {
    let card = |nvlink_island, pcie_switch| Card {
        nvlink_island,
        pcie_switch,
        ..H100
    };
    let machine = Machine::new(&[card(0, 1), card(0, 2), card(1, 3), card(0, 2), card(1, 4)]);
    assert_eq!(machine.choice("--gpus 2"), uuids([2, 4]));
    let _holder = machine.hold("--only 4");
    assert_eq!(machine.choice("--gpus 2"), uuids([1, 3]));
}

#[test]
fn a_preference_that_the_policy_would_ignore_is_a_mistake() {
    Machine::new(&[H100])
        .run("--policy peak-flops --prefer memory")
        .fails(MISUSE, "only the balanced policy");
}
