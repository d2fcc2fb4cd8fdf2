//! `CUDA_VISIBLE_DEVICES`, inherited and exported.

use serde_json::json;

use crate::support::*;
use crate::{MISUSE, NEVER};

const SHOW_BOTH: &str = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER";

#[test]
fn the_job_runs_on_the_locked_card_when_the_orders_differ() {
    let mut machine = Machine::new(&[RTX_3090, H100]);
    machine.see("0");
    let mut job = machine.start("");
    assert_eq!(job.line(), uuid(1));
    assert_eq!(machine.list("")["gpus"][1]["holder"]["pid"], job.child.id());
    drop(job);
    assert_eq!(machine.choice("--only cuda:0"), uuid(1));
    machine.set_variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    assert_eq!(machine.choice(""), uuid(0));
}

#[test]
fn the_driver_is_started_only_for_integers_on_mixed_cards() {
    let mut machine = Machine::new(&[H100; 2]);
    machine.see("1");
    assert_eq!(machine.choice("--only cuda:0"), uuid(1));
    machine.set_cards(&[RTX_3090, H100]);
    machine.see(uuid(0));
    assert_eq!(machine.choice("--export index"), "0");
    assert!(!machine.driver_was_started());
    machine.see("1");
    assert_eq!(machine.choice(""), uuid(0));
    assert!(machine.driver_was_started());
}

#[test]
fn export_index_gives_indices_in_pci_order() {
    let machine = Machine::new(&[RTX_3090, BUSY_H100, H100]);
    let show = |options| Outcome::of(&mut machine.script(options, SHOW_BOTH)).success();
    assert_eq!(show("--gpus 2 --export index"), "2,0 PCI_BUS_ID");
    assert_eq!(show("--gpus 2"), uuids([2, 0]));
    machine.set_cards(&[
        Card {
            bus: Some(9),
            ..H100
        },
        RTX_3090,
    ]);
    assert_eq!(show("--export index"), "1 PCI_BUS_ID");
}

#[test]
fn an_index_is_never_guessed() {
    let machine = Machine::new(&[
        Card {
            handle_status: GPU_IS_LOST,
            ..H100
        },
        H100,
    ]);
    machine
        .run("--export index")
        .fails(MISUSE, "export UUIDs instead");
    // A card behind a device cgroup is not counted by CUDA.
    machine.set_cards(&[
        Card {
            handle_status: 4,
            ..H100
        },
        H100,
    ]);
    assert_eq!(machine.choice("--export index"), "0");
}

#[test]
fn the_inherited_list_bounds_the_choice() {
    let mut machine = Machine::new(&[H100; 4]);
    for (inherited, visible) in [
        (&*uuid(3), &[3][..]),
        ("GPU-02c", &[2]),
        ("2, 0", &[0, 2]),
        ("0,2,-1,1", &[0, 2]),
        ("GPU-01,GPU-0,GPU-03", &[1]),
    ] {
        machine.see(inherited);
        assert_eq!(
            machine.choice("--gpus all"),
            uuids(visible.to_vec()),
            "{inherited}"
        );
    }
    machine
        .run("--only 3 --wait")
        .fails(NEVER, "GPU 3: hidden by CUDA_VISIBLE_DEVICES");
}

#[test]
fn mig_instances_are_candidates() {
    let instance = |slot, gib| Card {
        instance_of: Some((0, slot)),
        total_gib: gib,
        free_gib: gib,
        load: UNKNOWN,
        cores: 2048,
        ..H100
    };
    let divided = Card { mig: true, ..H100 };
    let mut machine = Machine::new(&[divided, divided, RTX_3090, instance(0, 10), instance(4, 40)]);
    assert_eq!(machine.column("id"), json!(["0:0", "0:4", "1", "2"]));
    assert_eq!(
        machine.column("rejection"),
        json!([null, null, "in MIG mode with no instance", null])
    );
    assert_eq!(machine.choice("--min-free 30G"), mig_uuid(4));
    assert_eq!(machine.choice("--only 0:0"), mig_uuid(3));
    assert_eq!(
        machine.choice("--gpus 2"),
        format!("{},{}", mig_uuid(4), mig_uuid(3))
    );
    machine.run("--gpus 3").fails(NEVER, "cannot be mixed");
    machine.run("--export index").fails(MISUSE, "MIG");
    for name in [mig_uuid(3), format!("MIG-{}/1/0", uuid(0))] {
        machine.see(name);
        assert_eq!(machine.choice(""), mig_uuid(3));
    }
    let _neighbour = machine.hold("");
    machine.see(uuid(0));
    assert_eq!(machine.choice(""), mig_uuid(4));
}

#[test]
fn no_visible_gpu_fails_at_once_even_when_told_to_wait() {
    for cards in [[H100; 3], [H100, RTX_3090, H100]] {
        let mut machine = Machine::new(&cards);
        for inherited in ["", "-1", "0,1,1"] {
            machine.see(inherited);
            for options in ["--wait", "--wait --only cuda:0"] {
                machine
                    .run(options)
                    .fails(NEVER, &format!("CUDA_VISIBLE_DEVICES is {inherited:?}"));
            }
        }
    }
}

#[test]
fn the_two_numberings_are_told_apart() {
    let mut machine = Machine::new(&[H100; 4]);
    machine.see("3,1");
    let why = |id| {
        machine
            .run(&format!("--verbose --only {id}"))
            .stderr()
            .to_owned()
    };
    assert!(why("cuda:0").contains("asked for; cuda:0 is GPU 3 in nvidia-smi; GPU 3:"));
    for id in ["cuda:1", "1"] {
        assert!(why(id).contains("asked for; GPU 1:"), "{id}");
    }
    machine
        .run("--only cuda:3")
        .fails(MISUSE, "CUDA shows 2 GPUs");
    // In `gradwire` and elsewhere, that option takes CUDA's index.
    machine.run("--device 1").fails(MISUSE, "--device");
}
