//! The lossless codec on a GPU, against the CPU's bytes and the reference's verdicts.

use quantize::{Cpu, Gpu, Lossless, ValueType, reference};

use crate::common::lossless::*;
use crate::common::path::Engine;

/// What the GPU makes of `start`, unless it refuses the bytes. They lie at an odd address.
fn unpacked(kind: ValueType, packed: &[u8], start: &[u8], has_base: bool) -> Option<Vec<u8>> {
    let Engine::Gpu(gpu, stream) = crate::gpu() else {
        unreachable!()
    };
    let on_gpu = |bytes: &[u8]| stream.clone_htod(&[&[0; 4], bytes].concat()).unwrap();
    let (packed, mut values) = (on_gpu(&[&[0], packed].concat()), on_gpu(start));
    let (packed, mut refused) = (packed.slice(5..), stream.alloc_zeros::<u32>(1).unwrap());
    let output = &mut values.slice_mut(4..);
    let queued = match has_base {
        true => gpu.apply_lossless(&stream, kind, &packed, output, &mut refused),
        false => gpu.decode_lossless(&stream, kind, &packed, output, &mut refused),
    };
    let is_sound = queued.is_ok() && stream.clone_dtoh(&refused).unwrap() == [0];
    is_sound.then(|| stream.clone_dtoh(&values).unwrap().split_off(4))
}

fn round_trip(kind: ValueType, values: &[u8], base: Option<&[u8]>) -> Vec<u8> {
    let Engine::Gpu(gpu, stream) = crate::gpu() else {
        unreachable!()
    };
    let on_gpu = |bytes: &[u8]| stream.clone_htod(&[&[0; 4], bytes].concat()).unwrap();
    let (new, old) = (on_gpu(values), base.map(on_gpu));
    let (new, old) = (new.slice(4..), old.as_ref().map(|old| old.slice(4..)));
    let tensor = (old.iter()).fold(Lossless::new(kind, &new), |own, old| own.base(old));
    let plan = vec![u64::MAX; Gpu::lossless_plan_len(kind, values.len())];
    let mut plan = stream.clone_htod(&plan).unwrap();
    gpu.plan_lossless(&stream, tensor, &mut plan).unwrap();
    let size = stream.clone_dtoh(&plan).unwrap()[0] as usize;
    let mut packed = on_gpu(&vec![0xa5; size.next_multiple_of(4)]);
    (gpu.encode_lossless(&stream, tensor, &plan, &mut packed.slice_mut(4..))).unwrap();
    let packed = stream.clone_dtoh(&packed).unwrap()[4..4 + size].to_vec();

    let case = format!("{kind:?}, {} bytes", values.len());
    assert!(
        packed == Cpu::new().encode_lossless(kind, values, base).unwrap(),
        "{case}"
    );
    let start = base.map_or(vec![0xa5; values.len()], <[u8]>::to_vec);
    assert!(
        unpacked(kind, &packed, &start, base.is_some()).unwrap() == values,
        "{case}"
    );
    packed
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_writes_the_bytes_of_the_cpu_and_reads_them() {
    weights_at_every_rate_and_length(round_trip);
    any_bit_pattern_from_any_other(round_trip);
    let [old, new] = trained(5 * BLOCK - 1, 1e-4).map(|values| narrowed(&values, 2));
    let zeros = vec![0; old.len()];
    for values in [&old, &new, &zeros] {
        round_trip(ValueType::Bf16, values, Some(&old));
    }
    let changes = round_trip(ValueType::Bf16, &new, Some(&old));
    assert!(unpacked(ValueType::Bf16, &changes, &old, false).is_none());
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_refuses_the_damage_that_the_reference_does() {
    for (round, (kind, packed, old)) in damaged(600).enumerate() {
        let mut expected = old.clone();
        let is_read = reference::apply_lossless(kind, &packed, &mut expected).is_ok();
        assert!(
            unpacked(kind, &packed, &old, true) == is_read.then_some(expected),
            "{round}"
        );
    }
}
