//! The bundle's `run.sh`, on stand-ins for the programs that need a GPU.

use std::fs;
use std::process::Command;

/// Lists three tests, records each other call, and fails if its name or arguments hold `$FAIL`.
const STAND_IN: &str = r#"#!/bin/sh
case "$*" in *--list*) printf 'a::one: test\na::two: test\nfault_unsanitized: test\n'; exit;; esac
echo "${0##*/} $*" >>../calls
case "$0 $*" in *"$FAIL"*) exit 3;; esac
"#;

struct Run {
    status: Option<i32>,
    output: String,
    calls: Vec<String>,
}

fn run(args: &[&str], fail: &str) -> Run {
    let root = tempfile::Builder::new()
        .prefix("a bundle")
        .tempdir()
        .unwrap();
    fs::write(
        root.path().join("run.sh"),
        include_str!("../../src/bundle/run.sh"),
    )
    .unwrap();
    // The shell writes the programs: one that this process had open could not be started.
    let setup = r#"mkdir tests examples benches bin scripts
        touch scripts/peers.py scripts/_shared.py scripts/test_hook.py
        for name in tests/codec examples/facade-tour benches/codec-gpu_speed bin/gradwire bin/compute-sanitizer bin/python3; do
            printf %s "$0" >$name && chmod +x $name
        done
        tar -czf contents.tar.gz --remove-files tests examples benches bin scripts"#;
    assert!(
        Command::new("sh")
            .args(["-ec", setup, STAND_IN])
            .current_dir(&root)
            .status()
            .unwrap()
            .success()
    );

    let mut command = Command::new("bash");
    let output = command
        .arg(root.path().join("run.sh"))
        .args(args)
        .env("FAIL", fail)
        .env_remove("PYTHON")
        .output()
        .unwrap();
    let calls = fs::read_to_string(root.path().join("calls")).unwrap_or_default();
    Run {
        status: output.status.code(),
        output: String::from_utf8(output.stdout).unwrap(),
        calls: calls.lines().map(str::to_owned).collect(),
    }
}

#[test]
fn everything_runs_and_faults_stay_away_from_the_sanitizer() {
    let sanitized = |tool| {
        format!(
            "compute-sanitizer --tool {tool} --error-exitcode 9 --report-api-errors no \
             tests/codec --ignored --test-threads 1 --exact a::one a::two"
        )
    };
    let run = run(&[], "nothing");
    assert_eq!(
        run.calls,
        [
            "codec --ignored --exact a::one a::two",
            "codec --ignored --exact fault_unsanitized",
            "facade-tour 0",
            "python3 -m pytest -q -p no:cacheprovider scripts/test_hook.py",
            &sanitized("memcheck"),
            &sanitized("racecheck"),
            "codec-gpu_speed ",
            "gradwire bench --device gpu",
            "python3 scripts/peers.py",
        ]
    );
    assert_eq!(run.status, Some(0));
}

#[test]
fn a_failure_is_reported_after_the_rest_has_run() {
    let run = run(&["all"], "memcheck");
    assert_eq!((run.status, run.calls.len()), (Some(1), 9));
    assert!(
        run.output.contains("FAILED (3)") && run.output.ends_with("1 of 9 jobs failed\n"),
        "{}",
        run.output
    );
}

#[test]
fn a_filter_picks_tests_and_one_that_matches_nothing_fails() {
    assert_eq!(
        run(&["tests", "two"], "nothing").calls,
        ["codec --ignored --exact a::two"]
    );
    assert_eq!(run(&["tests", "codec"], "nothing").calls.len(), 2);
    assert_eq!(
        run(&["bench", "speed"], "nothing").calls,
        ["codec-gpu_speed "]
    );
    for (args, status) in [(&["all", "*"][..], 1), (&["test"], 2)] {
        let run = run(args, "nothing");
        assert_eq!((run.status, run.calls.len()), (Some(status), 0));
    }
}
