//! Saved state.

use grad_reduce::{Codec, Levels, Policy, Setup, Tensor};

use crate::support::cases::{gradient, vector};
use crate::support::data::bits;
use crate::support::member::{either, on_hosts, on_threads};

#[test]
fn a_bad_state_on_one_rank_changes_no_rank() {
    let states = on_threads(2, |member| {
        let mut reducer = member.reducer(&vector(Codec::Cntk1, 9000)).unwrap();
        [0, 1].map(|step| {
            reducer
                .all_reduce(gradient(member.rank, step, 9000))
                .unwrap();
            either!(&reducer, save()).unwrap()
        })
    });
    let mut flipped = states[1][0].clone();
    flipped[100] ^= 1;
    on_threads(2, |member| {
        let mut reducer = member.reducer::<f32>(&vector(Codec::Cntk1, 9000)).unwrap();
        let before = either!(&reducer, save()).unwrap();
        for (bad, cause) in [
            (&flipped[..], "damaged"),
            (&states[1][0][..1000], "cut short"),
            (&[], "not a reducer's state"),
            (&states[0][0], "another rank"),
            (&states[1][1], "the step (1 and 2)"),
        ] {
            let saved = if member.rank == 0 { &states[0][0] } else { bad };
            let error = either!(&mut reducer, restore(saved)).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            assert!(either!(&reducer, save()).unwrap() == before);
        }
    });
}

#[test]
fn a_flat_run_stays_flat_when_it_is_restored_and_saved_again() {
    for codec in [Codec::Rot4, Codec::Cntk1] {
        on_hosts("aabb", |member| {
            let (setup, input) = (vector(codec, 30_000), gradient(member.rank, 0, 30_000));
            let mut flat = member.reducer(&setup.clone().levels(Levels::Flat)).unwrap();
            let mut usual = member.reducer(&setup).unwrap();
            let on_two_levels = usual.all_reduce(input.clone()).unwrap();
            assert!(flat.all_reduce(input.clone()).unwrap() != on_two_levels);

            let saved = either!(&flat, save()).unwrap();
            either!(&mut usual, restore(&saved)).unwrap();
            assert!(saved.starts_with(b"GRADRED1") && either!(&usual, save()).unwrap() == saved);
            assert!(
                usual.all_reduce(input.clone()).unwrap() == flat.all_reduce(input.clone()).unwrap()
            );
            either!(&mut usual, reset()).unwrap();
            assert!(usual.all_reduce(input).unwrap() == on_two_levels);
        });
    }
}

#[test]
fn residuals_of_other_hosts_are_refused() {
    let setup = vector(Codec::Cntk1, 30_000);
    let saved = on_hosts("aabb", |member| {
        either!(&member.reducer::<f32>(&setup).unwrap(), save()).unwrap()
    });
    on_hosts("abab", |member| {
        let mut reducer = member.reducer::<f32>(&setup).unwrap();
        let error = either!(&mut reducer, restore(&saved[member.rank])).unwrap_err();
        assert!(error.to_string().contains("ranks or hosts"), "{error}");
    });
}

/// Two ranks' states after two steps, and the third step's result. The files are never made again.
#[test]
fn the_state_saved_by_version_0_1_0_continues_to_the_same_bits() {
    const LEN: usize = 3000 + 16 * 100 + 50;
    let tensors = [
        Tensor::new(&[3000]),
        Tensor::new(&[16, 100]).codec(Codec::Cntk1),
        Tensor::new(&[50]),
    ];
    let policy = Policy::new(Codec::Rot2).exact_below(100);
    let setup = Setup::new(tensors).policy(policy.error_feedback(true));
    let read = |name: &str| std::fs::read(format!("tests/data/0.1.0-{name}.bin")).unwrap();
    on_threads(2, |member| {
        let mut reducer = member.reducer(&setup).unwrap();
        let saved = read(&format!("rank{}", member.rank));
        either!(&mut reducer, restore(&saved)).unwrap();
        let mean = reducer.all_reduce(gradient(member.rank, 2, LEN)).unwrap();
        assert!(bytemuck::cast_slice::<_, u8>(&bits(&mean)) == read("mean"));
    });
}
