//! The linker.

use std::ffi::CString;
use std::fs;
use std::ptr::null_mut;

use gpu_device::cudarc::driver::sys::{self, CUjit_option};
use ptx_jit::{Arch, Arg, Compiler, Error, Format, Input, Linker, Module, Program, Target, args};

use crate::{KERNELS, one_block, stream};

const CALLER: &str = include_str!("../data/caller.ptx");
const CALLEE: &str = ".version 7.0\n.target sm_70\n.address_size 64
    .visible .func (.param .b32 result) twice(.param .b32 x) {
        .reg .b32 %x; ld.param.b32 %x, [x]; add.u32 %x, %x, %x; st.param.b32 [result], %x; ret;
    }";

fn assert_doubles(callee: Input<'_>) {
    let stream = stream();
    let linker = Linker::new().input(Input::ptx(CALLER)).input(callee);
    let linked = linker
        .link(stream.context())
        .unwrap_or_else(|error| panic!("{linker:?}: {error}"));
    let kernel = linked
        .load(stream.context())
        .unwrap()
        .kernel("double_it")
        .unwrap();
    let mut value = [21_u32];
    // SAFETY: the kernel replaces one `u32`.
    unsafe { kernel.launch(&stream, one_block(1), args![Arg::in_out(&mut value)]) }.unwrap();
    assert_eq!(value, [42], "{linker:?}");
}

fn link_error(input: Input<'_>) -> Error {
    Linker::new()
        .input(input)
        .link(stream().context())
        .unwrap_err()
}

/// A kernel with this many faults, a line each.
fn faulty(lines: usize) -> String {
    let body: String = (0..lines)
        .map(|line| format!("mov.u32 %x, missing_{}_{line};\n", "x".repeat(100)))
        .collect();
    format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry k() {{ .reg .b32 %x;\n{body} }}"
    )
}

