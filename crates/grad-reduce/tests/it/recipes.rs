//! Recipes and their arithmetic, with no engine.

use grad_reduce::quantize::f16;
use grad_reduce::schedule::{Collective, Host, Pace, Recipe, Schedule, Topology};
use grad_reduce::{Codec, Error, Policy, Round, Tensor};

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
    let inputs = gradients(3, 0, 31_301);
    let (result, exact) = (group.all_reduce(Round::new(1, 0), &inputs), mean(&inputs));
    let expected = [0.0..1e-13, 0.02..0.027, 1e-5..1e-3, 1e-4..3e-4];
    let owners = group.owners.concat();
    let ranges = [0..100, 100..19_300, 19_300..28_301, 28_301..31_301];
    for (tensor, range) in ranges.iter().enumerate() {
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
        if codec.is_cntk() {
            rebuilt.senders = kept.senders.iter().map(swapped).collect();
            let owners = swapped(&kept.owners.concat());
            let stripe = |schedule: &Schedule| owners[schedule.stripe()].to_vec();
            rebuilt.owners = rebuilt.schedules.iter().map(stripe).collect();
        }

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
        let whole = Recipe::new::<f32>(&policy, &tensors).unwrap();
        let packed = whole.layout().packed_len();
        assert!(policy == Policy::new(Codec::Exact) || packed < whole.len() / 5);
        for ranks in [2, 3, 7, 64] {
            let mut end = 0;
            for stripe in (0..ranks).map(|rank| whole.stripe(rank, ranks).unwrap()) {
                assert_eq!(stripe.start, end);
                end = stripe.end;
                let bytes = whole.layout().packed_range(stripe).unwrap().len();
                assert!(bytes <= packed / ranks + 4096);
            }
            assert_eq!(end, whole.len());
        }
    }
}

#[test]
fn one_like_tensor_for_each_rank_gives_equal_shards() {
    for (len, rank) in [(5, 6), (5000, 3), (123_457, 1)] {
        let shards = vec![Tensor::new(&[len]); 7];
        let recipe = Recipe::new::<f32>(&Policy::default(), &shards).unwrap();
        assert_eq!(
            recipe.stripe(rank, 7).unwrap(),
            rank * len..(rank + 1) * len
        );
    }
}

#[test]
fn the_vote_covers_all_that_shapes_the_messages_and_names_what_differs() {
    let (policy, round) = (Policy::default(), Round::new(1, 2));
    let new = |policy, shape: &[usize]| Recipe::new::<f32>(&policy, &[Tensor::new(shape)]).unwrap();
    let vote = |recipe: &Recipe, round| recipe.vote(round, Host::named("a"), &[]).unwrap();
    let count = |first: &Recipe, other: &Recipe, its_round| {
        let [first, other] = [vote(first, round), vote(other, its_round)];
        let counted = first.count(&[*first.bytes(), *other.bytes()].concat());
        counted.map(drop).map_err(|error| error.to_string())
    };
    let same = new(policy, &[100, 100]);
    assert_eq!(count(&same, &same, round), Ok(()));
    let halves = Recipe::new::<f16>(&policy, &[Tensor::new(&[100, 100])]).unwrap();
    let paced = |pace| same.clone().pace(pace);
    for (other, its_round, cause) in [
        (new(policy, &[100, 101]), round, "(10000 and 10100)"),
        (new(policy, &[50, 200]), round, "shapes"),
        (
            new(policy.gather_codec(Codec::Rot8), &[100, 100]),
            round,
            "codecs",
        ),
        (
            new(policy.error_feedback(true), &[100, 100]),
            round,
            "feedback",
        ),
        (halves, round, "type"),
        (paced(Pace::new(2)), round, "chunks"),
        (paced(Pace::new(1).chunk_len(5000)), round, "chunks"),
        (paced(Pace::new(1).overlap_len(5000)), round, "chunks"),
        (paced(Pace::new(1).least_message_len(1)), round, "chunks"),
        (same.clone(), Round::new(3, 2), "seed (1 and 3)"),
        (same.clone(), Round::new(1, 3), "step (2 and 3)"),
    ] {
        let message = count(&same, &other, its_round).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    let [first, second] =
        [0, 1].map(|root| same.clone().collective(Collective::Broadcast { root }));
    assert!(count(&first, &second, round).unwrap_err().contains("root"));
    let [first, second] = [[1, 2], [2, 1]].map(|lengths| Recipe::bytes(&lengths).unwrap());
    assert!(
        count(&first, &second, round)
            .unwrap_err()
            .contains("shapes")
    );
    assert!(vote(&same, round).count(&[]).is_err() && vote(&same, round).count(&[0; 65]).is_err());
}

#[test]
fn bad_recipes_are_refused() {
    let new = |policy, shape: &[usize]| Recipe::new::<f32>(&policy, &[Tensor::new(shape)]);
    let policy = Policy::new(Codec::Cntk1);
    for (rank, ranks) in [(0, 0), (2, 2), (0, usize::MAX)] {
        let stripe = new(policy, &[1]).unwrap().stripe(rank, ranks);
        assert!(matches!(stripe, Err(Error::Rank { .. })));
    }
    let mixed = new(policy.gather_codec(Codec::Rot4), &[5000]);
    assert!(matches!(mixed, Err(Error::Families { .. })));
    assert!(matches!(
        new(policy, &[usize::MAX, 2]),
        Err(Error::Codec(_))
    ));
    assert!(Recipe::bytes(&[usize::MAX, 2]).is_err());

    let bytes = Recipe::bytes(&[3, 4]).unwrap();
    for (collective, ranks, cause) in [
        (Collective::AllReduce, 2, "reduce plain bytes"),
        (Collective::AllGather, 3, "the list of lengths"),
        (Collective::Broadcast { root: 2 }, 2, "no rank 2"),
    ] {
        let recipe = bytes.clone().collective(collective);
        let error = Schedule::new(&recipe, &Topology::new(0..ranks), 0).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
