//! Several ranks on a host.

use grad_reduce::quantize::bf16;
use grad_reduce::schedule::{Collective, Pace, Recipe, Schedule, Step, Topology};
use grad_reduce::{Codec, Levels, Policy, Round, Tensor};

use crate::support::by_hand::ByHand;
use crate::support::cases::{self, gradient, gradients, vector};
use crate::support::data::{error, mean};
use crate::support::member::{either, on_hosts};

#[test]
fn every_case_passes_on_even_uneven_and_shuffled_hosts() {
    for hosts in ["aabb", "aaab", "abaaba", "abcabc", "cabbaca"] {
        on_hosts(hosts, cases::all);
    }
}

#[test]
fn a_short_buffer_on_any_rank_is_an_error_on_all() {
    for hosts in ["aabb", "baaa", "abcabc"] {
        for error in on_hosts(hosts, cases::a_short_buffer_on_one_rank_is_an_error_on_all) {
            assert!(error.to_string().contains("has length 49999"), "{error}");
        }
    }
}

#[test]
fn two_levels_give_the_bits_of_a_flat_all_reduce_of_the_hosts_sums() {
    let sums = |step| {
        let inputs = gradients(6, step, 50_000);
        let sum = |host: usize| {
            inputs[host]
                .iter()
                .zip(&inputs[host + 3])
                .map(|(a, b)| a + b)
                .collect()
        };
        [0, 1, 2].map(sum)
    };
    for codec in [Codec::Rot4, Codec::Cntk2] {
        let mut hosts = ByHand::new(&Policy::new(codec), &[Tensor::new(&[50_000])], 3);
        let means = [0, 1, 2].map(|step| hosts.all_reduce(Round::new(0, step), &sums(step)));
        on_hosts("abcabc", |member| {
            let mut reducer = member.reducer(&vector(codec, 50_000)).unwrap();
            for (step, of_sums) in (0..).zip(&means) {
                let mean = reducer
                    .all_reduce(gradient(member.rank, step, 50_000))
                    .unwrap();
                assert!(
                    mean.iter().zip(of_sums).all(|(a, b)| 2.0 * a == *b),
                    "{codec}"
                );
            }
        });
    }
}

#[test]
fn a_swap_sends_the_bytes_of_the_flat_schedule_with_half_its_error() {
    let exact = mean(&gradients(2, 0, 1 << 17));
    let [auto, flat] = [Levels::Auto, Levels::Flat].map(|levels| {
        let results = on_hosts("aa", |member| {
            let mut reducer = member
                .reducer(&vector(Codec::Rot4, 1 << 17).levels(levels))
                .unwrap();
            let result = reducer
                .all_reduce(gradient(member.rank, 0, 1 << 17))
                .unwrap();
            (error(&result, &exact), reducer.bytes_sent())
        });
        results[0]
    });
    assert!(
        auto.0 < 0.51 * flat.0 && auto.1 == flat.1,
        "{auto:?} {flat:?}"
    );
}

#[test]
fn the_counters_tell_bytes_between_hosts_from_bytes_inside_one() {
    const LEN: u64 = 1 << 16;
    const PACKED: u64 = LEN / 1024 * 516;
    for (levels, between, inside) in [
        (Levels::Auto, PACKED / 2, 4 * LEN / 2 + PACKED),
        (Levels::Flat, PACKED, PACKED / 2),
    ] {
        on_hosts("abab", |member| {
            let setup = vector(Codec::Rot4, LEN as usize).levels(levels);
            let mut reducer = member.reducer(&setup).unwrap();
            reducer.all_reduce(vec![1.0_f32; LEN as usize]).unwrap();
            let traffic = either!(&reducer, traffic());
            assert_eq!(
                (traffic.between_hosts, traffic.inside_host),
                (between, inside)
            );
        });
    }
}

/// The packed gradients that leave the first host, whose ranks come first.
fn leaving(collective: Collective, hosts: &[usize]) -> f64 {
    const LEN: usize = 1 << 26;
    let labels = hosts
        .iter()
        .enumerate()
        .flat_map(|(host, &ranks)| vec![host; ranks]);
    let topology = Topology::new(labels);
    let recipe = Recipe::new::<f32>(&Policy::default(), &[Tensor::new(&[LEN])]).unwrap();
    let recipe = recipe
        .collective(collective)
        .pace(Pace::new(2).chunk_len(1 << 24));
    let sent = |rank| {
        Schedule::new(&recipe, &topology, rank)
            .unwrap()
            .traffic()
            .between_hosts
    };
    (0..hosts[0]).map(sent).sum::<u64>() as f64 / (LEN / 1024 * 516) as f64
}

