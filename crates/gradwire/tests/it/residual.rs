//! `pack --residual`.

use std::fs::File;
use std::process::Stdio;

use gradwire::quantize::bf16;
use safetensors::Dtype;

use crate::sandbox;
use crate::support::{Model, Tensor, error, text};
use crate::survival::eventually;

#[test]
fn what_was_sent_and_what_is_kept_add_up_to_the_inputs() {
    let sandbox = sandbox();
    let weight = Tensor::noise(Dtype::F32, &[1000, 1100]);
    let thrice: Vec<_> = weight
        .floats()
        .unwrap()
        .iter()
        .map(|value| 3.0 * value)
        .collect();
    sandbox.save(
        "in",
        &Model::of([("a", Tensor::noise(Dtype::F64, &[9])), ("w", weight)]),
    );
    for codec in ["cntk1", "rot2"] {
        let mut sum = vec![0.0; thrice.len()];
        let mut add = |file: &str| {
            let values = sandbox.load(file).tensors["w"].floats().unwrap();
            sum.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += value);
        };
        for _ in 0..3 {
            sandbox.run(&format!(
                "pack in packed --codec {codec} --residual {codec}"
            ));
            sandbox.run("unpack packed out");
            add("out");
        }
        add(codec);
        assert!(error(&thrice, &sum) < 1e-12, "{codec}");
    }
}

#[test]
fn it_has_the_inputs_names_and_shapes_in_wide_types() {
    let (sandbox, model) = (sandbox(), Model::mixed());
    sandbox.save("in", &model);
    for _ in 0..2 {
        sandbox.run("pack in packed --residual residual");
    }
    let residual = sandbox.load("residual").tensors;
    let shapes = |(name, tensor): (&String, &Tensor)| (name.clone(), tensor.shape.clone());
    assert!(
        residual
            .iter()
            .map(shapes)
            .eq(model.tensors.iter().map(shapes))
    );
    let types = ["half", "brain", "weight", "double"].map(|name| residual[name].dtype);
    assert_eq!(types, [Dtype::F32, Dtype::F32, Dtype::F32, Dtype::F64]);
    assert_eq!(residual["mask"].bytes, [0; 3]);
}

#[test]
fn a_residual_that_a_user_made_is_added() {
    let sandbox = sandbox();
    let one = |value: f32| ("w", Tensor::of(Dtype::F32, &[1], &[value]));
    sandbox.save(
        "in",
        &Model::of([one(1.0), ("step", Tensor::of(Dtype::I32, &[], &[4]))]),
    );
    sandbox.save("residual", &Model::of([one(0.5)]));
    sandbox.run("pack in packed --codec cntk32 --residual residual");
    sandbox.run("unpack packed out");
    assert_eq!(sandbox.load("out").tensors["w"], one(1.5).1);
    assert_eq!(sandbox.load("residual").tensors["w"], one(0.0).1);
}

#[test]
fn a_residual_that_does_not_fit_is_refused() {
    let sandbox = sandbox();
    let tensor = |name, dtype, shape: [usize; 2]| (name, Tensor::noise(dtype, &shape));
    let fitting = tensor("w", Dtype::F32, [4, 6]);
    sandbox.save("in", &Model::of([fitting.clone()]));
    let pack = "pack in packed --residual residual";
    sandbox.run(pack);
    let sound = sandbox.read("residual");
    for (tensors, cause) in [
        (
            vec![tensor("w", Dtype::F32, [6, 4])],
            "has shape [6, 4], and the input's has [4, 6]",
        ),
        (vec![tensor("w", Dtype::F16, [4, 6])], "has type F16"),
        (
            vec![tensor("v", Dtype::F32, [4, 6])],
            "lacks the input's tensor \"w\"",
        ),
        (
            vec![fitting, tensor("\n", Dtype::F32, [1, 1])],
            "\"\\n\" is not in the input",
        ),
    ] {
        sandbox.save("residual", &Model::of(tensors));
        sandbox.refuses(pack, cause);
    }
    let (last, rest) = sound.split_last().unwrap();
    sandbox.write("residual", rest);
    sandbox.refuses(pack, "truncated");
    sandbox.write("residual", [rest, &[last ^ 1]].concat());
    sandbox.refuses(pack, "the residual \"residual\": it is corrupt");

    let mut future = Model::parse(&sound);
    future
        .metadata
        .as_mut()
        .unwrap()
        .insert("gradwire.residual.version".into(), "2".into());
    sandbox.save("residual", &future);
    sandbox.refuses(pack, "version \"2\"");
}

