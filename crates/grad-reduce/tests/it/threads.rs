//! Ranks as threads.

use std::sync::Barrier;
use std::time::Duration;

use grad_reduce::quantize::Cpu;
use grad_reduce::{Codec, CpuReducer, Error, Group, Policy, Setup, Tensor};

use crate::support::cases::{self, gradient, gradients, vector};
use crate::support::data::{error, mean};
use crate::support::member::on_threads;

macro_rules! on_1_to_7_ranks {
    ($($case:ident),*) => {$(
        #[test]
        fn $case() {
            for ranks in [1, 2, 3, 4, 7] {
                on_threads(ranks, cases::$case);
            }
        }
    )*};
}

on_1_to_7_ranks!(
    every_codec_gives_all_ranks_the_same_bits,
    the_flat_schedule_gives_the_bits_of_its_steps_run_by_hand,
    reduce_scatter_gives_the_mean_of_the_stripe,
    all_gather_gives_every_stripe_and_a_sum_is_not_divided,
    gathered_and_broadcast_values_keep_every_bit,
    bytes_of_any_lengths_are_gathered_up_to_a_limit,
    started_calls_each_have_their_own_result,
    tiny_and_empty_buckets,
    an_infinity_reaches_every_rank_and_the_next_step_is_clean,
    f16_sums_do_not_overflow,
    ranks_that_disagree_all_get_an_error,
    a_restored_run_continues_bit_for_bit
);

#[test]
fn two_groups_in_one_process_keep_apart() {
    std::thread::scope(|scope| {
        for (ranks, value) in [(1, 1.0_f32), (2, 2.0), (4, 3.0)] {
            for group in Group::threads(ranks) {
                scope.spawn(move || {
                    let reducer = CpuReducer::new(&vector(Codec::Cntk1, 9000), group, &Cpu::new());
                    let mut values = [value; 9000];
                    reducer.unwrap().all_reduce(&mut values).unwrap();
                    assert!(values == [value; 9000]);
                });
            }
        }
    });
}

#[test]
fn a_short_buffer_on_one_rank_is_an_error_on_all() {
    for ranks in [1, 2, 3, 4, 7] {
        for error in on_threads(ranks, cases::a_short_buffer_on_one_rank_is_an_error_on_all) {
            assert!(error.to_string().contains("has length 49999"), "{error}");
        }
    }
}

#[test]
fn a_rank_that_dies_is_named_by_the_others() {
    on_threads(4, |member| {
        let mut reducer = member.reducer(&vector(Codec::Rot4, 9000)).unwrap();
        if member.rank != 2 {
            let error = reducer.all_reduce(vec![0.0_f32; 9000]).unwrap_err();
            assert!(matches!(error, Error::Peer { rank: 2, .. }), "{error}");
        }
    });
}

#[test]
fn a_rank_that_never_calls_is_a_timeout() {
    let mut groups = Group::threads(2);
    let group = groups.remove(0).timeout(Duration::from_millis(50));
    let refusal = CpuReducer::<f32>::new(&vector(Codec::Rot4, 9000), group, &Cpu::new());
    assert!(matches!(refusal, Err(Error::Timeout { .. })));
}

#[test]
fn a_started_call_ends_without_being_waited_for() {
    let (started, setup) = (Barrier::new(2), vector(Codec::Exact, 9000));
    std::thread::scope(|scope| {
        for group in Group::threads(2) {
            scope.spawn(|| {
                let rank = group.rank();
                let mut reducer = CpuReducer::new(&setup, group, &Cpu::new()).unwrap();
                let pending =
                    (rank == 0).then(|| reducer.start_all_reduce(vec![1.0; 9000]).unwrap());
                assert!(pending.iter().all(|pending| !pending.is_done()));
                started.wait();
                if rank == 1 {
                    reducer.all_reduce(&mut [3.0_f32; 9000]).unwrap();
                }
                started.wait();
                assert!(pending.is_none_or(|pending| pending.wait().unwrap() == [2.0; 9000]));
            });
        }
    });
}

#[test]
fn a_tensor_has_error_feedback_of_its_own_whatever_the_policy_says() {
    for by_policy in [false, true] {
        let tensor = Tensor::new(&[8192]);
        let tensors = [tensor.clone().error_feedback(!by_policy), tensor];
        let setup = Setup::new(tensors).policy(Policy::new(Codec::Rot4).error_feedback(by_policy));
        let results = on_threads(3, |member| {
            let mut reducer = member.reducer(&setup).unwrap();
            let step = |_| reducer.all_reduce(gradient(member.rank, 0, 16384)).unwrap();
            (0..50).map(step).collect::<Vec<_>>()
        });
        let (running, exact) = (mean(&results[0]), mean(&gradients(3, 0, 16384)));
        let mut errors = [0..8192, 8192..16384].map(|at| error(&running[at.clone()], &exact[at]));
        if by_policy {
            errors.reverse();
        }
        let [with_feedback, without] = errors;
        assert!(with_feedback < without / 20.0, "{errors:?}");
    }
}

/// What either stage loses is kept in its residual and sent later, so the sum over steps stays
/// close to the true sum.
#[test]
fn error_feedback_keeps_the_running_mean() {
    let results = on_threads(3, |member| {
        let mut reducer = member.reducer(&vector(Codec::Cntk2, 8192)).unwrap();
        let step = |_| reducer.all_reduce(gradient(member.rank, 0, 8192)).unwrap();
        (0..50).map(step).collect::<Vec<_>>()
    });
    let exact = mean(&gradients(3, 0, 8192));
    assert!(error(&mean(&results[0]), &exact) < error(&results[0][0], &exact) / 100.0);
}