#[test]
fn each_stripe_leaves_a_host_once_on_up_to_128_hosts_of_8() {
    for hosts in [
        &[4, 4][..],
        &[3, 1],
        &[1, 3],
        &[4, 2],
        &[2, 2, 2],
        &[4, 2, 3],
        &[8; 128],
    ] {
        let each_way = (hosts.len() - 1) as f64 / hosts.len() as f64;
        let sent = leaving(Collective::AllReduce, hosts);
        assert!(
            (sent / (2.0 * each_way) - 1.0).abs() < 0.001,
            "{hosts:?}: {sent}"
        );
    }
    for collective in [Collective::ReduceScatter, Collective::AllGather] {
        assert_eq!(leaving(collective, &[4; 4]), 0.75);
    }
}

#[test]
fn plain_bytes_and_exact_values_enter_each_host_once_and_at_their_own_width() {
    let topology = Topology::new("aaabbbccc".chars());
    let crossing = |recipe: &Recipe| {
        let schedule = |rank| Schedule::new(recipe, &topology, rank).unwrap();
        (0..9)
            .map(|rank| schedule(rank).traffic().between_hosts)
            .sum::<u64>()
    };
    let lengths = [1, 70_001, 0, 5, 300_000, 17, 0, 9999, 3];
    let halves = vec![Tensor::new(&[10_000]).codec(Codec::Exact); 9];
    let halves = Recipe::new::<bf16>(&Policy::default(), &halves).unwrap();
    for (recipe, bytes) in [
        (Recipe::bytes(&lengths).unwrap(), 380_026),
        (halves, 180_000),
    ] {
        for collective in [Collective::AllGather, Collective::Broadcast { root: 4 }] {
            assert_eq!(crossing(&recipe.clone().collective(collective)), 2 * bytes);
        }
    }
}

/// Each step costs the host microseconds, so a chunk must not have steps for every rank.
#[test]
fn a_chunk_has_as_few_steps_on_128_hosts_as_on_8() {
    for collective in [
        Collective::AllReduce,
        Collective::ReduceScatter,
        Collective::AllGather,
    ] {
        let [few, many] = [64, 1024].map(|ranks| {
            let rows = Tensor::new(&[(1 << 14) / ranks, 4096]).matrix(0);
            let shard = [rows, Tensor::new(&[4])];
            let recipe = match collective {
                Collective::AllGather => Recipe::bytes(&vec![(1 << 27) / ranks; ranks]),
                _ => Recipe::new::<bf16>(&Policy::default(), &vec![shard; ranks].concat()),
            };
            let recipe = recipe.unwrap().collective(collective);
            let recipe = recipe.pace(Pace::new(1).chunk_len(20 << 20));
            let topology = Topology::new((0..ranks).map(|rank| rank / 8));
            let schedule = Schedule::new(&recipe, &topology, 9).unwrap();
            let calls = |step: &Step| match step {
                Step::Start(exchange) => exchange.transfers().len(),
                _ => 1,
            };
            schedule.steps().iter().map(calls).sum::<usize>()
        });
        // There are four chunks, and one agreement on column scales.
        assert!(
            few == many && many < 4 * 20 + 12,
            "{collective:?}: {few}, {many}"
        );
    }
}

/// What an encode loses is kept in a residual and sent later, so the sum over steps stays close to
/// the true sum. That must hold on two levels too, in either collective.
#[test]
fn error_feedback_keeps_the_running_mean_on_two_levels() {
    for hosts in ["aaabb", "aabbcc"] {
        let exact = mean(&gradients(hosts.len(), 0, 30_000));
        on_hosts(hosts, |member| {
            let mut reducer = member.reducer(&vector(Codec::Cntk2, 30_000)).unwrap();
            let own = gradient(member.rank, 0, 30_000);
            let step = |_| {
                let stripe = reducer.reduce_scatter(own.clone(), false).unwrap();
                (reducer.all_reduce(own.clone()).unwrap(), stripe)
            };
            let (wholes, stripes): (Vec<_>, Vec<_>) = (0..50).map(step).unzip();
            for (results, exact) in [(wholes, &exact[..]), (stripes, &exact[reducer.stripe()])] {
                assert!(error(&mean(&results), exact) < error(&results[0], exact) / 100.0);
            }
        });
    }
}
