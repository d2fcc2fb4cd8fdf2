//! What scripts and readers rely on: the help, the keys of the JSON, and the manual's samples.

use std::path::Path;

use serde_json::Value;

use crate::support::Model;
use crate::{keys, sandbox};

/// After a change that is meant, run this with `INSTA_UPDATE=always`.
#[test]
fn the_help_is_as_released() {
    let sandbox = sandbox();
    let overview = sandbox.run("--help");
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1);
    let commands = listed
        .map_while(|line| line.split_whitespace().next())
        .filter(|&name| name != "help");
    let pages: String = commands
        .map(|name| format!("\n---\n{}", sandbox.run(&format!("{name} --help"))))
        .collect();
    insta::assert_snapshot!("help", format!("{overview}{pages}"));
}

/// Those of `bench` are in its own test.
#[test]
fn the_json_keys_are_as_released() {
    let sandbox = sandbox();
    let compare: Value = sandbox.run("compare --json --timed-mib 1").parse().unwrap();
    assert_eq!(keys(&compare), "codecs device input timed");
    assert_eq!(keys(&compare["device"]), "kind name reason uuid");
    assert_eq!(
        keys(&compare["input"]),
        "bytes name not_finite other_tensors tensors values"
    );
    assert_eq!(keys(&compare["timed"]), "bytes shape type");
    assert_eq!(
        keys(&compare["codecs"][0]),
        "codec decode_gb_per_s encode_gb_per_s error pays_below_gbit_per_s ratio worst_error worst_tensor"
    );
    let doctor: Value = sandbox.run("doctor --json").parse().unwrap();
    assert_eq!(keys(&doctor), "findings problems version");
    assert_eq!(keys(&doctor["findings"][0]), "detail remedy status subject");
}

#[test]
fn the_samples_in_the_manual_run() {
    let sandbox = sandbox();
    for name in ["gradients", "step-100", "step-200"] {
        sandbox.save(&format!("{name}.safetensors"), &Model::mixed());
    }
    for page in ["README.md", "../../docs/commands.md"] {
        let text =
            std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
        let samples = Vec::from_iter(
            text.lines()
                .filter_map(|line| line.strip_prefix("$ gradwire ")),
        );
        assert!(!samples.is_empty(), "{page}");
        for sample in samples {
            sandbox.run(&sample.replace("compare", "compare --timed-mib 1"));
        }
    }
    assert_eq!(
        sandbox.load("restored.safetensors").metadata,
        Model::mixed().metadata
    );
}
