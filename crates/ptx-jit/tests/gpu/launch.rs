//! Launches, with every kind of argument.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gpu_device::{CudaContext, DevicePtr};
use ptx_jit::{Arg, Error, LaunchConfig, Mismatch, Module, args};

use crate::{kernels, one_block, stream};

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Affine {
    scale: f32,
    shift: f32,
    count: u32,
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it forwards every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
#[ignore = "needs a GPU"]
fn scalars_of_every_width_and_a_4_kb_struct_arrive() {
    let (stream, module) = kernels();
    let mut sum = [0.0_f64];
    let args = args![
        Arg::output(&mut sum),
        true,
        -2_i8,
        -300_i16,
        70_000,
        1_u64 << 40,
        0.5_f32,
        0.25
    ];
    // SAFETY: the kernel writes one double.
    unsafe {
        module
            .kernel("scalars")
            .unwrap()
            .launch(&stream, one_block(1), args)
    }
    .unwrap();
    assert_eq!(sum, [(1_u64 << 40) as f64 + 69_699.75]);

    let (table, mut found) = (
        std::array::from_fn::<u32, 1000, _>(|i| 3 * i as u32),
        [0_u32],
    );
    let args = vec![Arg::output(&mut found), 999.into(), Arg::value(&table)];
    // SAFETY: the index is within the table, and the kernel writes one `u32`.
    unsafe {
        module
            .kernel("look_up")
            .unwrap()
            .launch(&stream, one_block(1), args)
    }
    .unwrap();
    assert_eq!(found, [2997]);
}

#[test]
#[ignore = "needs a GPU"]
fn host_slices_go_up_and_come_down() {
    let (stream, module) = kernels();
    let affine = module.kernel("affine").unwrap();
    for count in [0, 1, 100_001] {
        let input: Vec<f32> = (0..count).map(|i| i as f32).collect();
        let mut output = vec![-1.0_f32; input.len() + 1];
        let by = Affine {
            scale: 2.0,
            shift: 1.0,
            count,
        };
        let args = args![
            Arg::output(&mut output),
            Arg::input(&input),
            Arg::value(&by)
        ];
        // SAFETY: both slices hold `count` floats.
        unsafe { affine.launch(&stream, affine.config_for(input.len()).unwrap(), args) }.unwrap();
        assert_eq!(
            output.pop(),
            Some(0.0),
            "what the kernel leaves alone is zero"
        );
        assert!(output.iter().zip(&input).all(|(y, x)| *y == 2.0 * x + 1.0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn slices_views_and_addresses_are_passed_without_allocating() {
    let (stream, module) = kernels();
    let input = stream.clone_htod(&[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
    let mut output = stream.alloc_zeros::<f32>(6).unwrap();
    let address = input.device_ptr(&stream).0;
    let by = Affine {
        scale: 10.0,
        shift: 0.0,
        count: 2,
    };
    module.kernel("affine").unwrap();
    // cudarc allocates when it looks up `cuLaunchKernel`, once in a process.
    let other = module.kernel("count").unwrap();
    // SAFETY: the kernel takes nothing, and writes only its module's counter.
    unsafe { other.launch(&stream, one_block(1), args![]) }.unwrap();

    let before = ALLOCATIONS.get();
    let affine = module.kernel("affine").unwrap();
    // SAFETY: each buffer holds at least two floats, and `input` outlives the kernels.
    unsafe {
        let config = one_block(32);
        affine
            .launch(&stream, config, args![&mut output, &input, Arg::value(&by)])
            .unwrap();
        affine
            .launch(
                &stream,
                config,
                args![
                    &mut output.slice_mut(2..),
                    &input.slice(2..),
                    Arg::value(&by)
                ],
            )
            .unwrap();
        affine
            .launch(
                &stream,
                config,
                args![
                    Arg::device_mut(&mut output.slice_mut(4..)),
                    address + 4,
                    Arg::value(&by)
                ],
            )
            .unwrap();
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(
        stream.clone_dtoh(&output).unwrap(),
        [10.0, 20.0, 30.0, 40.0, 20.0, 30.0]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn launches_on_two_streams_are_ordered_by_their_slices_unsanitized() {
    const COUNT: u32 = 1 << 24;
    let (first, module) = kernels();
    let second = first.context().new_stream().unwrap();
    let affine = module.kernel("affine").unwrap();
    let (config, by) = (
        affine.config_for(COUNT as usize).unwrap(),
        Affine {
            scale: 1.0,
            shift: 1.0,
            count: COUNT,
        },
    );
    let [mut a, mut b] = [(); 2].map(|()| first.alloc_zeros::<f32>(COUNT as usize).unwrap());
    for _ in 0..50 {
        // SAFETY: both buffers hold `COUNT` floats.
        unsafe {
            affine
                .launch(&first, config, args![&mut b, &a, Arg::value(&by)])
                .unwrap();
            affine
                .launch(&second, config, args![&mut a, &b, Arg::value(&by)])
                .unwrap();
        }
    }
    assert!(
        first
            .clone_dtoh(&a)
            .unwrap()
            .iter()
            .all(|&value| value == 100.0)
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_launch_does_not_run_and_threads_share_a_kernel() {
    let (stream, module) = kernels();
    let count = module.kernel("count").unwrap();
    let foreign = CudaContext::new_non_primary(0, 0).unwrap().default_stream();
    // SAFETY: the kernel touches only its own counter.
    let refusals = unsafe {
        [
            count.launch(&stream, one_block(1), args![1.0]),
            count.launch(&stream, one_block(2048), args![]),
            count.launch(&foreign, one_block(1), args![]),
        ]
    };
    let mismatches = refusals.map(|refusal| match refusal {
        Err(Error::Launch { mismatch, .. }) => mismatch,
        other => panic!("{other:?}"),
    });
    use Mismatch::{ForeignStream, TooManyArguments, TooManyThreads};
    assert!(matches!(
        mismatches,
        [
            TooManyArguments { .. },
            TooManyThreads { .. },
            ForeignStream
        ]
    ));

    std::thread::scope(|scope| {
        for _ in 0..4 {
            // SAFETY: as above.
            scope.spawn(|| unsafe { count.launch(&stream, one_block(10), args![]) }.unwrap());
        }
    });
    assert_eq!(
        module
            .global("launches")
            .unwrap()
            .read::<u32>(&stream)
            .unwrap(),
        [40]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_triton_kernel_runs_with_its_required_block() {
    let stream = stream();
    // The sample's debug sections were emptied of the paths in them.
    let (ptx, _) = include_str!("../data/triton.ptx")
        .split_once(".section")
        .unwrap();
    let add = Module::from_ptx(stream.context(), ptx)
        .unwrap()
        .kernel("add")
        .unwrap();
    let config @ LaunchConfig {
        block_dim: (128, 1, 1),
        ..
    } = add.config_for(3).unwrap()
    else {
        panic!()
    };
    let mut out = [0.0_f32; 3];
    let args = args![
        Arg::input(&[1.0_f32, 2.0, 3.0]),
        Arg::output(&mut out),
        0.5_f32,
        3,
        true,
        0_u64,
        0_u64
    ];
    // SAFETY: both slices hold three floats, and the kernel uses no scratch memory.
    unsafe { add.launch(&stream, config, args) }.unwrap();
    assert_eq!(out, [-1.5, -2.5, -3.5]);
}
