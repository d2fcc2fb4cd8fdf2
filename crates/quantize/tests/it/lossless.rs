//! The lossless codec: every bit comes back, on every path, and damage is never a panic.

use quantize::{Cpu, Error, InstructionSet, ValueType, bf16, reference};

use crate::common::lossless::*;

fn cpus() -> Vec<Cpu> {
    let one = |set| Cpu::new().with_instruction_set(set)?.with_threads(1);
    InstructionSet::available()
        .map(|set| one(set).unwrap())
        .collect()
}

fn as_bf16(values: &[f32]) -> Vec<u8> {
    (values
        .iter()
        .flat_map(|&value| bf16::from_f32(value).to_le_bytes()))
    .collect()
}

/// Checks that all paths write the same bytes and read them back, and returns those bytes.
fn round_trip(kind: ValueType, values: &[u8], base: Option<&[u8]>) -> Vec<u8> {
    let packed = Cpu::new().encode_lossless(kind, values, base).unwrap();
    let start = base.map_or(vec![0xa5; values.len()], <[u8]>::to_vec);
    let mut out = start.clone();
    reference::apply_lossless(kind, &packed, &mut out).unwrap();
    assert!(out == values, "the reference, {kind:?}");
    for cpu in cpus() {
        let name = format!(
            "{}, {kind:?}, {} bytes",
            cpu.instruction_set(),
            values.len()
        );
        assert!(
            cpu.encode_lossless(kind, values, base).unwrap() == packed,
            "{name}"
        );
        out.clone_from(&start);
        match base {
            Some(_) => cpu.apply_lossless(kind, &packed, &mut out).unwrap(),
            None => cpu.decode_lossless(kind, &packed, &mut out).unwrap(),
        }
        assert!(out == values, "{name}");
    }
    let blocks = values.len().div_ceil(BLOCK * kind.size());
    assert!(packed.len() <= values.len() + 4 * blocks);
    packed
}

#[test]
fn weights_come_back_at_every_rate_and_length() {
    weights_at_every_rate_and_length(round_trip);
}

#[test]
fn any_bit_pattern_comes_back_from_any_other() {
    any_bit_pattern_from_any_other(round_trip);
}

#[test]
fn every_pattern_of_16_bits_comes_back_among_weights() {
    let mut values = as_bf16(&trained(16 * BLOCK, 0.0)[0]);
    for (pattern, value) in values.chunks_mut(32).enumerate() {
        value[..2].copy_from_slice(&(pattern as u16).to_le_bytes());
    }
    for kind in [ValueType::Bf16, ValueType::F16] {
        let (cpu, mut out) = (Cpu::new(), vec![0; values.len()]);
        let packed = cpu.encode_lossless(kind, &values, None).unwrap();
        cpu.decode_lossless(kind, &packed, &mut out).unwrap();
        assert!(out == values && packed.len() < values.len());
    }
}

#[test]
fn threads_and_addresses_change_no_byte() {
    let [old, new] = trained(17 * BLOCK + 3, 1e-5).map(|each| [vec![0], as_bf16(&each)].concat());
    let (mut old, new) = (old, &new[1..]);
    let [one, three] = [1, 3].map(|threads| Cpu::new().with_threads(threads).unwrap());
    let packed = one
        .encode_lossless(ValueType::Bf16, new, Some(&old[1..]))
        .unwrap();
    assert!(
        three
            .encode_lossless(ValueType::Bf16, new, Some(&old[1..]))
            .unwrap()
            == packed
    );
    three
        .apply_lossless(ValueType::Bf16, &packed, &mut old[1..])
        .unwrap();
    assert!(old[1..] == *new);
}

