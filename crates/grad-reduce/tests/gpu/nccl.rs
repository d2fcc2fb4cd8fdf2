//! NCCL ranks as processes that share one GPU. NCCL allows that if each has a host id of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use grad_reduce::{Codec, Nccl};

use crate::support::cases::{self, vector};
use crate::support::member::{Any, Engine, Member, open_gpu};
use crate::support::process::{expect, kill_this_process, role, this_test};

const PASSED: &str = "this rank passed";

fn wait_for(path: &Path) -> Vec<u8> {
    let began = Instant::now();
    while !path.exists() {
        assert!(began.elapsed().as_secs() < 120, "no rank wrote {path:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
    std::fs::read(path).unwrap()
}

fn join(id_file: &Path, rank: usize, ranks: usize) -> Member<'static> {
    let gpu = open_gpu();
    if rank == 0 {
        let draft = id_file.with_extension("new");
        std::fs::write(&draft, Nccl::unique_id().unwrap()).unwrap();
        std::fs::rename(draft, id_file).unwrap();
    }
    let id = wait_for(id_file).try_into().unwrap();
    let engine = Engine::Nccl(Nccl::join(gpu.0.context(), &id, rank, ranks).unwrap());
    eprintln!("rank {rank} has joined");
    Member {
        rank,
        ranks,
        engine,
        gpu: Some(gpu),
    }
}

/// `work` also gets a folder that the ranks share. The last rank is not waited for if it `dies`.
fn on_ranks(ranks: usize, dies: bool, work: impl FnOnce(&mut Member, &Path)) {
    on_hosts(&"a".repeat(ranks), &[], dies, work);
}

/// Each letter of `hosts` names the host of a rank.
fn on_hosts(
    hosts: &str,
    settings: &[(&str, &str)],
    dies: bool,
    work: impl FnOnce(&mut Member, &Path),
) {
    let ranks = hosts.len();
    if let Some(role) = role() {
        let (rank, folder) = role.split_once(' ').unwrap();
        let folder = Path::new(folder);
        work(
            &mut join(&folder.join("id"), rank.parse().unwrap(), ranks),
            folder,
        );
        return println!("{PASSED}");
    }
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            let mut command = this_test(&[], &format!("{rank} {}", folder.path().display()));
            command.env("NCCL_HOSTID", format!("rank{rank}"));
            command
                .env("GRADWIRE_HOST", &hosts[rank..=rank])
                .envs(settings.iter().copied());
            command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
            scope.spawn(move || match dies && rank == ranks - 1 {
                true => assert!(!command.output().unwrap().status.success()),
                false => assert!(expect(&mut command, PASSED, 1)),
            });
        }
    });
}

fn set_timeout(member: &Member, seconds: u64) {
    if let Engine::Nccl(nccl) = &member.engine {
        drop(nccl.clone().timeout(Duration::from_secs(seconds)));
    }
}

macro_rules! cases_on {
    ($($name:ident: $hosts:literal),*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            on_hosts($hosts, &[], false, |member, _| {
                cases::all(member);
                set_timeout(member, 3);
                cases::a_short_buffer_on_one_rank_is_an_error_on_all(member);
            });
        }
    )*};
}

cases_on!(
    every_case_passes_on_1_rank_unsanitized: "a",
    every_case_passes_on_2_ranks_unsanitized: "aa",
    every_case_passes_on_3_ranks_unsanitized: "aaa",
    every_case_passes_on_2_hosts_of_2_unsanitized: "aabb",
    every_case_passes_on_3_uneven_hosts_unsanitized: "cabbaca"
);

#[test]
#[ignore = "needs a GPU"]
fn a_communicator_that_does_not_block_works_alike_unsanitized() {
    on_hosts("aab", &[("NCCL_COMM_BLOCKING", "0")], false, |member, _| {
        cases::all_gather_gives_every_stripe_and_a_sum_is_not_divided(member);
        cases::the_flat_schedule_gives_the_bits_of_its_steps_run_by_hand(member);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn only_the_subgroup_takes_part_unsanitized() {
    on_ranks(3, false, |member, folder| {
        if member.rank != 1 {
            let mut evens = join(&folder.join("evens"), member.rank / 2, 2);
            let mut reducer = evens.reducer(&vector(Codec::Cntk1, 9000)).unwrap();
            assert!(reducer.all_reduce(vec![member.rank as f32; 9000]).unwrap() == [1.0; 9000]);
        }
    });
}

/// Rank 1 starts its steps only once rank 0 has returned from its own.
#[test]
#[ignore = "needs a GPU"]
fn a_step_never_waits_on_the_host_unsanitized() {
    on_ranks(2, false, |member, folder| {
        let setup = vector(Codec::Cntk1, 1 << 20).chunk_len(1 << 17);
        let Any::Gpu(mut reducer, stream) = member.reducer(&setup).unwrap() else {
            unreachable!()
        };
        let input = vec![member.rank as f32; 1 << 20];
        let [mut warm_up, mut values] = [(); 2].map(|()| stream.clone_htod(&input).unwrap());
        reducer.all_reduce(&stream, &mut warm_up).unwrap();
        reducer.synchronize().unwrap();
        set_timeout(member, 10);
        if member.rank == 1 {
            wait_for(&folder.join("returned"));
        }
        for _ in 0..3 {
            reducer.all_reduce(&stream, &mut values).unwrap();
        }
        std::fs::write(folder.join("returned"), "").unwrap();
        assert!(stream.clone_dtoh(&values).unwrap() == vec![0.5; 1 << 20]);
        reducer.synchronize().unwrap();
    });
}

/// Rank 0 is blocked in the driver meanwhile, by a copy that waits for the step.
#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_never_calls_is_a_timeout_and_the_output_is_nan_unsanitized() {
    on_ranks(2, false, |member, folder| {
        let mut reducer = member.reducer(&vector(Codec::Rot4, 100_000)).unwrap();
        reducer.all_reduce(vec![1.0_f32; 100_000]).unwrap();
        if member.rank == 0 {
            set_timeout(member, 2);
            let Any::Gpu(reducer, stream) = &mut reducer else {
                unreachable!()
            };
            let mut values = stream.clone_htod(&vec![1.0; 100_000]).unwrap();
            reducer.all_reduce(stream, &mut values).unwrap();
            assert!(
                stream
                    .clone_dtoh(&values)
                    .unwrap()
                    .iter()
                    .all(|v| v.is_nan())
            );
            let error = reducer.synchronize().unwrap_err();
            assert!(error.to_string().contains("within 2s"), "{error}");
            std::fs::write(folder.join("failed"), "").unwrap();
        }
        wait_for(&folder.join("failed"));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn when_a_rank_is_killed_the_others_end_with_an_error_unsanitized() {
    on_ranks(3, true, |member, folder| {
        let mut reducer = member.reducer(&vector(Codec::Rot4, 100_000)).unwrap();
        reducer.all_reduce(vec![1.0_f32; 100_000]).unwrap();
        std::fs::write(folder.join(member.rank.to_string()), "").unwrap();
        for rank in 0..3 {
            wait_for(&folder.join(rank.to_string()));
        }
        if member.rank == 2 {
            kill_this_process();
        }
        set_timeout(member, 3);
        let began = Instant::now();
        let error = reducer.all_reduce(vec![1.0; 100_000]).unwrap_err();
        eprintln!("{error}, after {:?}", began.elapsed());
        assert!(began.elapsed() < Duration::from_secs(15));
    });
}
