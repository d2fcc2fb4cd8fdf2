//! What `pack` writes, and what `unpack` makes of it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use gradwire::quantize::{Codec, Cpu, Decode, Element, Encode, Layout, Residual, bf16, f16};
use safetensors::Dtype;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::old_file_system::without_rename_flags;
use crate::sandbox;
use crate::support::{Model, Tensor, error, general_codecs, text};

/// The tensor packed, and unpacked again, in one call each.
fn by_the_library<T: Element>(tensor: &Tensor, codec: Codec, seed: u64) -> [Tensor; 2] {
    let (cpu, layout) = (Cpu::new(), Layout::new::<T>(codec, &tensor.shape).unwrap());
    let (mut values, mut bytes) = (tensor.values::<T>(), vec![0; layout.packed_len()]);
    cpu.encode(
        Encode::new(&layout).seed(seed),
        &values,
        Residual::None,
        &mut bytes,
    )
    .unwrap();
    cpu.decode(Decode::new(&layout).seed(seed), &bytes, &mut values)
        .unwrap();
    [
        Tensor::of(Dtype::U8, &[bytes.len()], &bytes),
        Tensor::of(tensor.dtype, &tensor.shape, &values),
    ]
}

#[test]
fn a_mixed_model_comes_back_with_every_codec() {
    let (sandbox, model) = (sandbox(), Model::mixed());
    sandbox.save("in", &model);
    for codec in general_codecs() {
        sandbox.run(&format!("pack in packed --codec {codec} --seed 1"));
        sandbox.run("unpack packed out");
        let (packed, back) = (sandbox.load("packed"), sandbox.load("out"));
        assert_eq!(back.metadata, model.metadata);
        assert!(back.tensors.keys().eq(model.tensors.keys()));
        for (name, original) in &model.tensors {
            let restored = &back.tensors[name];
            let expected = match original.dtype {
                Dtype::F16 | Dtype::BF16 if codec == Codec::Exact => {
                    [original.clone(), original.clone()]
                }
                Dtype::F16 => by_the_library::<f16>(original, codec, 1),
                Dtype::BF16 => by_the_library::<bf16>(original, codec, 1),
                Dtype::F32 => by_the_library::<f32>(original, codec, 1),
                Dtype::F64 => by_the_library::<f64>(original, codec, 1),
                _ => [original.clone(), original.clone()],
            };
            assert_eq!(
                [&packed.tensors[name], restored],
                expected.each_ref(),
                "{codec} {name:?}"
            );
        }
        assert!(back.tensors["zeros"].floats().unwrap() == [0.0; 256]);
    }
}

#[test]
fn tensors_of_several_pieces_hold_exactly_the_codecs_bytes() {
    let sandbox = sandbox();
    let shapes = [("matrix", &[1000, 1100][..]), ("tall", &[2, (1 << 20) + 3])];
    let model = Model::of(shapes.map(|(name, shape)| (name, Tensor::noise(Dtype::F32, shape))));
    sandbox.save("in", &model);
    for codec in [Codec::Rot4, Codec::Cntk1] {
        sandbox.run(&format!(
            "pack in packed --codec {codec} --seed 18446744073709551615"
        ));
        sandbox.run("unpack packed out");
        let (packed, back) = (sandbox.load("packed"), sandbox.load("out"));
        for (name, tensor) in &model.tensors {
            let expected = by_the_library::<f32>(tensor, codec, u64::MAX);
            assert!(
                [&packed.tensors[name], &back.tensors[name]] == expected.each_ref(),
                "{codec} {name}"
            );
        }
    }
}

#[test]
fn the_metadata_is_as_documented() {
    let sandbox = sandbox();
    sandbox.save(
        "in",
        &Model::of([("w", Tensor::noise(Dtype::BF16, &[2, 3]))]),
    );
    sandbox.run("pack in packed --codec rot4 --seed 7");
    let packed = sandbox.load("packed");
    let metadata = packed.metadata.unwrap();
    let values = ["version", "codec", "seed", "source", "tensors", "metadata"]
        .map(|key| &*metadata[&format!("gradwire.{key}")]);
    let hash = |bytes: &[u8]| format!("{:016x}", xxh3_64(bytes));
    let entry = json!({"dtype": "BF16", "shape": [2, 3], "xxh3": hash(&packed.tensors["w"].bytes)});
    assert_eq!(values[..4], ["1.2", "rot4", "7", "safetensors"]);
    assert_eq!(values[4].parse::<Value>().unwrap(), json!({"w": entry}));
    assert_eq!(values[5], "null");
    assert_eq!(
        metadata["gradwire.checksum"],
        hash((values.join("\n") + "\n").as_bytes())
    );
}

#[test]
fn the_seed_is_fresh_unless_it_is_given() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    let pack = |options: &str| {
        sandbox.run(&format!("pack in packed {options}"));
        (
            sandbox.load("packed").tensors["weight"].clone(),
            sandbox.read("packed"),
        )
    };
    assert!(pack("--codec rot4").0 != pack("--codec rot4").0);
    assert!(pack("--seed 5 --codec rot4") == pack("--seed 5 --codec ROT4 --device CPU"));
}