/// Bits a value that tell each step's number of bits given the old exponent, and then those bits.
fn entropy(old: &[u8], new: &[u8]) -> f64 {
    let word = |bytes: &[u8]| i16::from_le_bytes([bytes[0], bytes[1]]);
    let mut counts = vec![[0.0_f64; 17]; 256];
    for (old, new) in old.chunks(2).map(word).zip(new.chunks(2).map(word)) {
        let bits = 16 - new.wrapping_sub(old).unsigned_abs().leading_zeros();
        counts[(old >> 7 & 255) as usize][bits as usize] += 1.0;
    }
    let of_exponent = |counts: &[f64; 17]| {
        let all: f64 = counts.iter().sum();
        let sizes = counts.iter().enumerate().filter(|(_, count)| **count > 0.0);
        sizes
            .map(|(bits, count)| count * (bits as f64 + (all / count).log2()))
            .sum::<f64>()
    };
    counts.iter().map(of_exponent).sum::<f64>() / (old.len() / 2) as f64
}

#[test]
fn a_step_takes_within_a_quarter_of_its_entropy_and_weights_alone_shrink_to_seven_tenths() {
    let len = 4 * BLOCK;
    let bits = |values: &[u8], base| {
        let packed = Cpu::new().encode_lossless(ValueType::Bf16, values, base);
        8.0 * packed.unwrap().len() as f64 / len as f64
    };
    let steps = [2.5e-7, 7.5e-7, 5e-6, 7.5e-5].map(|rate| trained(len, rate).map(|v| as_bf16(&v)));
    for [old, new] in &steps {
        let (ours, least) = (bits(new, Some(old)), entropy(old, new));
        assert!(ours < 1.25 * least, "{ours} bits against {least}");
    }
    assert!(bits(&steps[0][0], None) < 0.7 * 16.0);
}

#[test]
fn what_has_not_changed_and_what_is_zero_take_almost_nothing() {
    let weights = as_bf16(&trained(2 * BLOCK, 0.0)[0]);
    assert_eq!(
        round_trip(ValueType::Bf16, &weights, Some(&weights)),
        [0; 8]
    );
    assert!(round_trip(ValueType::F32, &vec![0; 4 * BLOCK], None).len() < 16);
    // A base that is no help costs nothing.
    let other: Vec<_> = weights.iter().map(|byte| byte.reverse_bits()).collect();
    let alone = round_trip(ValueType::Bf16, &weights, None);
    assert!(round_trip(ValueType::Bf16, &weights, Some(&other)) == alone);
}

#[test]
fn wrong_lengths_and_a_missing_base_are_refused_and_change_nothing() {
    let ([old, new], cpu) = (trained(999, 1e-5).map(|v| as_bf16(&v)), Cpu::new());
    let (kind, mut out) = (ValueType::Bf16, old.clone());
    let packed = cpu.encode_lossless(kind, &new, Some(&old)).unwrap();
    assert!(matches!(
        cpu.encode_lossless(kind, &new[1..], None),
        Err(Error::Length { .. })
    ));
    assert!(matches!(
        cpu.encode_lossless(kind, &new, Some(&old[2..])),
        Err(Error::Length { .. })
    ));
    assert!(matches!(
        cpu.decode_lossless(kind, &packed, &mut out),
        Err(Error::NeedsBase)
    ));
    for bad in [
        &packed[..packed.len() - 1],
        &[&packed[..], &[0]].concat(),
        &[],
    ] {
        assert!(matches!(
            cpu.apply_lossless(kind, bad, &mut out),
            Err(Error::Damaged { .. })
        ));
    }
    assert!(out == old);
}

#[test]
fn damaged_bytes_are_refused_by_all_paths_or_decode_alike() {
    let (cpus, mut refused) = (cpus(), 0);
    for (round, (kind, packed, old)) in damaged(1200).enumerate() {
        let mut expected = old.clone();
        let is_read = reference::apply_lossless(kind, &packed, &mut expected).is_ok();
        refused += usize::from(!is_read);
        for cpu in &cpus {
            let mut out = old.clone();
            assert_eq!(
                cpu.apply_lossless(kind, &packed, &mut out).is_ok(),
                is_read,
                "{round}"
            );
            assert!(!is_read || out == expected, "{round}");
        }
    }
    assert!((100..1100).contains(&refused), "{refused}");
}
