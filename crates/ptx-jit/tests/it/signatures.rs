//! The signature reader, on what compilers emit and on what people write.

use ptx_jit::{Arch, Kind, PtxInfo, Version};

use crate::sample::assert_signatures;

const NVCC_12: &str = include_str!("../data/nvcc12.ptx");

fn parse(body: &str) -> Result<PtxInfo, ptx_jit::ParseError> {
    PtxInfo::parse(&format!(".version 8.0\n.target sm_70\n{body}"))
}

#[test]
fn nvcc_12_with_line_information() {
    let info = PtxInfo::parse(NVCC_12).unwrap();
    assert_eq!(
        (info.version(), info.arch()),
        (Version::new(8, 0), Arch::sm(70))
    );
    assert_signatures(&info);
}

#[test]
fn nvcc_13_with_marked_pointers() {
    let info = PtxInfo::parse(include_str!("../data/nvcc13.ptx")).unwrap();
    assert_eq!(
        (info.version(), info.arch()),
        (Version::new(9, 0), Arch::sm(100))
    );
    assert_signatures(&info);
    assert_eq!(
        info.kernel("weigh").unwrap().params()[0].ty().kind(),
        Kind::Pointer
    );
}

#[test]
fn triton_with_its_hidden_pointers_and_required_block() {
    let info = PtxInfo::parse(include_str!("../data/triton.ptx")).unwrap();
    let [add] = info.kernels() else {
        panic!("{info:?}")
    };
    let types: Vec<_> = add
        .params()
        .iter()
        .map(|param| param.ty().to_string())
        .collect();
    let pointer = "8-byte pointer";
    assert_eq!(
        types,
        [
            pointer,
            pointer,
            "4-byte float",
            "4-byte integer",
            "1-byte integer",
            pointer,
            pointer
        ]
    );
    assert_eq!(add.required_block(), Some((128, 1, 1)));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = format!("\u{feff}{}\0", NVCC_12.replace('\n', "\r\n"));
    assert_eq!(PtxInfo::parse(&saved), PtxInfo::parse(NVCC_12));
}

#[test]
fn comments_strings_and_declarations_define_no_kernel() {
    let info = parse(
        r#"// .entry a() {}
        /* .entry b() { */
        .file 1 "C:\.entry c() {\"
        .global .b8 table[2] = {1, 2};
        .extern .entry d(.param .u32 x);
        .extern .entry e(.param .u32 x)
        .visible .func f() { ret; }
        .entry real { .pragma "}"; /* } */ // }
        }"#,
    );
    let info = info.unwrap();
    assert_eq!(
        info.kernels()
            .iter()
            .map(|kernel| kernel.name())
            .collect::<Vec<_>>(),
        ["real"]
    );
}

#[test]
fn rarer_spellings_are_read() {
    let info = PtxInfo::parse(
        r#".version 8.0 .target texmode_independent, sm_90a, debug
        .weak .entry $k_1(.param .u64.ptr.global.align 16 a, .param .align 0x8 .f32 b[2][010])
        .maxntid 16, 4, 2U .pragma "nounroll"; .minnctapersm 2 .explicitcluster .reqnctapercluster 2, 1 {}"#,
    );
    let info = info.unwrap();
    assert_eq!(info.arch(), Arch::sm(90).specific());
    let kernel = info.kernel("$k_1").unwrap();
    let types: Vec<_> = kernel
        .params()
        .iter()
        .map(|param| param.ty().to_string())
        .collect();
    assert_eq!(types, ["8-byte pointer", "64-byte struct"]);
    assert_eq!(kernel.max_threads_per_block(), Some(128));
}

#[test]
fn a_fault_is_named_with_its_line() {
    let cases = [
        (
            ".entry k(\n.param .q32 x) {}",
            "line 4 of the PTX: expected a known parameter type",
        ),
        (
            ".entry k(.param .u32 x,) {}",
            "line 3 of the PTX: expected `.param`",
        ),
        (
            ".entry k(.param .b8 x[99999999999]) {}",
            "line 3 of the PTX: expected a number",
        ),
        (
            ".entry k()\n{\n{ }\n",
            "line 4 of the PTX: expected a `}` to close this block",
        ),
        (
            "\n/* open\n",
            "line 4 of the PTX: expected the end of this comment",
        ),
    ];
    for (body, message) in cases {
        assert_eq!(parse(body).unwrap_err().to_string(), message);
    }
    let path = PtxInfo::parse("kernels/scale.ptx").unwrap_err();
    assert_eq!(
        path.to_string(),
        "line 1 of the PTX: expected `.version MAJOR.MINOR`"
    );
}

#[test]
fn deep_nesting_needs_no_stack() {
    let body = format!(".entry k {}{}", "{".repeat(1 << 20), "}".repeat(1 << 20));
    assert_eq!(parse(&body).unwrap().kernels().len(), 1);
}