#[test]
#[ignore = "needs a GPU"]
fn one_ptx_unit_calls_another() {
    assert_doubles(Input::ptx(CALLEE));
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_links_from_memory_and_from_a_file() {
    let program =
        Program::new(include_str!("../data/twice.cu")).option("--relocatable-device-code=true");
    let target = Target::Cubin(Arch::of(stream().context()).unwrap());
    let compiled = Compiler::find()
        .unwrap()
        .with_cache(None)
        .compile(&program, target)
        .unwrap();
    let saved_on_windows = format!("\u{feff}// café\r\n{}", CALLEE.replace('\n', "\r\n"));
    let inputs: [(_, &[u8]); 5] = [
        (Format::Ptx, saved_on_windows.as_bytes()),
        (Format::Cubin, compiled.cubin().unwrap()),
        (Format::Fatbin, include_bytes!("../data/twice.fatbin")),
        (Format::Object, include_bytes!("../data/twice.o")),
        (Format::Library, include_bytes!("../data/libtwice.a")),
    ];
    for (format, bytes) in inputs {
        assert_doubles(Input::bytes(format, bytes));
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        assert_doubles(Input::file(format, file.path()).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn options_reach_the_compiler() {
    // Sixty values are live at once, which takes more registers than the limit below.
    let each = |line: &dyn Fn(u32) -> String| (0..60).map(line).collect::<String>();
    let ptx = format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry hungry(.param .u64 p) {{
        .reg .b64 %p; .reg .b32 %v<60>; ld.param.u64 %p, [p]; {} {} ret; }}",
        each(&|i| format!("ld.volatile.global.u32 %v{i}, [%p+{}];\n", 4 * i)),
        each(&|i| format!("st.volatile.global.u32 [%p+{}], %v{};\n", 4 * i, 59 - i)),
    );
    let stream = stream();
    let context = stream.context();
    let linker = || Linker::new().input(Input::ptx(&ptx));
    let hungry = |linker: Linker<'_>| {
        linker
            .link(context)
            .unwrap()
            .load(context)
            .unwrap()
            .kernel("hungry")
            .unwrap()
    };

    let (free, limited) = (hungry(linker()), hungry(linker().max_registers(32)));
    assert!(
        free.registers() >= 60 && free.local_bytes() == 0,
        "{free:?}"
    );
    assert!(
        limited.registers() <= 32 && limited.local_bytes() > 0,
        "{limited:?}"
    );

    let (quiet, verbose) = (
        linker().link(context).unwrap(),
        linker().verbose(true).link(context).unwrap(),
    );
    assert_eq!((quiet.info_log(), quiet.error_log()), ("", ""));
    assert!(
        verbose.info_log().contains("hungry") && verbose.info_log().contains("registers"),
        "{}",
        verbose.info_log()
    );
    assert!(!quiet.wall_time().is_zero());

    let cubin = |linker: Linker<'_>| linker.link(context).unwrap().cubin().to_vec();
    let sample = || Linker::new().input(Input::ptx(KERNELS));
    assert!(cubin(sample().optimization_level(0)).len() > cubin(sample()).len());
    let has_lines = |cubin: Vec<u8>| cubin.windows(19).any(|name| name == b".nv_debug_line_sass");
    assert_eq!(
        [false, true].map(|keep| has_lines(cubin(linker().line_info(keep)))),
        [false, true]
    );

    for wrong in [linker().optimization_level(5), Linker::new()] {
        assert!(matches!(
            wrong.link(context),
            Err(Error::InvalidInput { .. })
        ));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ptx_newer_than_the_driver_is_refused() {
    let error = link_error(Input::ptx(&CALLEE.replace("7.0", "9.9")));
    println!("{error}");
    let Error::PtxTooNew {
        ptx,
        supported: Some(supported),
        driver,
        ..
    } = &error
    else {
        panic!("{error:?}")
    };
    assert!(supported < ptx && *driver == gpu_device::driver_version().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn a_cubin_for_another_card_is_refused() {
    let stream = stream();
    let context = stream.context();
    let gpu = Arch::of(context).unwrap();
    let other = Arch::sm(if gpu.number() / 10 == 8 { 90 } else { 80 });
    let linked = Linker::new()
        .input(Input::ptx(KERNELS))
        .target(other)
        .link(context)
        .unwrap();
    let program =
        Program::new(include_str!("../data/twice.cu")).option("--relocatable-device-code=true");
    let unit = Compiler::find()
        .unwrap()
        .with_cache(None)
        .compile(&program, Target::Cubin(other))
        .unwrap();

    for error in [
        linked.load(context).unwrap_err(),
        Module::from_cubin(context, linked.cubin()).unwrap_err(),
        link_error(Input::bytes(Format::Cubin, unit.cubin().unwrap())),
    ] {
        let expected = format!("built for {other}, but the GPU is {gpu}; compile it for {gpu}");
        assert!(error.to_string().contains(&expected), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_syntax_error_and_an_unresolved_symbol_are_in_the_error() {
    let syntax =
        link_error(Input::ptx(&CALLEE.replace("ret;", "ret ret ret;")).named("callee.ptx"))
            .to_string();
    assert!(
        syntax.starts_with("cannot link callee.ptx") && syntax.contains("line 5"),
        "{syntax}"
    );
    let unresolved = link_error(Input::ptx(CALLER));
    assert!(
        unresolved.log().is_some_and(|log| log.contains("twice")),
        "{unresolved}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_log_is_whole() {
    for lines in [100, 3000] {
        let error = link_error(Input::ptx(&faulty(lines)));
        let log = error.log().unwrap();
        let end = &log[log.len().saturating_sub(500)..];
        assert!(
            log.len() > 100 * lines,
            "{} bytes, ending in {end}",
            log.len()
        );
        assert!(
            log.contains(&format!("x_{}'", lines - 1)) && log.contains("aborted"),
            "{end}"
        );
    }
}

/// The same link through the bare driver calls, as a control.
fn fail_bare(ptx: &str, frees_the_linker: bool) {
    let ptx = CString::new(ptx).unwrap();
    let (image, length) = (ptx.as_ptr().cast_mut().cast(), ptx.count_bytes() + 1);
    let mut log = vec![0_u8; 1 << 16];
    let mut keys = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let mut values = [
        log.as_mut_ptr().cast(),
        std::ptr::without_provenance_mut(log.len()),
    ];
    let (mut state, format) = (null_mut(), sys::CUjitInputType::CU_JIT_INPUT_PTX);
    // SAFETY: the options, the log and the text outlive every use of the state.
    unsafe {
        sys::cuLinkCreate_v2(2, keys.as_mut_ptr(), values.as_mut_ptr(), &mut state)
            .result()
            .unwrap();
        let added = sys::cuLinkAddData_v2(
            state,
            format,
            image,
            length,
            c"bare".as_ptr(),
            0,
            null_mut(),
            null_mut(),
        );
        let linked = added
            .result()
            .and_then(|()| sys::cuLinkComplete(state, &mut null_mut(), &mut 0).result());
        assert!(linked.is_err());
        if frees_the_linker {
            sys::cuLinkDestroy(state).result().unwrap();
        }
    }
}

/// The driver itself keeps some memory after a failed link, so the measure is what is added to that.
#[test]
#[ignore = "needs a GPU"]
fn failed_links_leak_nothing_of_ours_unsanitized() {
    let resident_kb = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .unwrap();
        line.trim_end_matches("kB").trim().parse::<i64>().unwrap()
    };
    let (stream, syntax) = (stream(), faulty(100));
    let growth_kb = |fail: &dyn Fn(&str)| {
        let [warm, after] = [20, 200].map(|rounds| {
            (0..rounds).for_each(|_| [&syntax, CALLER].into_iter().for_each(fail));
            resident_kb()
        });
        after - warm
    };
    let ours = growth_kb(&|ptx| {
        drop(
            Linker::new()
                .input(Input::ptx(ptx))
                .link(stream.context())
                .unwrap_err(),
        )
    });
    let [freed, leaked] = [true, false].map(|frees| growth_kb(&|ptx| fail_bare(ptx, frees)));
    println!(
        "400 failed links: {ours} KB; bare calls {freed} KB, or {leaked} KB if the linker is not freed"
    );
    // Leaking the long logs alone would add over 3,000 KB.
    assert!(ours < freed + 2000 && freed + 2000 < leaked);
}
