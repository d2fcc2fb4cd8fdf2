//! The plan and its arithmetic, with no engine.

use grad_reduce::quantize::{Cpu, f16};
use grad_reduce::{Codec, Error, Fingerprint, Plan, Policy, Round, Tensor};

use crate::support::by_hand::ByHand;
use crate::support::cases::gradients;
use crate::support::data::{bits, error, mean};

#[test]
fn each_tensor_gets_its_own_codec_and_only_cntk_keeps_residuals() {
    let tensors = [
        Tensor::new(&[100]),
        Tensor::new(&[64, 300]),
        Tensor::new(&[9001]).codec(Codec::Cntk8),
        Tensor::new(&[3000]).codec(Codec::Rot8),
    ];
    let mut group = ByHand::new(&Policy::default(), &tensors, 3);
    let inputs = gradients(3, 0, group.plans[0].len());
    let (result, exact) = (group.all_reduce(Round::new(1, 0), &inputs), mean(&inputs));
    let expected = [0.0..1e-13, 0.02..0.027, 1e-5..1e-3, 1e-4..3e-4];
    let owners = group.owners.concat();
    for (tensor, range) in group.plans[0].tensor_ranges().iter().enumerate() {
        let error = error(&result[range.clone()], &exact[range.clone()]);
        assert!(expected[tensor].contains(&error), "{tensor}: {error}");
        for residual in [&group.senders[1], &owners] {
            let kept = residual[range.clone()].iter().any(|&value| value != 0.0);
            assert_eq!(kept, tensor == 2);
        }
    }
}

#[test]
fn results_follow_the_tensor_through_a_rebuild() {
    let (a, b) = (
        Tensor::new(&[70, 100]).key(5),
        Tensor::new(&[20_001]).key(9),
    );
    let swapped = |values: &Vec<f32>| [&values[7000..], &values[..7000]].concat();
    for codec in [Codec::Rot2, Codec::Cntk1] {
        let mut kept = ByHand::new(&Policy::new(codec), &[a.clone(), b.clone()], 3);
        kept.all_reduce(Round::new(0, 0), &gradients(3, 0, 27_001));

        let mut rebuilt = ByHand::new(&Policy::new(codec), &[b.clone(), a.clone()], 3);
        rebuilt.senders = kept.senders.iter().map(swapped).collect();
        let owners = swapped(&kept.owners.concat());
        let stripe = |plan: &Plan| owners[plan.stripe()].to_vec();
        rebuilt.owners = rebuilt.plans.iter().map(stripe).collect();

        let (round, next) = (Round::new(0, 1), gradients(3, 1, 27_001));
        let moved: Vec<_> = next.iter().map(swapped).collect();
        let expected = swapped(&kept.all_reduce(round, &next));
        assert!(bits(&rebuilt.all_reduce(round, &moved)) == bits(&expected));
    }
}

#[test]
fn errors_average_out_over_steps_and_over_keys() {
    let inputs = gradients(2, 0, 8192);
    let run = |step, key| {
        let tensors = [Tensor::new(&[8192]).key(key)];
        ByHand::new(&Policy::default(), &tensors, 2).all_reduce(Round::new(0, step), &inputs)
    };
    let steps: Vec<_> = (0..16).map(|step| run(step, 0)).collect();
    let keys: Vec<_> = (0..16).map(|key| run(0, key)).collect();
    for results in [steps, keys] {
        assert!(error(&mean(&results), &mean(&inputs)) < 1.2 * 0.0233 / 16.0);
    }
}

