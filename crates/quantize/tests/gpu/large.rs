//! Sizes at which 32-bit indices and f32 counts give out, and lists that are used again.

use quantize::{Codec, Cpu, Decode, Encode, Layout, Residual};

use crate::common::data::{assert_same, assert_same_bytes, error, gaussian};
use crate::common::path::{Engine, Path};

#[test]
#[ignore = "needs a GPU"]
fn q8_two_billion_values_are_right_to_the_last_unsanitized() {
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
    for skew in (0..10).chain([0]) {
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
