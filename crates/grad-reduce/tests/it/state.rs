//! Saved state.

use grad_reduce::{Codec, Levels, Policy, Setup, Tensor};

use crate::support::cases::{gradient, vector};
use crate::support::data::error;
use crate::support::member::{Member, either, on_hosts, on_threads};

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

/// Restores a state, and returns all that its residuals then deliver while the gradients are zero.
fn delivered(member: &mut Member, setup: &Setup, saved: &[u8]) -> Vec<f32> {
    let mut reducer = member.reducer::<f32>(setup).unwrap();
    either!(&mut reducer, restore(saved)).unwrap();
    assert!(either!(&reducer, save()).unwrap().starts_with(b"GRADRED3"));
    let zeros = vec![0.0; reducer.bucket_len()];
    (0..30).fold(zeros.clone(), |sum, _| {
        let step = reducer.all_reduce(zeros.clone()).unwrap();
        sum.iter().zip(step).map(|(a, b)| a + b).collect()
    })
}

#[test]
fn residuals_lose_nothing_on_other_hosts_or_levels() {
    let setup = vector(Codec::Cntk4, 30_000);
    let states = on_hosts("aabbcc", |member| {
        let mut reducer = member.reducer(&setup).unwrap();
        let own = gradient(member.rank, 0, 30_000);
        reducer.all_reduce(own).unwrap();
        let saved = either!(&reducer, save()).unwrap();
        (delivered(member, &setup, &saved), saved)
    });
    for (hosts, levels) in [("ababab", Levels::Auto), ("aabbcc", Levels::Flat)] {
        on_hosts(hosts, |member| {
            let (owed, saved) = &states[member.rank];
            let moved = delivered(member, &setup.clone().levels(levels), saved);
            assert!(error(&moved, owed) < 1e-6);
        });
    }
}

/// The files are never made again.
fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("tests/data/{name}.bin")).unwrap()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(bytes)
}

fn setup_of_the_fixtures(first_shape: &[usize]) -> Setup {
    let tensors = [
        Tensor::new(first_shape),
        Tensor::new(&[16, 100]).codec(Codec::Cntk1),
        Tensor::new(&[50]),
    ];
    let policy = Policy::new(Codec::Rot2).exact_below(100);
    Setup::new(tensors).policy(policy.error_feedback(true))
}

/// Two flat ranks' states after two steps, and the third step's result.
#[test]
fn a_gradred1_state_opens_whole_and_goes_on_with_a_swap() {
    const LEN: usize = 3000 + 16 * 100 + 50;
    let states = [0, 1].map(|rank| fixture(&format!("0.1.0-rank{rank}")));
    let [first, second] = states.each_ref().map(|state| floats(&state[40..]));
    let owners = [&first[LEN..], &second[LEN..]].concat();
    let owed: Vec<_> = (0..LEN)
        .map(|at| (first[at] + second[at]) / 2.0 + owners[at])
        .collect();
    let setup = setup_of_the_fixtures(&[3000]);
    on_threads(2, |member| {
        let saved = &states[member.rank];
        assert!(error(&delivered(member, &setup, saved), &owed) < 1e-3);

        let mut flat = member.reducer(&setup.clone().levels(Levels::Flat)).unwrap();
        either!(&mut flat, restore(saved)).unwrap();
        let mean = flat.all_reduce(gradient(member.rank, 2, LEN)).unwrap();
        // The seeds are others now, so the noise is too. Both runs miss what they owe by as much.
        let third = (0..2).map(|rank| gradient(rank, 2, LEN));
        let due = third.fold(owed.clone(), |due, own| {
            Vec::from_iter(due.iter().zip(own).map(|(due, own)| due + own / 2.0))
        });
        let [lost, then] = [mean, floats(&fixture("0.1.0-mean"))].map(|mean| error(&mean, &due));
        assert!((lost / then - 1.0).abs() < 0.15, "{lost}, not {then}");
    });
}

/// The ranks' states after two steps, and what those steps' results fell short of the true means by.
/// The run on uneven hosts had row scales, and the other had none.
#[test]
fn a_gradred2_state_opens_whole_with_or_without_row_scales() {
    for (name, hosts) in [("uneven", "aabbc"), ("swap", "abab")] {
        let owed = floats(&fixture(&format!("gradred2-{name}-owed")));
        on_hosts(hosts, |member| {
            let saved = fixture(&format!("gradred2-{name}-rank{}", member.rank));
            let result = delivered(member, &setup_of_the_fixtures(&[500, 8]), &saved);
            // The second tensor has one bit a value, which leaves some of its residual for later.
            let errors = [0..4000, 4000..5600].map(|at| error(&result[at.clone()], &owed[at]));
            assert!(errors[0] < 1e-9 && errors[1] < 1e-2, "{name}: {errors:?}");
        });
    }
}

#[test]
fn a_gradred2_state_of_other_hosts_is_refused() {
    on_hosts("aabb", |member| {
        let mut reducer = member
            .reducer::<f32>(&setup_of_the_fixtures(&[500, 8]))
            .unwrap();
        let saved = fixture(&format!("gradred2-swap-rank{}", member.rank));
        let error = either!(&mut reducer, restore(&saved)).unwrap_err();
        assert!(error.to_string().contains("ranks or hosts"), "{error}");
    });
}