#[test]
fn stripes_tile_the_bucket_with_little_padding() {
    let shapes: [&[usize]; 6] = [
        &[],
        &[0, 10],
        &[300_001],
        &[64, 64, 3, 3],
        &[4000],
        &[2, 70_000],
    ];
    let tensors = shapes.map(Tensor::new);
    for policy in [Codec::Rot1, Codec::Cntk1, Codec::Exact].map(Policy::new) {
        let plan = |rank, ranks| Plan::new::<f32>(&policy, &tensors, rank, ranks).unwrap();
        let whole = plan(0, 1);
        assert!(policy == Policy::new(Codec::Exact) || whole.scatter_bytes() < whole.len() / 5);
        for ranks in [2, 3, 7, 64] {
            let mut end = 0;
            for stripe in (0..ranks).map(|rank| plan(rank, ranks).stripe()) {
                assert_eq!(stripe.start, end);
                end = stripe.end;
            }
            assert_eq!(end, whole.len());
            assert!(plan(0, ranks).scatter_bytes() <= whole.scatter_bytes() / ranks + 4096);
        }
    }
}

#[test]
fn one_like_tensor_for_each_rank_gives_equal_shards() {
    for (len, rank) in [(5, 6), (5000, 3), (123_457, 1)] {
        let shards = vec![Tensor::new(&[len]); 7];
        let plan = Plan::new::<f32>(&Policy::default(), &shards, rank, 7).unwrap();
        assert_eq!(plan.stripe(), rank * len..(rank + 1) * len);
    }
}

#[test]
fn fingerprints_name_what_differs() {
    let (policy, round) = (Policy::default(), Round::new(1, 2));
    let plan = |policy, shape: &[usize], rank| {
        Plan::new::<f32>(&policy, &[Tensor::new(shape)], rank, 2).unwrap()
    };
    let check = |other: Plan, its_round| {
        let first = plan(policy, &[100, 100], 0).fingerprint(round);
        let both = [first, other.fingerprint(its_round)].map(Fingerprint::to_bytes);
        Fingerprint::check(both.as_flattened()).map_err(|error| error.to_string())
    };
    let same = || plan(policy, &[100, 100], 1);
    assert_eq!(check(same(), round), Ok(()));
    let halves = Plan::new::<f16>(&policy, &[Tensor::new(&[100, 100])], 1, 2).unwrap();
    for (other, its_round, cause) in [
        (plan(policy, &[100, 101], 1), round, "(10000 and 10100)"),
        (plan(policy, &[50, 200], 1), round, "shapes"),
        (
            plan(policy.gather_codec(Codec::Rot8), &[100, 100], 1),
            round,
            "codecs",
        ),
        (
            plan(policy.error_feedback(true), &[100, 100], 1),
            round,
            "feedback",
        ),
        (halves, round, "type"),
        (same().chunks(1).unwrap().remove(0), round, "chunks"),
        (same(), Round::new(3, 2), "seed (1 and 3)"),
        (same(), Round::new(1, 3), "step (2 and 3)"),
    ] {
        let message = check(other, its_round).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    assert!(Fingerprint::check(&[]).is_err() && Fingerprint::check(&[0; 65]).is_err());
}

#[test]
fn bad_plans_and_buffers_are_refused() {
    let new = |policy, shape: &[usize], rank, ranks| {
        Plan::new::<f32>(&policy, &[Tensor::new(shape)], rank, ranks)
    };
    let policy = Policy::new(Codec::Cntk1);
    for (rank, ranks) in [(0, 0), (2, 2), (0, usize::MAX)] {
        assert!(matches!(
            new(policy, &[1], rank, ranks),
            Err(Error::Rank { .. })
        ));
    }
    let mixed = new(policy.gather_codec(Codec::Rot4), &[5000], 0, 2);
    assert!(matches!(mixed, Err(Error::Families { .. })));
    assert!(matches!(
        new(policy, &[usize::MAX, 2], 0, 2),
        Err(Error::Codec(_))
    ));

    let (plan, cpu) = (new(policy, &[5000], 0, 2).unwrap(), Cpu::new());
    let mut sent = vec![0; 2 * plan.scatter_bytes()];
    let steps = plan.on_cpu(&cpu, Round::default());
    let refusal = steps.encode(&[0.0_f32; 5000], None, &mut sent).unwrap_err();
    assert!(refusal.to_string().contains("the sender's residual"));
    assert!(matches!(
        steps.decode(&sent, &mut [0.0_f32; 4999]),
        Err(Error::Length { .. })
    ));
}
