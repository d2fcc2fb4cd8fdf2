//! What `pack` says about the values that it changed.

use gradwire::quantize::bf16;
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

#[test]
fn exactly_the_tensors_that_a_codec_ruins_are_named_in_warnings() {
    let sandbox = sandbox();
    let mask = |masked: bf16| {
        let value = |at: usize| {
            if at % 64 > at / 64 {
                masked
            } else {
                bf16::ZERO
            }
        };
        let values = Vec::from_iter((0..64 * 64).map(value));
        Tensor::of(Dtype::BF16, &[64, 64], &values)
    };
    let model = Model::of([
        ("infinite", mask(bf16::NEG_INFINITY)),
        ("lowest", mask(bf16::MIN)),
        ("nan", mask(bf16::NAN)),
        ("sound", Tensor::noise(Dtype::BF16, &[64, 64])),
    ]);
    sandbox.save("in", &model);
    let mut warnings = 0;
    for codec in general_codecs() {
        let said = sandbox.run(&format!("pack in packed --codec {codec} --seed 1"));
        sandbox.run("unpack packed out");
        for (name, back) in sandbox.load("out").tensors {
            let pairs = model.tensors[&name].floats().unwrap().into_iter();
            let is_ruined = pairs.zip(back.floats().unwrap()).any(|(was, is)| {
                was.is_nan() != is.is_nan()
                    || (was != is && (was.is_infinite() || is.is_infinite()))
            });
            let is_named = said.contains(&format!("warning: {codec} cannot carry tensor {name:?}"));
            assert_eq!(is_named, is_ruined, "{name} in {said}");
            warnings += usize::from(is_named);
        }
        assert!(number_after(&said, ": error ").is_finite(), "{said}");
    }
    assert!(warnings > 0);
}
