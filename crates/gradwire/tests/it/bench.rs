//! `gradwire bench`: that every case is there, and never how fast it is.

use serde_json::{Value, json};

use crate::{keys, sandbox};

const CODECS: [(&str, Option<usize>); 15] = [
    ("rot1", Some(768)),
    ("rot2", Some(768)),
    ("rot3", Some(768)),
    ("rot4", Some(768)),
    ("rot5", Some(768)),
    ("rot6", Some(768)),
    ("rot8", Some(768)),
    ("rot4", None),
    ("rot4", Some(1100)),
    ("rot4", Some(16)),
    ("cntk1", Some(2048)),
    ("cntk1-mean", Some(2048)),
    ("cntk2", Some(2048)),
    ("cntk4", Some(2048)),
    ("cntk8", Some(2048)),
];
const OPERATIONS: [&str; 4] = ["encode with residual", "encode", "decode", "decode and add"];
const TITLES: [&str; 2] = ["2^16 values on 1 thread", "2^16 values on 2 threads"];

fn bench(options: &str) -> String {
    let mut sandbox = sandbox();
    sandbox.set("RAYON_NUM_THREADS", "2");
    sandbox.run(&format!("bench --device cpu --log2-values 16 {options}"))
}

#[test]
fn the_json_has_every_case() {
    let report: Value = bench("--json").parse().unwrap();
    assert_eq!(keys(&report), "device list sections");
    assert!(report["device"]["kind"] == "cpu" && report["list"].is_null());
    let sections = report["sections"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(sections.iter().map(|section| &section["title"])),
        TITLES
    );
    for section in sections {
        assert_eq!(keys(section), "cases title");
        let mut cases = section["cases"].as_array().unwrap().iter();
        for (codec, rows) in CODECS {
            for operation in OPERATIONS {
                let case = cases.next().unwrap();
                let expected = json!({
                    "codec": codec,
                    "type": "f32",
                    "rows": rows,
                    "values": rows.map_or(1 << 16, |rows| (1 << 16) / rows * rows),
                    "operation": operation,
                    "milliseconds": case["milliseconds"].as_f64().unwrap(),
                    "share_of_ceiling": case["share_of_ceiling"].as_f64().unwrap(),
                });
                assert_eq!(*case, expected);
            }
        }
        assert_eq!(cases.next(), None);
    }
}

#[test]
fn the_tables_have_every_case() {
    let printed = bench("");
    let tables = Vec::from_iter(printed.split("\n\n").skip(1));
    assert_eq!(tables.len(), TITLES.len(), "{printed}");
    for (table, title) in tables.into_iter().zip(TITLES) {
        let mut lines = table.lines();
        assert_eq!(lines.next(), Some(title));
        let header = lines.next().unwrap().to_lowercase();
        let columns = header
            .split("  ")
            .map(str::trim)
            .filter(|name| !name.is_empty());
        assert!(columns.skip(3).eq(OPERATIONS), "{table}");
        let rows = lines.map(|row| (row.split(' ').next().unwrap(), row.matches('%').count()));
        assert!(
            rows.eq(CODECS.map(|(codec, _)| (codec, OPERATIONS.len()))),
            "{table}"
        );
    }
}
