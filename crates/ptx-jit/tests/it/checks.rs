//! The checks of a launch.

use ptx_jit::{Arg, LaunchConfig, Mismatch, PtxInfo, args};

const PTX: &str = ".version 8.0 .target sm_70
    .entry scale(.param .u64 data, .param .f32 factor, .param .u32 n) .maxntid 256, 1, 1 {}
    .entry opaque(.param .b32 bits, .param .align 4 .b8 pair[8], .param .u64 .ptr out) {}
    .entry tiled() .reqntid 16, 8 {}
    .entry plain() {}";

fn check(
    kernel: &str,
    grid_dim: (u32, u32, u32),
    block_dim: (u32, u32, u32),
    args: &[Arg<'_>],
) -> Result<(), Mismatch> {
    let config = LaunchConfig {
        grid_dim,
        block_dim,
        shared_mem_bytes: 0,
    };
    PtxInfo::parse(PTX)
        .unwrap()
        .kernel(kernel)
        .unwrap()
        .check(&config, args)
}

fn refusal(kernel: &str, args: &[Arg<'_>]) -> String {
    check(kernel, (1, 1, 1), (32, 1, 1), args)
        .unwrap_err()
        .to_string()
}

#[test]
fn an_f64_for_a_float_names_the_parameter() {
    let message = refusal("scale", &args![0_u64, 2.0, 3_u32]);
    assert_eq!(
        message,
        "parameter 1, `factor`: expected 4-byte float, got 8-byte float"
    );
}

#[test]
fn one_argument_too_few_names_the_missing_one() {
    let message = refusal("scale", &args![0_u64, 2.0_f32]);
    assert_eq!(
        message,
        "it takes 3 arguments and got 2: the first one missing is `n` (4-byte integer)"
    );
    assert_eq!(
        refusal("plain", &args![1]),
        "it takes 0 arguments and got 1"
    );
}

#[test]
fn kinds_and_sizes_must_both_match() {
    let wrong = [
        (
            args![0_u64, 2, 3_u32],
            "`factor`: expected 4-byte float, got 4-byte integer",
        ),
        (
            args![0_u64, 2.0_f32, 3.0_f32],
            "`n`: expected 4-byte integer, got 4-byte float",
        ),
        (
            args![0_u64, 2.0_f32, 3_usize],
            "`n`: expected 4-byte integer, got 8-byte integer",
        ),
        (
            args![1.0_f64, 2.0_f32, 3],
            "`data`: expected 8-byte integer, got 8-byte float",
        ),
        (
            args![0_u64, Arg::input(&[2.0_f32]), 3],
            "`factor`: expected 4-byte float, got 8-byte pointer",
        ),
    ];
    for (args, expected) in wrong {
        let message = refusal("scale", &args);
        assert!(message.ends_with(expected), "{message}");
    }
    assert!(
        refusal("opaque", &args![1, Arg::value(&[0_u32; 3]), 0_u64])
            .ends_with("got 12-byte struct")
    );
    assert!(
        refusal("opaque", &args![1, 0_u64, 0.0])
            .ends_with("expected 8-byte pointer, got 8-byte float")
    );
}

#[test]
fn what_ptx_leaves_open_is_accepted() {
    let fits = |kernel, args: &[Arg<'_>]| check(kernel, (1, 1, 1), (32, 1, 1), args).unwrap();
    fits("scale", &args![Arg::input(&[1.0_f32]), 2.0_f32, -3]);
    fits("opaque", &args![1.0_f32, Arg::value(&[1_u32, 2]), 0_u64]);
    fits("opaque", &args![1_u32, 2.0_f64, Arg::output(&mut [0_u8])]);
}

#[test]
fn the_block_must_fit_the_launch_bounds() {
    let scale = |block| check("scale", (1, 1, 1), block, &args![0_u64, 2.0_f32, 3]);
    assert_eq!(scale((16, 16, 1)), Ok(()));
    assert_eq!(
        scale((257, 1, 1)).unwrap_err().to_string(),
        "the block has 257 threads, and the kernel's limit is 256"
    );
    assert_eq!(check("tiled", (1, 1, 1), (16, 8, 1), &args![]), Ok(()));
    assert!(matches!(
        check("tiled", (1, 1, 1), (128, 1, 1), &[]),
        Err(Mismatch::RequiredBlock { .. })
    ));
}

#[test]
fn the_grid_and_the_block_must_fit_the_hardware() {
    const MAX: u32 = u32::MAX;
    assert_eq!(
        check("plain", (MAX / 2, 65_535, 65_535), (1, 16, 64), &[]),
        Ok(())
    );
    for grid in [
        (0, 1, 1),
        (MAX / 2 + 1, 1, 1),
        (1, 65_536, 1),
        (1, 1, 65_536),
    ] {
        assert!(
            matches!(
                check("plain", grid, (1, 1, 1), &[]),
                Err(Mismatch::Grid { .. })
            ),
            "{grid:?}"
        );
    }
    for block in [(1, 0, 1), (1, 1, 65)] {
        assert!(
            matches!(
                check("plain", (1, 1, 1), block, &[]),
                Err(Mismatch::Block { .. })
            ),
            "{block:?}"
        );
    }
    for block in [(1025, 1, 1), (MAX, MAX, MAX)] {
        assert!(
            matches!(
                check("plain", (1, 1, 1), block, &[]),
                Err(Mismatch::TooManyThreads { .. })
            ),
            "{block:?}"
        );
    }
}
