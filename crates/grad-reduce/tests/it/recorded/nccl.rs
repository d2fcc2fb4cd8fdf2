//! Ranks as threads, joined by the stand-in for NCCL.

use std::sync::Barrier;
use std::time::Duration;

use grad_reduce::Nccl;

use super::fake_nccl::{EXCHANGES, NCCL};
use super::recorder::{self, Access, Call, Launch, calls_of};
use super::{
    HOSTS, Rank, agreed, check_a_refused_launch, kernels, one_chunk, pinned, results, setup,
};
use crate::support::member::{Engine, Member};

fn recorded(test: fn()) {
    recorder::run_with(&[&NCCL], kernels_with_the_alarm, &test);
}

fn kernels_with_the_alarm(launch: &Launch, memory: &mut Access<'_>) {
    if launch.kernel != "spoil_if_set" {
        return kernels::run(launch, memory);
    }
    let number = |index: usize| bytemuck::pod_read_unaligned::<usize>(&launch.arguments[index]);
    let old = memory.read(number(1), number(2));
    let is_set = memory.read(number(0), 4) != [0; 4];
    memory.write(number(1), &if is_set { vec![0xff; old.len()] } else { old });
}

fn on_hosts<R: Send>(hosts: &str, work: impl Fn(&mut Member, &Nccl) -> R + Sync) -> Vec<R> {
    let id = Nccl::unique_id().unwrap();
    pinned::on_hosts(hosts, |member| {
        let (rank, context) = (member.rank, member.gpu.as_ref().unwrap().0.context());
        let nccl = Nccl::join(context, &id, rank, member.ranks).unwrap();
        let nccl = nccl.on_host(&hosts[rank..=rank]);
        member.engine = Engine::Nccl(nccl.clone());
        work(member, &nccl)
    })
}

#[test]
fn all_ranks_get_the_same_bytes_over_nccl_and_through_pinned_memory_however_late_the_gpu_runs() {
    recorded(|| {
        for hosts in HOSTS {
            let [prompt, slow] = [true, false].map(|prompt| {
                recorder::be_prompt(prompt);
                agreed(pinned::on_hosts(hosts, |member| results(member, &setup())))
            });
            let over_nccl = agreed(on_hosts(hosts, |member, _| results(member, &setup())));
            assert!(slow == prompt && over_nccl == prompt, "on {hosts}");
        }
    });
}

#[test]
fn no_collective_blocks_the_host_or_copies_to_it() {
    recorded(|| {
        on_hosts("aabb", |member, _| {
            let mut rank = Rank::new(member, &setup().chunk_len(16_384));
            let values = rank
                .stream
                .alloc_zeros::<f32>(rank.reducer.bucket_len())
                .unwrap();
            let ((_buffers, started), log) = calls_of(|| {
                (
                    rank.collectives(),
                    rank.reducer.start_all_reduce(&rank.stream, values).unwrap(),
                )
            });
            assert_eq!((log.count(Call::Block), log.copied()[1]), (0, 0));
            started.wait().unwrap();
        });
    });
}

#[test]
fn a_started_call_that_was_waited_for_has_ended_on_the_gpu() {
    recorded(|| {
        on_hosts("a", |member, _| {
            let mut rank = Rank::new(member, &one_chunk());
            let values = rank.stream.alloc_zeros::<f32>(8192).unwrap();
            let _values = rank
                .reducer
                .start_all_reduce(&rank.stream, values)
                .unwrap()
                .wait()
                .unwrap();
            assert!(recorder::is_idle());
        });
    });
}

/// The ranks take each step together. Otherwise one could wait first, and so run the other's work.
#[test]
fn the_host_runs_64_exchanges_ahead_of_the_gpu_and_no_further() {
    recorded(|| {
        let together = Barrier::new(2);
        let blocks = on_hosts("ab", |member, _| {
            let mut rank = Rank::new(member, &one_chunk());
            let mut values = rank.values(0);
            let mut blocks_in_step = || {
                together.wait();
                let (called, log) =
                    calls_of(|| rank.reducer.all_reduce(&rank.stream, &mut values.view));
                called.unwrap();
                log.count(Call::Block)
            };
            EXCHANGES.set(0);
            while EXCHANGES.get() < 64 {
                assert_eq!(blocks_in_step(), 0);
            }
            let blocks = blocks_in_step();
            rank.reducer.synchronize().unwrap();
            blocks
        });
        assert_ne!(blocks, [0, 0]);
    });
}

#[test]
fn a_rank_that_never_calls_is_a_timeout_that_releases_the_callers_stream_with_nan() {
    recorded(|| {
        let together = Barrier::new(2);
        on_hosts("ab", |member, nccl| {
            let mut rank = Rank::new(member, &one_chunk());
            together.wait();
            if rank.rank == 0 {
                let mut values = rank.values(0);
                rank.reducer
                    .all_reduce(&rank.stream, &mut values.view)
                    .unwrap();
                drop(nccl.clone().timeout(Duration::from_millis(1)));
                assert!(rank.download(&values.view) == [u32::MAX; 8192]);
                let error = rank.reducer.synchronize().unwrap_err();
                assert!(error.to_string().contains("within 1ms"), "{error}");
            }
            together.wait();
        });
    });
}

#[test]
fn a_step_that_fails_halfway_still_orders_the_callers_stream_after_it() {
    recorded(|| {
        for accepted in 0..12 {
            on_hosts("a", |member, _| check_a_refused_launch(member, accepted));
        }
    });
}