#[test]
fn exact_keeps_in_the_residual_what_16_bits_cannot_hold() {
    let sandbox = sandbox();
    let narrow = |value: f32| Tensor::of(Dtype::BF16, &[1], &[bf16::from_f32(value)]);
    let wide = |value: f32| Tensor::of(Dtype::F32, &[1], &[value]);
    let crumb = 1.0 / 1024.0;
    sandbox.save("in", &Model::of([("w", narrow(1.0))]));
    sandbox.save("residual", &Model::of([("w", wide(0.5 + crumb))]));
    sandbox.run("pack in packed --codec exact --residual residual");
    sandbox.run("unpack packed out");
    assert_eq!(sandbox.load("out").tensors["w"], narrow(1.5));
    assert_eq!(sandbox.load("residual").tensors["w"], wide(crumb));
}

#[test]
fn a_checkpoint_that_is_given_as_the_residual_is_kept_with_a_warning() {
    let sandbox = sandbox();
    let weights = |value: f32| Model::of([("w", Tensor::of(Dtype::F32, &[1], &[value]))]);
    sandbox.save("in", &weights(1.0));
    let checkpoints = [("model.original", 2.0), ("model.original-2", 3.0)];
    for (kept, value) in checkpoints {
        sandbox.save("model", &weights(value));
        let said = sandbox.run("pack in packed --residual model");
        assert!(said.contains("warning") && said.contains(kept), "{said}");
    }
    let said = sandbox.run("pack in packed --residual model");
    assert!(!said.contains("warning"), "{said}");
    for (kept, value) in checkpoints {
        assert_eq!(sandbox.read(kept), weights(value).to_bytes());
    }
    assert_eq!(sandbox.files().len(), 5);
}

#[test]
fn two_runs_at_once_on_one_residual_lose_no_update() {
    let sandbox = sandbox();
    let weight = Tensor::noise(Dtype::F32, &[4, 256]);
    sandbox.save("in", &Model::of([("w", weight)]));
    let values = |file: &str| sandbox.load(file).tensors["w"].floats().unwrap();
    let (mut sent, mut runs) = (vec![0.0; 1024], 0.0);
    // The first pair finds no residual, and the second finds one.
    for _ in 0..2 {
        // Each run stops before its renames while the folder is locked, with two drafts in it.
        let folder = File::open(sandbox.path("")).unwrap();
        folder.lock().unwrap();
        let files_before = sandbox.files().len();
        let mut pair = ["a", "b"].map(|out| {
            let arguments = format!("pack in {out} --codec cntk1 --residual residual");
            let mut command = sandbox.command(&arguments);
            (out, command.stderr(Stdio::piped()).spawn().unwrap())
        });
        eventually(|| {
            let staged = sandbox.path("").read_dir().unwrap().count() >= files_before + 4;
            let gave_up_waiting = pair[0].1.try_wait().unwrap().is_some();
            (staged || gave_up_waiting).then_some(())
        });
        folder.unlock().unwrap();
        for (out, run) in pair {
            let output = run.wait_with_output().unwrap();
            if !output.status.success() {
                assert!(text(&output).contains("has changed \"residual\" during this run"));
                continue;
            }
            sandbox.run(&format!("unpack {out} out"));
            (sent.iter_mut().zip(values("out"))).for_each(|(sum, value)| *sum += value);
            runs += 1.0;
        }
    }
    (sent.iter_mut().zip(values("residual"))).for_each(|(sum, value)| *sum += value);
    let given = Vec::from_iter(values("in").iter().map(|value| runs * value));
    assert!(runs >= 2.0 && error(&given, &sent) < 1e-12, "{runs} runs");
}
