//! What is learnt from cards and drivers of all kinds.

use serde_json::{Value, json};

use crate::support::*;
use crate::{BROKEN, BUSY, NEVER};

#[test]
fn processes_that_do_not_resolve_still_count() {
    let machine = Machine::new(&[
        Card {
            processes: 2,
            ..H100
        },
        H100,
    ]);
    assert_eq!(machine.column("processes"), json!([2, 0]));
    assert_eq!(machine.choice(""), uuid(1));
    machine.run("--idle --only 0").fails(BUSY, "not idle");
}

#[test]
fn a_card_in_use_is_busy_even_if_no_process_is_listed() {
    let machine = Machine::new(&[
        Card { load: 60, ..H100 },
        Card {
            free_gib: 70,
            ..H100
        },
    ]);
    machine
        .run("--idle")
        .fails(BUSY, "GPU 0: not idle; GPU 1: not idle");
}

#[test]
fn a_process_list_that_grows_while_it_is_read_is_read_again() {
    let machine = Machine::new(&[Card {
        processes: 1,
        list_grows: true,
        ..H100
    }]);
    assert_eq!(machine.column("processes"), json!([21]));
}

#[test]
fn unified_memory_is_usable_and_unknown() {
    let machine = Machine::new(&[Card {
        total_gib: UNKNOWN,
        ..H100
    }]);
    assert_eq!(machine.choice(""), uuid(0));
    assert_eq!(machine.column("free_bytes"), json!([null]));
    assert!(machine.table("").contains("NVIDIA H100  unknown"));
}

#[test]
fn pages_that_no_process_has_are_free_on_a_card_that_is_a_numa_node() {
    let full = Card {
        free_gib: 30,
        ..H100
    };
    let gh200 = Card {
        name: "NVIDIA GH200 480GB",
        ..full
    };
    let machine = Machine::new(&[full, gh200, Card { load: 100, ..gh200 }]);
    // The older NVML cannot say which cards are nodes.
    for api in [2, 3] {
        machine.set_process_api(api);
        assert_eq!(
            machine.column("free_bytes"),
            json!([30_u64 << 30, 80_u64 << 30, 30_u64 << 30])
        );
        for options in ["--idle", "--min-free 70GiB", "--memory 70GiB"] {
            assert_eq!(machine.choice(options), uuid(1));
        }
    }
    machine.set_tenants(&[(1, std::process::id(), 20)]);
    machine.run("--memory 70GiB").fails(BUSY, "60.0 GiB");
}

#[test]
fn a_lost_card_is_left_out_with_the_reason() {
    for lost in [
        Card {
            handle_status: GPU_IS_LOST,
            ..H100
        },
        Card {
            query_status: GPU_IS_LOST,
            ..H100
        },
    ] {
        let machine = Machine::new(&[H100, lost, H100, H100]);
        assert_eq!(machine.choice("--gpus 3"), uuids([0, 2, 3]));
        assert!(
            machine.column("rejection")[1]
                .as_str()
                .unwrap()
                .contains("fallen off the bus")
        );
        machine
            .run("--gpus 4 --wait")
            .fails(BROKEN, "GPU 1: faulty");
    }
}

#[test]
fn a_card_that_is_lost_during_the_wait_is_not_handed_out() {
    let machine = Machine::new(&[H100]);
    let holder = machine.hold("");
    let waiter = machine.enqueue("");
    machine.set_cards(&[Card {
        query_status: GPU_IS_LOST,
        ..H100
    }]);
    holder.end();
    assert_eq!(waiter.end().code(), Some(BROKEN));
}

#[test]
fn a_version_mismatch_is_named() {
    let machine = Machine::new(&[]);
    machine.run("--wait").fails(NEVER, "no GPU");
    write_cards(machine.path(), 18, &[H100]);
    machine
        .run("--wait")
        .fails(BROKEN, "driver/library version mismatch");
}

