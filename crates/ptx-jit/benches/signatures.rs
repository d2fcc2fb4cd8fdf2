//! Shows that reading signatures takes time linear in the input, whatever its shape.

use std::hint::black_box;

use ptx_jit::PtxInfo;

const HEADER: &str = ".version 8.0\n.target sm_70\n";

/// Text of about `bytes` bytes, and the number of kernels in it.
fn input(shape: &str, bytes: usize) -> (String, usize) {
    let fill = |unit: &str| (unit.repeat(bytes / unit.len()), bytes / unit.len());
    let (body, kernels) = match shape {
        "nvcc's output" => {
            let (_, sample) = include_str!("../tests/data/nvcc12.ptx")
                .split_once(".address_size 64")
                .unwrap();
            let (body, copies) = fill(sample);
            (body, copies * sample.matches(".visible .entry").count())
        }
        "empty kernels" => fill(".entry k(.param .u64 a, .param .f32 b) {}\n"),
        "one parameter list" => (
            format!(".entry k({}.param .u32 z) {{}}", fill(".param .u32 a,\n").0),
            1,
        ),
        "nested braces" => (
            format!(
                ".entry k() {}{}",
                "{".repeat(bytes / 2),
                "}".repeat(bytes / 2)
            ),
            1,
        ),
        _ => (fill("/* { */ // }\n").0, 0),
    };
    (format!("{HEADER}{body}"), kernels)
}

/// On a busy machine the wall clock would count against the longer run, which is preempted more.
fn cpu_milliseconds() -> f64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes one `timespec`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    assert_eq!(status, 0);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

fn best_milliseconds(shape: &str, bytes: usize) -> f64 {
    let (text, kernels) = input(shape, bytes);
    assert_eq!(PtxInfo::parse(&text).unwrap().kernels().len(), kernels);
    let time = |_| {
        let start = cpu_milliseconds();
        let _info = black_box(PtxInfo::parse(black_box(&text)));
        cpu_milliseconds() - start
    };
    (0..9).map(time).fold(f64::INFINITY, f64::min)
}

fn main() {
    println!(
        "{:20} {:>9} {:>10} {:>6}",
        "input", "5 MB, ms", "50 MB, ms", "ratio"
    );
    for shape in [
        "nvcc's output",
        "empty kernels",
        "one parameter list",
        "nested braces",
        "comments",
    ] {
        let [small, large] = [5_000_000, 50_000_000].map(|bytes| best_milliseconds(shape, bytes));
        println!("{shape:20} {small:9.1} {large:10.1} {:6.1}", large / small);
    }
}
