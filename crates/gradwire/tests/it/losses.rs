//! What `pack` says about the values that it changed.

use gradwire::quantize::{Codec, Element, bf16, f16};
use safetensors::Dtype;

use crate::sandbox;
use crate::support::{Model, Tensor, error, general_codecs};

fn number_after(text: &str, words: &str) -> f64 {
    let rest = text.split_once(words).unwrap_or_else(|| panic!("{text}")).1;
    rest.split([' ', ',']).next().unwrap().parse().unwrap()
}

#[test]
fn the_printed_errors_are_those_of_the_unpacked_file() {
    let sandbox = sandbox();
    let mut spike = [0.0_f32; 512];
    spike[7] = 10.0;
    let model = Model::of([
        ("dense", Tensor::noise(Dtype::BF16, &[8, 512])),
        ("spike\u{1b}", Tensor::of(Dtype::F32, &[1, 512], &spike)),
        ("step", Tensor::of(Dtype::I32, &[], &[4])),
    ]);
    sandbox.save("in", &model);
    let said = sandbox.run("pack in packed --codec cntk4");
    sandbox.run("unpack packed out");
    let floats = |model: &Model| Vec::from_iter(model.tensors.values().filter_map(Tensor::floats));
    let (before, after) = (floats(&model), floats(&sandbox.load("out")));
    for (words, measured) in [
        (": error ", error(&before.concat(), &after.concat())),
        ("; worst ", error(&before[1], &after[1])),
    ] {
        // Two digits are printed.
        let ratio = number_after(&said, words) / measured;
        assert!((ratio - 1.0).abs() < 0.05, "{said} against {measured}");
    }
    assert!(said.contains(r#"in tensor "spike\u{1b}""#), "{said}");
}

#[test]
fn a_residual_that_is_handed_on_is_no_error() {
    let sandbox = sandbox();
    sandbox.save("in", &Model::of([("w", Tensor::noise(Dtype::F32, &[999]))]));
    let first = sandbox.run("pack in packed --codec rot1 --residual residual");
    let second = sandbox.run("pack in packed --codec exact --residual residual");
    assert!(number_after(&first, ": error ") > 0.1);
    assert!(number_after(&second, ": error ") < 1e-12);
}

/// Masks as models store them, and values that overflow or vanish in a codec's arithmetic.
fn hard_to_carry() -> Model {
    fn mask<T: Element>(dtype: Dtype, masked: T) -> Tensor {
        let value = |at: usize| [T::default(), masked][usize::from(at % 64 > at / 64)];
        Tensor::of(dtype, &[64, 64], &Vec::from_iter((0..64 * 64).map(value)))
    }
    let mut late_nan = vec![0.5_f32; 300_000];
    late_nan[299_999] = f32::from_bits(0xff80_0001);
    Model::of([
        ("infinite", mask(Dtype::BF16, bf16::NEG_INFINITY)),
        ("infinite f32", mask(Dtype::F32, f32::NEG_INFINITY)),
        ("lowest", mask(Dtype::BF16, bf16::MIN)),
        ("lowest f16", mask(Dtype::F16, f16::MIN)),
        ("huge", mask(Dtype::F64, 1e300)),
        ("tiny", mask(Dtype::F64, 1e-300)),
        ("nan", Tensor::of(Dtype::F32, &[300_000], &late_nan)),
        ("sound", Tensor::noise(Dtype::BF16, &[64, 64])),
    ])
}

#[test]
fn by_default_every_bit_comes_back() {
    let sandbox = sandbox();
    for model in [Model::mixed(), hard_to_carry()] {
        sandbox.save("in", &model);
        assert!(
            sandbox
                .run("pack in packed")
                .contains("every value is kept")
        );
        sandbox.run("unpack packed out");
        assert!(sandbox.load("out") == model);
    }
}

#[test]
fn a_tensor_that_the_codec_cannot_carry_is_stored_exactly_and_named() {
    let (sandbox, model) = (sandbox(), hard_to_carry());
    sandbox.save("in", &model);
    let with_residual = ["cntk1 --residual residual"; 2].map(String::from);
    let lossy = general_codecs().filter(|&codec| codec != Codec::Exact);
    for options in lossy.map(|codec| codec.to_string()).chain(with_residual) {
        let said = sandbox.run(&format!("pack in packed --codec {options}"));
        sandbox.run("unpack packed out");
        let (packed, back) = (sandbox.load("packed"), sandbox.load("out"));
        for (name, tensor) in &model.tensors {
            let is_named = said.contains(&format!("tensor {name:?} is stored exactly"));
            assert_eq!(is_named, name != "sound", "{name} in {said}");
            assert_eq!(
                is_named,
                packed.tensors[name] == *tensor,
                "{options} {name}"
            );
            assert!(
                !is_named || back.tensors[name] == *tensor,
                "{options} {name}"
            );
        }
        assert!(number_after(&said, ": error ") < 1.0, "{said}");
    }
}

#[test]
fn a_residual_that_would_ruin_a_tensor_is_refused() {
    let sandbox = sandbox();
    let pair = |value: f32| Model::of([("w", Tensor::of(Dtype::F32, &[2], &[1.0, value]))]);
    sandbox.save("in", &pair(2.0));
    sandbox.save("residual", &pair(f32::INFINITY));
    sandbox.refuses(
        "pack in packed --codec rot4 --residual residual",
        "rot4 cannot carry it",
    );
}
