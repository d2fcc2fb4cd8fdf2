//! Sizes at which 32-bit indices and f32 counts give out, and lists that are used again.

use quantize::{Codec, Cpu, Decode, Encode, Layout, Residual};

use crate::common::data::{ROTATED, assert_same, assert_same_bytes, error, gaussian, uneven_rows};
use crate::common::path::{Engine, Path};

#[test]
#[ignore = "needs a GPU"]
fn two_billion_values_are_right_to_the_last_unsanitized() {
    const LEN: usize = (1 << 31) + 5;
    // A prime, so that a value that lands in the wrong place is seen.
    const PERIOD: usize = 16_777_213;
    let Engine::Gpu(gpu, stream) = crate::gpu() else {
        unreachable!()
    };
    let pattern = gaussian::<f32>(1, PERIOD, 1.0);
    let (mut values, mut decoded) = (
        stream.alloc_zeros(LEN).unwrap(),
        stream.alloc_zeros::<f32>(LEN).unwrap(),
    );
    let repeated = stream.clone_htod(&pattern).unwrap();
    for start in (0..LEN).step_by(PERIOD) {
        let len = PERIOD.min(LEN - start);
        stream
            .memcpy_dtod(
                &repeated.slice(..len),
                &mut values.slice_mut(start..start + len),
            )
            .unwrap();
    }

    let cases = [
        (Codec::Rot4, vec![LEN], 0.013),
        (Codec::Cntk8, vec![LEN], 2e-4),
        (Codec::Cntk1Mean, vec![LEN], 0.38),
        (Codec::Cntk8, vec![(1 << 31) / 5 + 1, 5], 2e-4),
    ];
    for (codec, shape, limit) in cases {
        let layout = Layout::new::<f32>(codec, &shape).unwrap();
        let (len, mut packed) = (
            layout.len(),
            stream.alloc_zeros::<u8>(layout.packed_len()).unwrap(),
        );
        stream.memset_zeros(&mut decoded).unwrap();
        gpu.encode(
            &stream,
            Encode::new(&layout),
            &values.slice(..len),
            Residual::None,
            &mut packed,
        )
        .unwrap();
        gpu.decode(
            &stream,
            Decode::new(&layout),
            &packed,
            &mut decoded.slice_mut(..len),
        )
        .unwrap();
        for start in [0, (1 << 30) - 50_000, len - 100_000] {
            let window = stream
                .clone_dtoh(&decoded.slice(start..start + 100_000))
                .unwrap();
            let exact: Vec<f32> = (start..start + 100_000)
                .map(|i| pattern[i % PERIOD])
                .collect();
            let whole = error(&exact, &window);
            assert!(whole < limit, "{codec} on {shape:?} from {start}: {whole}");
            let last = error(&exact[99_995..], &window[99_995..]);
            assert!(
                last < (20.0 * limit).min(0.99),
                "{codec} on {shape:?}, five values before {}: {last}",
                start + 100_000
            );
        }
        let tail = layout.boundary(len - 5000)..len;
        if tail.start > 0 {
            let bytes = stream
                .clone_dtoh(&packed.slice(layout.packed_range(tail.clone()).unwrap()))
                .unwrap();
            let on_cpu = Path::from(Engine::Cpu(Cpu::new())).decode::<f32>(
                &layout.slice(tail.clone()).unwrap(),
                0,
                &bytes,
            );
            assert_same(
                &stream.clone_dtoh(&decoded.slice(tail)).unwrap(),
                &on_cpu,
                codec.name(),
            );
        }
    }
}

/// From 2^24 values on, a warp takes a run of blocks, which may end early at a tensor's end.
#[test]
#[ignore = "needs a GPU"]
fn runs_of_blocks_match_the_cpu_unsanitized() {
    let mut builder = Layout::builder::<f32>();
    for (i, &codec) in Codec::ALL
        .iter()
        .filter(|codec| !codec.is_cntk())
        .cycle()
        .take(15)
        .enumerate()
    {
        builder
            .tensor(
                codec,
                &[if i < 10 {
                    2_600_001 + 1024 * i
                } else {
                    1025 * i
                }],
            )
            .unwrap();
    }
    for (codec, len) in ROTATED
        .into_iter()
        .zip([3, 32, 300, 768, 1100, 3200, 50_257])
    {
        builder
            .tensor_by_rows(codec, &[1_200_000 / len, len])
            .unwrap();
    }
    let layout = builder.build();
    let mut values = uneven_rows::<f32>(1, [layout.len().div_ceil(500), 500], 1.0);
    values.truncate(layout.len());
    let [gpu, cpu] = [crate::gpu(), Engine::Cpu(Cpu::new())].map(|engine| {
        let (path, mut residual) = (Path::from(engine), values.clone());
        let inputs = [
            path.encode(&layout, 1, &values, None),
            path.encode(&layout, 2, &values, Some(&mut residual)),
        ]
        .concat();
        let sum = Decode::new(&layout).seed(1).inputs(2);
        let recoded = path
            .recode(sum, &inputs, (&layout, 3), Some(&mut residual))
            .unwrap();
        let decoded = [
            path.decode(&layout, 3, &recoded),
            path.try_decode(sum, &inputs, &values).unwrap(),
            residual,
        ];
        ([inputs, recoded].concat(), decoded.concat())
    });
    assert_same_bytes(&gpu.0, &cpu.0, "packed");
    assert_same(&gpu.1, &cpu.1, "decoded");
}

/// The sanitizers skip this test: memcheck accepts it, but it does not finish under racecheck.
#[test]
#[ignore = "needs a GPU"]
fn threads_on_the_per_thread_stream_share_no_scratch_unsanitized() {
    let Engine::Gpu(gpu, _) = crate::gpu() else {
        unreachable!()
    };
    let mut builder = Layout::builder::<f32>();
    builder
        .tensor(Codec::Cntk4, &[70_000])
        .unwrap()
        .tensor(Codec::Rot4, &[9])
        .unwrap();
    let layout = builder.tensor(Codec::Rot1, &[2000]).unwrap().build();
    let run = |scale: f64| {
        let values = gaussian::<f32>(1, layout.len(), scale);
        let expected = Path::from(crate::gpu()).encode(&layout, 0, &values, None);
        let path = Path::from(Engine::Gpu(gpu.clone(), gpu.context().per_thread_stream()));
        for _ in 0..10 {
            assert_same_bytes(
                &path.encode(&layout, 0, &values, None),
                &expected,
                "a thread",
            );
        }
    };
    std::thread::scope(|scope| {
        for scale in [1.0, 2.0, 3.0, 4.0] {
            scope.spawn(move || run(scale));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_list_follows_its_tensors_when_they_move() {
    let lens: Vec<usize> = (0..1100).map(|i| 1 + i * 7 % 2100).collect();
    let mut builder = Layout::builder::<f32>();
    for &len in &lens {
        builder.tensor(Codec::Rot2, &[len]).unwrap();
    }
    let layout = builder.build();
    let cpu = Path::from(Engine::Cpu(Cpu::new()));
    // More places than tables are kept for, and then the first again.
    for skew in (0..18).chain([0]) {
        let values = gaussian::<f32>(skew as u64, layout.len(), 1.0);
        let gpu = Path {
            skew: [skew, 0, 0],
            list: Some(lens.clone()),
            ..crate::gpu().into()
        };
        assert_same_bytes(
            &gpu.encode(&layout, 1, &values, None),
            &cpu.encode(&layout, 1, &values, None),
            "a list",
        );
    }
}
