//! Real MPI ranks. Run these with `cargo xtask ci libs -p grad-reduce`.
//!
//! Each test starts `mpirun` on its own binary, and is then its own ranks.

#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use grad_reduce::mpi::topology::{Color, Communicator, SimpleCommunicator};
use grad_reduce::mpi::{self, Threading, collective::CommunicatorCollectives};
use grad_reduce::quantize::Cpu;
use grad_reduce::{Codec, CpuReducer, Group};
use support::cases::{self, vector};
use support::member::{Engine, Member, open_gpu};
use support::process::{expect, kill_this_process, mpirun, role};

const PASSED: &str = "this rank passed";
const RANKS: &[usize] = &[1, 2, 3, 4, 7];

fn member(timeout: Duration) -> Member<'static> {
    let world = SimpleCommunicator::world;
    let group = move || Group::mpi(&world()).unwrap().timeout(timeout);
    Member {
        rank: world().rank() as usize,
        ranks: world().size() as usize,
        engine: Engine::Groups(Box::new(group)),
        gpu: None,
    }
}

fn on_ranks(counts: &[usize], threading: Threading, work: impl FnOnce(&mut Member)) {
    if role().is_none() {
        for &ranks in counts {
            assert!(expect(&mut mpirun(ranks, &[]), PASSED, ranks));
        }
        return;
    }
    // A rank that panics must not finalise, which would wait for the others.
    let universe =
        std::mem::ManuallyDrop::new(mpi::initialize_with_threading(threading).unwrap().0);
    work(&mut member(Duration::from_secs(100)));
    println!("{PASSED}");
    universe.world().barrier();
    drop(std::mem::ManuallyDrop::into_inner(universe));
}

/// With `TEST_MPI_GPU` set, every other rank uses GPU 0.
#[test]
#[ignore = "needs MPI"]
fn every_case_passes() {
    let mixed = std::env::var_os("TEST_MPI_GPU").is_some();
    on_ranks(
        if mixed { &[3] } else { RANKS },
        Threading::Multiple,
        |member| {
            member.gpu = (mixed && member.rank % 2 == 0).then(open_gpu);
            cases::all(member);
        },
    );
}

#[test]
#[ignore = "needs MPI"]
fn every_case_passes_on_uneven_and_shuffled_hosts() {
    on_ranks(&[4, 7], Threading::Multiple, |member| {
        let hosts = if member.ranks == 4 { "aaba" } else { "cabbaca" };
        let host = &hosts[member.rank..=member.rank];
        let group = move || {
            Group::mpi(&SimpleCommunicator::world())
                .unwrap()
                .on_host(host)
        };
        member.engine = Engine::Groups(Box::new(group));
        cases::all(member);
        let error = cases::a_short_buffer_on_one_rank_is_an_error_on_all(member);
        assert!(error.to_string().contains("has length 49999"), "{error}");
    });
}

#[test]
#[ignore = "needs MPI"]
fn only_the_subgroup_takes_part() {
    on_ranks(RANKS, Threading::Multiple, |member| {
        let is_in = member.rank % 2 == 0;
        let color = if is_in {
            Color::with_value(0)
        } else {
            Color::undefined()
        };
        if let Some(evens) = SimpleCommunicator::world().split_by_color(color) {
            let group = Group::mpi(&evens).unwrap();
            let mut values = vec![member.rank as f32; 9000];
            let reducer = CpuReducer::new(&vector(Codec::Cntk1, 9000), group, &Cpu::new());
            reducer.unwrap().all_reduce(&mut values).unwrap();
            let expected = (evens.size() - 1) as f32;
            assert!(values.iter().all(|value| (value - expected).abs() < 1e-5));
        }
    });
}

#[test]
#[ignore = "needs MPI"]
fn a_short_buffer_on_one_rank_is_an_error_on_all() {
    on_ranks(RANKS, Threading::Multiple, |member| {
        let error = cases::a_short_buffer_on_one_rank_is_an_error_on_all(member);
        assert!(error.to_string().contains("has length 49999"), "{error}");
    });
}

#[test]
#[ignore = "needs MPI"]
fn without_thread_support_only_background_calls_are_refused() {
    assert!(Group::mpi(&SimpleCommunicator::world()).is_err());
    on_ranks(&[2], Threading::Single, |_| {
        let group = Group::mpi(&SimpleCommunicator::world()).unwrap();
        let mut reducer = CpuReducer::new(&vector(Codec::Exact, 1), group, &Cpu::new()).unwrap();
        let refusal = reducer.start_all_reduce([1.0_f32]).unwrap_err();
        assert!(refusal.to_string().contains("Threading::Multiple"));
        reducer.all_reduce(&mut [1.0]).unwrap();
    });
}

/// `mpirun` would end the others by itself. Told not to, it leaves that to their timeout.
#[test]
#[ignore = "needs MPI"]
fn when_a_rank_is_killed_the_others_end_with_an_error() {
    if role().is_none() {
        assert!(!expect(&mut mpirun(3, &[]), "a step without rank 1", 0));
        expect(
            &mut mpirun(3, &["--runtime-options", "recoverable"]),
            PASSED,
            2,
        );
        return;
    }
    std::mem::forget(mpi::initialize().unwrap());
    let mut member = member(Duration::from_secs(10));
    let mut reducer = member.reducer(&vector(Codec::Rot4, 100_000)).unwrap();
    reducer.all_reduce(vec![1.0_f32; 100_000]).unwrap();
    SimpleCommunicator::world().barrier();
    if member.rank == 1 {
        kill_this_process();
    }
    let began = Instant::now();
    let error = reducer
        .all_reduce(vec![1.0; 100_000])
        .expect_err("a step without rank 1");
    assert!(began.elapsed() < Duration::from_secs(30));
    println!("{PASSED}: {error}, after {:?}", began.elapsed());
}
