//! Ranks as threads, whose messages go through pinned memory.

use super::recorder::{self, Call, calls_of};
use super::{Rank, check_a_refused_launch, kernels, one_chunk, setup};
use crate::support::member::{self, Member, open_gpu};

/// Each rank has a GPU's stream of its own.
pub(super) fn on_hosts<R: Send>(hosts: &str, work: impl Fn(&mut Member) -> R + Sync) -> Vec<R> {
    let (gpu, _) = open_gpu();
    // As a trait object, so that the code that starts the threads is not compiled for each test.
    let on_gpu: &(dyn Fn(&mut Member) -> R + Sync) = &|member| {
        member.gpu = Some((gpu.clone(), gpu.context().new_stream().unwrap()));
        work(member)
    };
    member::on_hosts(hosts, on_gpu)
}

/// Two ranks swap all their 8 blocks. Four send a stripe to each rank, themselves included, and then
/// send one stripe of the mean and receive three.
#[test]
fn a_step_launches_each_stage_once_copies_only_its_messages_and_allocates_nothing() {
    const BLOCK: usize = 516;
    let cases = [
        ("ab", "encode_blocks sum_blocks", [8, 8]),
        (
            "abcd",
            "encode_blocks recode_blocks decode_blocks",
            [14, 10],
        ),
    ];
    recorder::run(kernels::run, || {
        for (hosts, kernels, blocks_up_and_down) in cases {
            on_hosts(hosts, |member| {
                let mut rank = Rank::new(member, &one_chunk());
                let mut values = rank.values(0);
                let mut step = || {
                    rank.reducer
                        .all_reduce(&rank.stream, &mut values.view)
                        .unwrap()
                };
                step();
                let ((), log) = calls_of(step);
                assert_eq!(log.kernels().join(" "), kernels);
                assert_eq!(
                    log.copied(),
                    blocks_up_and_down.map(|blocks| blocks * BLOCK)
                );
                assert_eq!(log.count(Call::Allocate), 0);
            });
        }
    });
}

#[test]
fn a_started_call_does_not_block_its_caller() {
    recorder::run(kernels::run, || {
        on_hosts("ab", |member| {
            let mut rank = Rank::new(member, &setup());
            let values = rank
                .stream
                .alloc_zeros::<f32>(rank.reducer.bucket_len())
                .unwrap();
            let (call, log) = calls_of(|| rank.reducer.start_all_reduce(&rank.stream, values));
            assert_eq!(log.count(Call::Block), 0);
            call.unwrap().wait().unwrap();
        });
    });
}

#[test]
fn a_step_that_fails_halfway_still_orders_the_callers_stream_after_it() {
    recorder::run(kernels::run, || {
        for accepted in 0..12 {
            on_hosts("a", |member| check_a_refused_launch(member, accepted));
        }
    });
}