#[test]
fn cntk64_keeps_f64_values_and_takes_no_other_type() {
    let sandbox = sandbox();
    let model = Model::of([(
        "w",
        Tensor::of(Dtype::F64, &[2], &[1e100, std::f64::consts::PI]),
    )]);
    sandbox.save("in", &model);
    sandbox.run("pack in packed --codec cntk64");
    sandbox.run("unpack packed out");
    assert_eq!(sandbox.read("out"), sandbox.read("in"));
    sandbox.save("in", &Model::mixed());
    sandbox.refuses("pack in packed --codec cntk64", "cntk64 needs f64");
}

#[test]
fn a_file_of_no_tensors_comes_back() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::default());
    sandbox.run("pack in packed --residual residual");
    sandbox.run("unpack packed out");
    assert_eq!(sandbox.load("out"), Model::default());
}

#[test]
fn a_packed_file_that_the_library_saved_again_still_unpacks() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    sandbox.run("pack in packed");
    sandbox.save("again", &sandbox.load("packed"));
    sandbox.run("unpack packed first");
    sandbox.run("unpack again second");
    assert_eq!(sandbox.read("first"), sandbox.read("second"));
}

#[test]
fn links_and_permissions_outlive_a_new_output() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    symlink("real", sandbox.path("link")).unwrap();
    sandbox.run("pack in link --seed 1");
    fs::set_permissions(sandbox.path("real"), PermissionsExt::from_mode(0o600)).unwrap();
    sandbox.run("pack in link --seed 2");
    assert!(sandbox.path("link").is_symlink());
    assert_eq!(sandbox.load("real").metadata.unwrap()["gradwire.seed"], "2");
    assert_eq!(
        sandbox
            .path("real")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
}

#[test]
fn exact_adds_only_a_header_to_tensors_of_16_bits() {
    let sandbox = sandbox();
    let every_pattern = Vec::from_iter(0..=u16::MAX);
    for dtype in [Dtype::BF16, Dtype::F16] {
        let tensor = Tensor::of(dtype, &[256, 256], &every_pattern);
        sandbox.save("in", &Model::of([("w", tensor)]));
        let said = sandbox.run("pack in packed --codec exact");
        assert!(!said.contains("warning"), "{said}");
        assert!(sandbox.read("packed").len() < sandbox.read("in").len() + 400);
        sandbox.run("unpack packed out");
        assert_eq!(sandbox.load("out"), sandbox.load("in"));
    }
}

#[test]
fn a_dash_is_refused_in_place_of_any_file() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    sandbox.run("pack in packed");
    for writer in ["pack in -", "pack in out --residual -", "unpack packed -"] {
        sandbox.refuses(writer, "cannot write to standard output");
    }
    for reader in ["pack - out", "unpack - out", "compare -"] {
        sandbox.refuses(reader, "standard input cannot be read");
    }
    sandbox.run("pack in ./-");
    sandbox.run("unpack ./- out");
    assert_eq!(sandbox.load("out").metadata, Model::mixed().metadata);
}

#[test]
fn files_are_written_on_a_file_system_whose_rename_takes_no_flags() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::mixed());
    let pack = "pack in packed --residual residual";
    for arguments in [pack, pack, "unpack packed out"] {
        let mut command = sandbox.command(arguments);
        let output = without_rename_flags(&mut command).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
    }
    assert_eq!(sandbox.files().len(), 4);
}

/// The fixtures are never made again: later versions must read them as this one does.
#[test]
fn the_files_of_version_1_still_open() {
    let sandbox = sandbox();
    sandbox.write("packed", include_bytes!("../data/v1-packed.safetensors"));
    sandbox.write(
        "residual",
        include_bytes!("../data/v1-residual.safetensors"),
    );
    sandbox.run("unpack packed out");
    let (back, residual, model) = (
        sandbox.load("out"),
        sandbox.load("residual"),
        Model::mixed(),
    );
    assert_eq!(
        back,
        Model::parse(include_bytes!("../data/v1-unpacked.safetensors"))
    );
    assert_eq!(back.metadata, model.metadata);

    // What the packed file lacks is in the residual, and a lossless codec hands that on.
    sandbox.run("pack out packed --codec exact --residual residual");
    sandbox.run("unpack packed out");
    let weight = |model: &Model| model.tensors["weight"].floats().unwrap();
    assert!(weight(&residual).iter().any(|&lost| lost.abs() > 0.01));
    assert!(error(&weight(&model), &weight(&sandbox.load("out"))) < 1e-12);
}

#[test]
fn a_file_of_version_1_in_which_exact_widened_bf16_still_opens() {
    let sandbox = sandbox();
    sandbox.write("packed", include_bytes!("../data/v1-exact.safetensors"));
    sandbox.run("unpack packed out");
    let values = [1.0, -2.5, 0.0078125].map(bf16::from_f32);
    let expected = Model::of([("w", Tensor::of(Dtype::BF16, &[3], &values))]);
    assert_eq!(sandbox.load("out"), expected);
}

#[test]
fn a_file_of_version_1_1_still_opens() {
    let sandbox = sandbox();
    sandbox.write("packed", include_bytes!("../data/v1.1-exact.safetensors"));
    sandbox.run("unpack packed out");
    let values = [1.0, -2.5, f32::NEG_INFINITY];
    let expected = Model::of([
        (
            "narrow",
            Tensor::of(Dtype::BF16, &[3], &values.map(bf16::from_f32)),
        ),
        ("wide", Tensor::of(Dtype::F32, &[3], &values)),
    ]);
    assert_eq!(sandbox.load("out"), expected);
}
