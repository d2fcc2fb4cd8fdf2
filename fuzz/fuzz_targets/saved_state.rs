//! A reducer refuses a state and stays as it was, or takes it whole and can go on from it.

#![no_main]

#[allow(dead_code, reason = "only the checksum's hash is needed")]
#[path = "../../crates/grad-reduce/src/seed.rs"]
mod seed;

use grad_reduce::quantize::Cpu;
use grad_reduce::{Codec, CpuReducer, Group, Policy, Setup, Tensor};

const LEN: usize = 70;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else {
        return;
    };
    let codec = [Codec::Rot4, Codec::Cntk1, Codec::Cntk4][usize::from(choice % 3)];
    let policy = Policy::default().error_feedback(choice & 4 != 0);
    let setup = Setup::new([Tensor::new(&[LEN]).codec(codec)]).policy(policy);
    let mut reducer = CpuReducer::new(&setup, Group::threads(1).remove(0), &Cpu::new()).unwrap();
    check(&mut reducer, bytes);

    // No fuzzer finds a checksum, so the bytes are also laid over a good state, which is signed again.
    let mut saved = reducer.save().unwrap();
    let start = if choice & 8 == 0 { 24 } else { 16 };
    saved
        .iter_mut()
        .skip(start)
        .zip(bytes)
        .for_each(|(old, new)| *old = *new);
    if choice & 16 != 0 {
        saved.resize(16 + bytes.len(), 0);
    }
    let (words, rest) = saved[16..].as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    let checksum = seed::hash(words.chain(rest.iter().map(|&byte| byte.into())));
    saved[8..16].copy_from_slice(&checksum.to_le_bytes());
    check(&mut reducer, &saved);
});

fn check(reducer: &mut CpuReducer<f32>, saved: &[u8]) {
    let before = reducer.save().unwrap();
    let is_taken = reducer.restore(saved).is_ok();
    // Residuals that lie otherwise are shared out anew, so only the header must come back as it was.
    let after = reducer.save().unwrap();
    assert!(if is_taken {
        after[16..40] == saved[16..40]
    } else {
        after == before
    });
    reducer.all_reduce(&mut [1.0; LEN]).unwrap();
}