#[test]
fn an_old_driver_is_never_read_as_having_no_processes() {
    let machine = Machine::new(&[Card {
        processes: 3,
        ..H100
    }]);
    for version in [2, 1] {
        machine.set_process_api(version);
        assert_eq!(machine.column("processes"), json!([3]));
        assert_eq!(machine.column("free_bytes"), json!([80u64 << 30]));
    }
    machine.set_process_api(0);
    assert_eq!(machine.column("processes"), json!([null]));
    machine
        .run("--idle --wait")
        .fails(NEVER, "cannot list processes");
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn eight_cards_at_full_load_all_read_full() {
    let listed = Machine::new(&[BUSY_H100; 8]).list("--sample 400ms");
    let loads: Vec<_> = listed["gpus"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gpu| &gpu["load"])
        .collect();
    assert_eq!(loads, [&json!(100.0); 8]);
}

#[test]
fn forty_cards_with_odd_ones_among_them() {
    let mut cards = [H100; 40];
    cards[33].major = 99;
    cards[34].major = UNKNOWN;
    cards[39].mode = 2;
    let machine = Machine::new(&cards);
    assert_eq!(machine.choice("--gpus all"), uuids(0..39));
    assert_eq!(
        machine.choice("--gpus all --min-capability 9.0"),
        uuids((0..39).filter(|&card| card != 34))
    );
    machine
        .run("--only 34 --min-capability 9.0")
        .fails(NEVER, "capability cannot be checked");
    assert_eq!(machine.choice("--only 37,38 --exclude 37"), uuid(38));
    assert_eq!(machine.choice("--gpus 20"), uuids(0..20));
    assert_eq!(machine.column("capability")[34], Value::Null);
    assert_eq!(
        machine.column("rejection")[39],
        "its compute mode is prohibited"
    );
}

#[test]
fn without_nvml_the_driver_reports_and_the_locks_are_the_same() {
    let mut machine = Machine::new(&[RTX_3090, H100, Card { mode: 2, ..H100 }]);
    let holder = machine.hold("--only 1");
    machine.remove_nvml();
    assert_eq!(machine.column("uuid"), json!([uuid(1), uuid(2), uuid(0)]));
    assert_eq!(machine.column("free_bytes"), json!([null, null, null]));
    assert_eq!(machine.choice(""), uuid(0));
    holder.end();
    assert_eq!(machine.choice(""), uuid(1));
    assert_eq!(machine.choice("--export index"), "1");
    machine
        .run("--min-free 30GiB --gpus 2")
        .fails(NEVER, "24.0 GiB in all");
    machine.see("2");
    assert_eq!(machine.choice(""), uuid(0));
    machine.see("");
    machine.run("--wait").fails(NEVER, "leaves none visible");
}

#[test]
fn the_driver_also_stands_in_for_an_nvml_that_does_not_start() {
    const BLOCKED_BY_THE_SYSTEM: u32 = 17;
    let machine = Machine::new(&[]);
    write_cards(machine.path(), BLOCKED_BY_THE_SYSTEM, &[]);
    machine.run("").fails(BROKEN, "cannot start NVML");
    write_cards(machine.path(), BLOCKED_BY_THE_SYSTEM, &[H100]);
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn an_exclusive_card_is_open_to_all_through_an_mps_server() {
    let mut machine = Machine::new(&[Card {
        mode: 3,
        processes: 1,
        ..H100
    }]);
    machine.set_variable("FAKE_PROCESS_NAME", "python");
    machine.run("").fails(BUSY, "exclusive mode");
    machine.set_variable("FAKE_PROCESS_NAME", "/usr/bin/nvidia-cuda-mps-server");
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn unified_memory_is_checked_against_the_systems() {
    let machine = Machine::new(&[Card {
        total_gib: UNKNOWN,
        ..H100
    }]);
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let total_kib: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    for _ in ["with NVML", "without it"] {
        for filter in ["--min-free", "--memory"] {
            assert_eq!(machine.choice(&format!("{filter} 1MiB")), uuid(0));
            machine
                .run(&format!("{filter} {total_kib}KiB"))
                .fails(BUSY, " free, ");
        }
        machine.remove_nvml();
    }
}

#[test]
fn without_nvml_free_memory_is_asked_of_the_driver_or_said_to_be_unknown() {
    let full = Card {
        free_gib: 0,
        ..H100
    };
    let mut machine = Machine::new(&[BUSY_H100, full]);
    machine.remove_nvml();
    let mut waiter = machine.start("--wait --min-free 20GiB");
    let message = waiter.message();
    assert!(
        message.contains("GPU 0: 1.0 GiB free, 20.0 GiB needed; GPU 1: 0 B free"),
        "{message}"
    );
    machine.set_cards(&[BUSY_H100, H100]);
    assert_eq!(waiter.line(), uuid(1));
    waiter.end();

    machine.set_variable("FAKE_NO_CONTEXT", "1");
    machine
        .run("--wait --min-free 20GiB")
        .fails(NEVER, "free memory cannot be checked");
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn nvml_is_found_wherever_the_driver_is() {
    let machine = Machine::new(&[BUSY_H100]);
    let links = machine.path().join("links");
    std::fs::create_dir(&links).unwrap();
    std::os::unix::fs::symlink("../libcuda.so.1", links.join("libcuda.so.1")).unwrap();
    for folder in [machine.path(), &links] {
        let mut list = machine.gpu_select("list --json");
        list.current_dir(&links)
            .env_remove("LD_LIBRARY_PATH")
            .env("GPU_DEVICE_LIBRARY_PATH", folder);
        let listed: Value = Outcome::of(&mut list).success().parse().unwrap();
        // On a machine with a GPU, the real NVML comes before the one beside the double's driver.
        let gpu = &listed["gpus"][0];
        assert!(
            gpu["load"] == 100.0 || (gpu["uuid"] != uuid(0) && folder == links),
            "{gpu}"
        );
    }
    assert!(!machine.driver_was_started());
}
