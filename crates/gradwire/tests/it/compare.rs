//! `gradwire compare`.

use safetensors::Dtype;
use serde_json::Value;

use crate::sandbox;
use crate::support::{Model, Tensor, error};

#[test]
fn the_samples_errors_are_those_that_pack_gives() {
    let sandbox = sandbox();
    let report: Value = sandbox.run("compare --json --timed-mib 1").parse().unwrap();
    assert_eq!(report["device"]["kind"], "cpu");
    assert!(
        report["device"]["reason"]
            .as_str()
            .unwrap()
            .contains("no GPU")
    );
    assert_eq!(report["timed"]["shape"], serde_json::json!([341, 768]));

    let sample = include_bytes!("../../data/sample.safetensors");
    assert!(sample.len() < 1_000_000);
    sandbox.write("in", sample);
    let values = |file| {
        Vec::from_iter(
            sandbox
                .load(file)
                .tensors
                .values()
                .flat_map(|tensor| tensor.floats().unwrap()),
        )
    };
    let rows = report["codecs"].as_array().unwrap();
    assert_eq!(rows.len(), 14);
    for row in rows {
        let figure = |key: &str| row[key].as_f64().unwrap();
        sandbox.run(&format!(
            "pack in packed --seed 0 --codec {}",
            row["codec"].as_str().unwrap()
        ));
        sandbox.run("unpack packed out");
        let packed: usize = sandbox
            .load("packed")
            .tensors
            .values()
            .map(|tensor| tensor.bytes.len())
            .sum();
        assert!(
            (figure("ratio") - 4.0 * values("in").len() as f64 / packed as f64).abs() < 1e-9,
            "{row}"
        );
        assert!(
            (figure("error") - error(&values("in"), &values("out"))).abs() < 1e-9,
            "{row}"
        );
        assert!(figure("worst_error") >= figure("error"), "{row}");

        let Some(link) = row["pays_below_gbit_per_s"].as_f64() else {
            assert!(figure("ratio") <= 1.0, "{row}");
            continue;
        };
        let seconds_plain = 8.0 / link;
        let seconds_packed = 1.0 / figure("encode_gb_per_s")
            + seconds_plain / figure("ratio")
            + 1.0 / figure("decode_gb_per_s");
        assert!((seconds_packed / seconds_plain - 1.0).abs() < 1e-9, "{row}");
    }
}

#[test]
fn the_table_names_the_device_and_what_it_left_out() {
    let sandbox = sandbox();
    let model = Model::of([
        ("w", Tensor::noise(Dtype::F64, &[4, 1024])),
        ("\u{1b}[2J", Tensor::of(Dtype::F64, &[1], &[f64::NAN])),
        ("step", Tensor::of(Dtype::I32, &[], &[4])),
    ]);
    sandbox.save("in", &model);
    let table = sandbox.run("compare in --device cpu --timed-mib 1");
    for part in [
        "device  CPU (",
        "): asked for",
        "besides 1 of other types",
        "leave out 1 with a NaN",
        "\ncntk64 ",
        "No link was measured",
        "`gradwire probe`",
    ] {
        assert!(table.contains(part), "no {part:?} in {table}");
    }
    assert!(!table.contains('\u{1b}') && !table.contains("Gbit/s"));
    let rot4 = table.lines().find(|line| line.starts_with("rot4")).unwrap();
    let error: f64 = rot4.split_whitespace().nth(2).unwrap().parse().unwrap();
    assert!((0.01..0.014).contains(&error), "{rot4}");
}

#[test]
fn a_file_with_nothing_to_compress_is_refused() {
    let sandbox = sandbox();
    sandbox.save(
        "in",
        &Model::of([
            ("w", Tensor::noise(Dtype::F32, &[0])),
            ("n", Tensor::of(Dtype::I32, &[], &[4])),
        ]),
    );
    sandbox.refuses("compare in", "no f16, bf16, f32 or f64 values");
}
