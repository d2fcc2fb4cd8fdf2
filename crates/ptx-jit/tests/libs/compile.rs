//! Compiling, with both major versions of NVRTC.

use std::fs;

use ptx_jit::{Arch, Compiler, Error, Program, PtxInfo, Target};

use crate::sample::assert_signatures;
use crate::{CUBIN, PTX, nvrtc, storing};

#[test]
#[ignore = "needs NVRTC"]
fn signatures_are_read_from_what_each_version_emits() {
    let program = Program::new(include_str!("../data/kernels.cu"));
    for (major, arch) in [(12, 70), (12, 90), (13, 75), (13, 120)] {
        for option in [
            "--std=c++17",
            "--device-debug",
            "--relocatable-device-code=true",
        ] {
            let compiled = nvrtc(major)
                .compile(&program.clone().option(option), Target::Ptx(Arch::sm(arch)))
                .unwrap();
            let info = PtxInfo::parse(compiled.ptx()).unwrap();
            assert_eq!(info.arch(), Arch::sm(arch));
            assert_signatures(&info);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_installed_compiler_is_found_and_gives_a_cubin() {
    let compiler = Compiler::find().unwrap().with_cache(None);
    let program = Program::new(storing(1));
    assert!(
        compiler
            .compile(&program, CUBIN)
            .unwrap()
            .cubin()
            .unwrap()
            .starts_with(b"\x7fELF")
    );
    assert_eq!(compiler.compile(&program, PTX).unwrap().cubin(), None);
}

#[test]
#[ignore = "needs NVRTC"]
fn headers_paths_defines_and_instances_all_apply() {
    let folder = tempfile::Builder::new().prefix("a é, b").tempdir().unwrap();
    fs::write(folder.path().join("disk.h"), "#define DISK 20000\r\n").unwrap();
    let source = "\u{feff}#include \"memory.h\"\n#include <disk.h>\n\
                  template <class U> __global__ void store(U* out) { *out = T(MEMORY + DISK + N); }";
    let program = Program::new(source)
        .header("memory.h", "#define MEMORY 100000")
        .include_path(folder.path())
        .define("N", 3456)
        .define("T", "unsigned")
        .instance("store<int>");
    for major in [12, 13] {
        let compiled = nvrtc(major).compile(&program, PTX).unwrap();
        assert!(compiled.ptx().contains("123456"), "{}", compiled.ptx());
        assert_eq!(compiled.symbol("store<int>"), Some("_Z5storeIiEvPT_"));
        assert_eq!(
            (compiled.symbol("store<float>"), compiled.log()),
            (None, "")
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
#[cfg(not(windows))] // There NVRTC accepts the mark.
fn a_byte_order_mark_in_a_header_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("marked.h"), "\u{feff}#pragma once\n").unwrap();
    let program = Program::new("#include <marked.h>").include_path(folder.path());
    for major in [12, 13] {
        let message = nvrtc(major).compile(&program, PTX).unwrap_err().to_string();
        assert!(
            message.contains("marked.h starts with a byte order mark"),
            "{message}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_warning_comes_with_a_success_and_the_right_line() {
    let program = Program::new("\n__global__ void k() { int unused; }")
        .named("warn.cu")
        .define("A", 1);
    for major in [12, 13] {
        let log = nvrtc(major)
            .compile(&program, PTX)
            .unwrap()
            .log()
            .to_owned();
        assert!(
            log.starts_with("warn.cu(2): warning") && log.contains("unused"),
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_log_over_8_kb_is_whole() {
    let name = |index| format!("missing_{}_{index}", "x".repeat(150));
    let body: String = (0..80)
        .map(|index| format!("{}();\n", name(index)))
        .collect();
    for major in [12, 13] {
        let error = nvrtc(major)
            .compile(
                &Program::new(format!("__global__ void k() {{ {body} }}")),
                PTX,
            )
            .unwrap_err();
        let log = error.log().unwrap();
        assert!(
            log.len() > 8192 && (0..80).all(|index| log.contains(&name(index))),
            "{log}"
        );
        assert!(
            log.contains("80 errors detected") && error.to_string().ends_with(log),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn bad_input_is_named() {
    let good = || Program::new(storing(1));
    let cases = [
        (good().option("--no-such-option"), "--no-such-option"),
        (good().instance("absent<int>"), "absent"),
        (Program::new("#include <absent.h>"), "absent.h"),
        (Program::new("a\0b"), "NUL"),
        (good().define("A", "1\n#error no"), "the macro \"A\""),
        (good().define("A", "1 \\"), "the macro \"A\""),
        (good().define("A", "1 /*"), "the macro \"A\""),
        (good().define("A", "\"x\" /*"), "the macro \"A\""),
        (good().define("A", "'\"' /*/"), "the macro \"A\""),
        (good().define("A", "1'000 /*"), "the macro \"A\""),
        (good().define("A", "R\"(x"), "the macro \"A\""),
        (good().option("-dlto"), "neither PTX nor a cubin"),
    ];
    for (program, expected) in cases {
        let message = nvrtc(12).compile(&program, PTX).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    // SAFETY: there is no such file.
    let missing = unsafe { Compiler::open("/absent/libnvrtc.so") };
    assert!(
        matches!(missing, Err(Error::OpenCompiler { .. })),
        "{missing:?}"
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_newer_than_the_compiler_gets_ptx() {
    assert_eq!(
        nvrtc(12).target_for(Arch::sm(86)),
        Target::Cubin(Arch::sm(86))
    );
    assert_eq!(
        nvrtc(12).target_for(Arch::sm(120)),
        Target::Ptx(Arch::sm(90))
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn a_macro_may_hold_what_only_looks_like_an_open_comment() {
    let compiler = nvrtc(12);
    for value in [
        r#""/*""#,
        r#""\"/*""#,
        "1 // /*",
        "1 /* \" */",
        "1'000",
        r#"'\"'"#,
    ] {
        let program = Program::new(storing(7)).define("A", value);
        let compiled = compiler.compile(&program, PTX).unwrap();
        assert!(compiled.ptx().contains(".entry store"), "{value}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn an_architecture_that_the_compiler_lacks_is_named() {
    for (major, arch, expected) in [
        (13, 70, "compiles for sm_75 to sm_121, and not for sm_70"),
        (12, 120, "to sm_90, and not for sm_120"),
    ] {
        let error = nvrtc(major)
            .compile(&Program::new(storing(1)), Target::Cubin(Arch::sm(arch)))
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
