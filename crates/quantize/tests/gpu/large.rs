//! Sizes at which 32-bit indices and f32 counts give out, and lists that are used again.

use quantize::{
    Codec, ColumnScales, Cpu, Decode, Encode, Error, Layout, Residual, SEEDS_IN_A_STEP,
};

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
fn runs_of_blocks_match_single_blocks_and_the_cpu_unsanitized() {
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
    let mut scales = ColumnScales::default();
    for (codec, len) in ROTATED
        .into_iter()
        .zip([3, 32, 300, 768, 1100, 3200, 50_257])
    {
        builder
            .tensor_by_rows_and_columns(codec, &[1_200_000 / len, len], scales.add([16, len], &[0]))
            .unwrap();
    }
    let layout = builder.build();
    let mut values = uneven_rows::<f32>(1, [layout.len().div_ceil(500), 500], 1.0);
    values.truncate(layout.len());
    let levels = Vec::from_iter((0..scales.levels_len()).map(|i| (i % 251) as u8 & 0x33));
    let factors = Some(Path::from(Engine::Reference).merge(&scales, &levels).1);
    let [gpu, cpu] = [crate::gpu(), Engine::Cpu(Cpu::new())].map(|engine| Path {
        factors: factors.clone(),
        ..engine.into()
    });
    let inputs = [1, 2].map(|seed| gpu.encode(&layout, seed, &values, None));
    // In a layout of fewer values, each warp takes one block.
    let cuts = Vec::from_iter((0..=5).map(|i| layout.boundary(i * layout.len() / 5)));
    for range in cuts.windows(2).map(|ends| ends[0]..ends[1]) {
        let alone = gpu.encode(
            &layout.slice(range.clone()).unwrap(),
            1,
            &values[range.clone()],
            None,
        );
        assert_same_bytes(
            &alone,
            &inputs[0][layout.packed_range(range).unwrap()],
            "a run",
        );
    }
    let (sum, inputs) = (Decode::new(&layout).seed(1).inputs(2), inputs.concat());
    let [sum_on_gpu, expected] =
        [&gpu, &cpu].map(|path| path.try_decode(sum.factor(0.5), &inputs, &values).unwrap());
    assert_same(&sum_on_gpu, &expected, "a sum");
    assert!(error(&values, &expected) < 0.3);
    let recoded = gpu
        .recode::<f32>(sum.factor(0.5), &inputs, (&layout, 3), None)
        .unwrap();
    assert_same_bytes(
        &recoded,
        &gpu.encode(&layout, 3, &expected, None),
        "a recode",
    );
    let [decoded, expected] = [&gpu, &cpu].map(|path| path.decode::<f32>(&layout, 3, &recoded));
    assert_same(&decoded, &expected, "decoded");
}

#[test]
#[ignore = "needs a GPU"]
fn steps_on_the_gpu_advance_the_seed() {
    let (path, layout) = (
        Path::from(crate::gpu()),
        Layout::new::<f32>(Codec::Rot4, &[3000]).unwrap(),
    );
    let Engine::Gpu(_, stream) = &path.engine else {
        unreachable!()
    };
    let (steps, values) = (
        stream.clone_htod(&[5_u64]).unwrap(),
        gaussian::<f32>(1, 3000, 1.0),
    );
    let advanced = 9 + 5 * SEEDS_IN_A_STEP;
    let how = Encode::new(&layout).seed(9).steps(&steps);
    let packed = path
        .try_encode(how, &values, None, layout.packed_len())
        .unwrap();
    assert_same_bytes(
        &packed,
        &path.encode(&layout, advanced, &values, None),
        "an encode",
    );
    for inputs in [1, 2, 16] {
        let (sum, packed) = (Decode::new(&layout).inputs(inputs), packed.repeat(inputs));
        let [actual, expected] = [sum.seed(9).steps(&steps), sum.seed(advanced)]
            .map(|how| path.try_decode(how, &packed, &values).unwrap());
        assert_same(&actual, &expected, "a sum");
    }
    let refused = Path::from(Engine::Cpu(Cpu::new())).try_encode(how, &values, None, packed.len());
    assert!(matches!(refused, Err(Error::InvalidOption { .. })));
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
    let flat = Path::from(crate::gpu());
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
            &flat.encode(&layout, 1, &values, None),
            "a list",
        );
    }
}
