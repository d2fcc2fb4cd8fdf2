//! `pack` with its default codec, and with a base.

use safetensors::Dtype;

use crate::sandbox;
use crate::support::{Model, Tensor};

/// The mixed model with a tensor of several pieces, and the same after every 100th value of that
/// has moved by one unit, a tensor has changed its shape, and another has been added.
fn two_versions(len: usize) -> [Model; 2] {
    let (mut old, large) = (Model::mixed(), Tensor::noise(Dtype::BF16, &[len]));
    old.tensors.insert("large".into(), large);
    let mut new = old.clone();
    let bytes = &mut new.tensors.get_mut("large").unwrap().bytes;
    bytes.iter_mut().step_by(200).for_each(|low| *low ^= 1);
    new.tensors.get_mut("weight").unwrap().shape = vec![1100, 3];
    (new.tensors).insert("added".into(), Tensor::noise(Dtype::F16, &[9]));
    [old, new]
}

#[test]
fn a_file_shrinks_by_itself_and_far_more_with_its_base() {
    let (sandbox, [old, new]) = (sandbox(), two_versions(4_300_000));
    sandbox.save("old", &old);
    sandbox.save("new", &new);
    for (options, most) in [("", 0.7), ("--base old", 0.012)] {
        sandbox.run(&format!("pack new packed {options}"));
        let share = sandbox.read("packed").len() as f64 / sandbox.read("new").len() as f64;
        assert!(share < most, "{share}");
        sandbox.run(&format!("unpack packed out {options}"));
        assert!(sandbox.load("out") == new);
    }
    sandbox.run("unpack packed old --base old");
    assert!(sandbox.load("old") == new);
}

#[test]
fn a_base_that_is_missing_wrong_or_of_no_use_is_refused() {
    let (sandbox, [old, new]) = (sandbox(), two_versions(999));
    sandbox.save("old", &old);
    sandbox.save("new", &new);
    sandbox.save(
        "other",
        &Model::of([("w", Tensor::noise(Dtype::F32, &[3]))]),
    );
    sandbox.run("pack new packed --base old");
    for (arguments, cause) in [
        ("unpack packed out", "as --base"),
        (
            "unpack packed out --base new",
            "another base, whose tensor \"large\"",
        ),
        ("unpack packed out --base other", "the base has no tensor"),
        ("unpack packed out --base packed", "packed already"),
        (
            "pack new out --base other",
            "none of its tensors is in the base",
        ),
        (
            "pack new old --base old",
            "the base and the output are the same",
        ),
        (
            "pack new out --base old --codec rot4",
            "only the lossless codec",
        ),
        (
            "pack new out --codec lossless --residual lost",
            "no --residual",
        ),
    ] {
        sandbox.refuses(arguments, cause);
    }
}

/// The fixture is never made again: later versions must read it as this one does.
#[test]
fn lossless_files_of_version_1_2_still_open() {
    let (sandbox, [old, new]) = (sandbox(), two_versions(70_000));
    sandbox.save("old", &old);
    sandbox.write("packed", include_bytes!("../data/v1.2-changes.safetensors"));
    sandbox.run("unpack packed out --base old");
    assert!(sandbox.load("out") == new);
}
