//! Gradients that any rank can make for any other, and measures of error.

/// Seeded noise of variance 1, nearly normal.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = (seed + 1).wrapping_mul(0xd134_2543_de82_ef95);
    let next = |_| {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (state ^ state >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let x = (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let sum = (x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48);
        (sum as f32 / 65535.0 - 2.0) * 3.0_f32.sqrt()
    };
    (0..len).map(next).collect()
}

pub(crate) fn mean(inputs: &[Vec<f32>]) -> Vec<f32> {
    let sum = |i: usize| inputs.iter().map(|input| f64::from(input[i])).sum::<f64>();
    let mean = |i| (sum(i) / inputs.len() as f64) as f32;
    (0..inputs[0].len()).map(mean).collect()
}

/// Squared error over squared norm.
pub(crate) fn error(actual: &[f32], exact: &[f32]) -> f64 {
    assert_eq!(actual.len(), exact.len());
    let square = |value: f32| f64::from(value).powi(2);
    let lost: f64 = actual.iter().zip(exact).map(|(a, b)| square(a - b)).sum();
    lost / exact.iter().map(|&b| square(b)).sum::<f64>().max(1e-300)
}

pub(crate) fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
