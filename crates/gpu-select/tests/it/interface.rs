//! What scripts and readers rely on: the help, the keys of the JSON, and the manual's samples.

use std::path::Path;

use serde_json::Value;

use crate::support::*;

/// After a change that is meant, run this with `INSTA_UPDATE=always`.
#[test]
fn the_help_is_as_released() {
    let machine = Machine::new(&[]);
    let help =
        |name: &str| Outcome::of(&mut machine.gpu_select(&format!("{name} --help"))).success();
    let overview = help("");
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let pages = Vec::from_iter(names.filter(|&name| name != "help").map(help));
    insta::assert_snapshot!(
        "help",
        format!("{overview}\n---\n{}", pages.join("\n---\n"))
    );
}

#[test]
fn the_json_keys_are_as_released() {
    let machine = Machine::new(&[H100]);
    let _jobs = [machine.hold("--memory 1GiB"), machine.enqueue("")];
    let keys = |value: &Value| {
        let mut keys = Vec::from_iter(value.as_object().unwrap().keys().cloned());
        keys.sort();
        keys.join(" ")
    };
    let list = machine.list("");
    let gpu = &list["gpus"][0];
    assert_eq!(keys(&list), "gpus queue");
    assert_eq!(
        keys(gpu),
        "available capability free_bytes holder id load memory_load name peak_flops processes \
         rejection score shares terms total_bytes uuid"
    );
    assert_eq!(keys(&gpu["terms"][0]), "merit name weight");
    assert_eq!(
        keys(&gpu["shares"][0]),
        "label pid reserved_bytes since used_bytes user"
    );
    assert_eq!(keys(&gpu["holder"]), "label pid since user");
    assert_eq!(
        keys(&list["queue"][0]),
        "label memory_bytes pid since stopped user wanted"
    );
}

#[test]
fn the_samples_in_the_manual_run() {
    let machine = Machine::new(&[H100; 2]);
    for page in ["README.md", "../../docs/gpu-select.md"] {
        let text =
            std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
        let samples = Vec::from_iter(
            text.lines()
                .filter_map(|line| line.strip_prefix("$ gpu-select ")),
        );
        assert!(!samples.is_empty(), "{page}");
        for sample in samples {
            let arguments = sample.replace("python train.py", "printenv CUDA_VISIBLE_DEVICES");
            if sample.starts_with("each") {
                std::fs::write(machine.path().join("sweep.txt"), "true").unwrap();
                Outcome::of(&mut machine.gpu_select(sample)).fails(0, "1 of 1 succeeded");
                continue;
            }
            let printed = Outcome::of(&mut machine.gpu_select(&arguments)).success();
            assert!(
                printed.contains("H100") || printed.contains(&uuid(0)),
                "{sample}: {printed}"
            );
        }
    }
}
