//! The cases that every engine must pass. Each rank of a group runs them together.

use grad_reduce::quantize::{Cpu, bf16, f16};
use grad_reduce::{Codec, CpuReducer, Error, Group, Levels, Op, Policy, Round, Setup, Tensor};

use super::by_hand::ByHand;
use super::data::{bits, error, mean, noise};
use super::member::{Member, either};

/// Those that leave the group usable.
pub(crate) fn all(member: &mut Member) {
    let cases = [
        every_codec_gives_all_ranks_the_same_bits,
        reduce_scatter_gives_the_mean_of_the_stripe,
        the_flat_schedule_gives_the_bits_of_its_steps_run_by_hand,
        all_gather_gives_every_stripe_and_a_sum_is_not_divided,
        gathered_and_broadcast_values_keep_every_bit,
        bytes_of_any_lengths_are_gathered_up_to_a_limit,
        started_calls_each_have_their_own_result,
        tiny_and_empty_buckets,
        an_infinity_reaches_every_rank_and_the_next_step_is_clean,
        f16_sums_do_not_overflow,
        ranks_that_disagree_all_get_an_error,
        a_restored_run_continues_bit_for_bit,
    ];
    for (index, case) in cases.into_iter().enumerate() {
        eprintln!("rank {} starts case {index}", member.rank);
        case(member);
    }
}

pub(crate) fn vector(codec: Codec, len: usize) -> Setup {
    Setup::new([Tensor::new(&[len]).codec(codec)]).chunk_len(4096)
}

pub(crate) fn gradient(rank: usize, step: u64, len: usize) -> Vec<f32> {
    noise(1000 * step + rank as u64, len)
}

pub(crate) fn gradients(ranks: usize, step: u64, len: usize) -> Vec<Vec<f32>> {
    (0..ranks).map(|rank| gradient(rank, step, len)).collect()
}

/// Each rank puts a checksum in its own place among zeros, and an exact mean shows them all.
fn assert_same_on_all_ranks(member: &mut Member, values: &[u32]) {
    let sum = values.iter().fold(0_u32, |sum, &v| {
        (sum ^ v).wrapping_mul(0x0100_0193).rotate_left(5)
    });
    let mut sums = vec![0.0; member.ranks];
    sums[member.rank] = f64::from(sum);
    let reducer = member.reducer(&vector(Codec::Exact, member.ranks));
    let sums = reducer.unwrap().all_reduce(sums).unwrap();
    assert!(sums.iter().all(|&sum| sum == sums[0]), "{sums:?}");
}

fn mixed_tensors() -> [Tensor; 5] {
    [&[3][..], &[90, 201], &[0, 5], &[12_001], &[]].map(Tensor::new)
}

fn policies() -> impl Iterator<Item = Policy> {
    let codecs = Codec::ALL.iter().filter(|&&codec| codec != Codec::Cntk64);
    codecs.map(|&codec| Policy::new(codec)).chain([
        Policy::new(Codec::Rot2)
            .gather_codec(Codec::Rot8)
            .error_feedback(true),
        Policy::new(Codec::Rot3)
            .gather_codec(Codec::Rot5)
            .row_scales(true),
        Policy::new(Codec::Cntk4)
            .gather_codec(Codec::Cntk2)
            .exact_below(0),
    ])
}

pub(crate) fn the_flat_schedule_gives_the_bits_of_its_steps_run_by_hand(member: &mut Member) {
    let (tensors, mut seen) = (mixed_tensors(), Vec::new());
    for policy in policies() {
        let setup = Setup::new(tensors.clone())
            .policy(policy)
            .levels(Levels::Flat);
        let mut reducer = member.reducer(&setup.seed(7).chunk_len(4096)).unwrap();
        let (len, mut by_hand) = (
            reducer.bucket_len(),
            ByHand::new(&policy, &tensors, member.ranks),
        );
        for step in 0..2 {
            let result = reducer
                .all_reduce(gradient(member.rank, step, len))
                .unwrap();
            seen.extend(bits(&result));
            if member.rank == 0 {
                let inputs = gradients(member.ranks, step, len);
                let expected = by_hand.all_reduce(Round::new(7, step), &inputs);
                if member.gpu.is_some() {
                    // A GPU rounds in its own way, which changes some codes, but not what is lost.
                    let [lost, usual] =
                        [&result, &expected].map(|each| error(each, &mean(&inputs)));
                    assert!(
                        (lost - usual).abs() <= 0.1 * usual + 1e-8,
                        "{policy:?}: {lost}, not {usual}"
                    );
                } else {
                    assert!(bits(&result) == bits(&expected), "{policy:?}");
                }
            }
        }
    }
    assert_same_on_all_ranks(member, &seen);
}

/// What one encode with the first stage's codec loses.
fn error_of_one_encode(policy: &Policy, tensors: &[Tensor], values: &[f32]) -> f64 {
    let (setup, alone) = (Setup::new(tensors.to_vec()), Group::threads(1).remove(0));
    let mut reducer = CpuReducer::new(&setup.policy(*policy), alone, &Cpu::new()).unwrap();
    let mut decoded = vec![0.0; values.len()];
    reducer.reduce_scatter(values, &mut decoded).unwrap();
    error(&decoded, values)
}

/// The default schedule loses no more than two encodes do in theory, or than the flat one does.
pub(crate) fn every_codec_gives_all_ranks_the_same_bits(member: &mut Member) {
    let (tensors, mut seen) = (mixed_tensors(), Vec::new());
    for policy in policies() {
        let setup = Setup::new(tensors.clone()).policy(policy).chunk_len(4096);
        let mut reducer = member.reducer(&setup).unwrap();
        let len = reducer.bucket_len();
        let result = reducer.all_reduce(gradient(member.rank, 0, len)).unwrap();
        seen.extend(bits(&result));
        if member.rank == 0 {
            let inputs = gradients(member.ranks, 0, len);
            let flat =
                ByHand::new(&policy, &tensors, member.ranks).all_reduce(Round::default(), &inputs);
            let [lost, most] = [result, flat].map(|result| error(&result, &mean(&inputs)));
            let once = error_of_one_encode(&policy, &tensors, &mean(&inputs));
            let most = most.max(2.0 * once + once * once);
            // CNTK's codecs clip at four deviations, so at 16 bits one value can be all the error.
            let clipped = if policy == Policy::new(Codec::Cntk16) {
                1e-5
            } else {
                1e-8
            };
            assert!(
                lost <= 1.1 * most + clipped,
                "{policy:?}: {lost} and {most}"
            );
        }
    }
    assert_same_on_all_ranks(member, &seen);

    let mut doubles = member.reducer(&vector(Codec::Cntk64, 9000)).unwrap();
    let result = doubles
        .all_reduce(vec![1.0 + 1e-12 * member.rank as f64; 9000])
        .unwrap();
    let expected = 1.0 + 0.5e-12 * (member.ranks - 1) as f64;
    assert!(result.iter().all(|value| (value - expected).abs() < 1e-15));
}

pub(crate) fn reduce_scatter_gives_the_mean_of_the_stripe(member: &mut Member) {
    let len = 40_000 * member.ranks;
    let mut reducer = member.reducer(&vector(Codec::Rot4, len)).unwrap();
    let exact = mean(&gradients(member.ranks, 0, len));
    for started in [false, true] {
        let stripe = reducer
            .reduce_scatter(gradient(member.rank, 0, len), started)
            .unwrap();
        let error = error(&stripe, &exact[reducer.stripe()]);
        assert!((0.0105..0.0127).contains(&error), "{error}");
    }
}

pub(crate) fn all_gather_gives_every_stripe_and_a_sum_is_not_divided(member: &mut Member) {
    let len = 30_000 * member.ranks + 7;
    let mut reducer = member
        .reducer(&vector(Codec::Rot8, len).op(Op::Sum))
        .unwrap();
    let stripe = reducer
        .reduce_scatter(gradient(member.rank, 0, len), false)
        .unwrap();
    let gathered = reducer.all_gather(stripe, true).unwrap();
    let reduced = reducer.all_reduce(gradient(member.rank, 0, len)).unwrap();
    let mut sum = mean(&gradients(member.ranks, 0, len));
    sum.iter_mut().for_each(|mean| *mean *= member.ranks as f32);
    assert!(error(&gathered, &sum) < 3e-4 && error(&reduced, &sum) < 3e-4);
    assert_same_on_all_ranks(member, &bits(&gathered));
}

/// Weights travel this way. Every bit pattern is there, so NaNs with payloads are too.
pub(crate) fn gathered_and_broadcast_values_keep_every_bit(member: &mut Member) {
    let patterns: Vec<_> = (0..=u16::MAX).chain(0..7).map(bf16::from_bits).collect();
    let same = |values: Vec<bf16>| {
        bytemuck::cast_slice::<_, u16>(&values) == bytemuck::cast_slice::<_, u16>(&patterns)
    };
    let setup = Setup::new([Tensor::new(&[patterns.len()])]).chunk_len(4096);
    // In these shards, an exact tensor of an odd length stands between two that are coded.
    let shard = [9000, 333, 5000].map(|len| Tensor::new(&[len]));
    let shards = Setup::new(vec![shard; member.ranks].concat()).chunk_len(4096);
    let [mut reducer, mut mixed] = [setup, shards].map(|setup| member.reducer(&setup).unwrap());

    let stripe = patterns[reducer.stripe()].to_vec();
    assert!(same(reducer.all_gather(stripe, false).unwrap()));
    for root in [0, member.ranks - 1] {
        let mut own = patterns.clone();
        own.rotate_left(usize::from(member.rank != root));
        assert!(same(reducer.broadcast(root, own).unwrap()));
    }

    let nans = |rank: usize| (0..333).map(move |i| 0x7f81 + (rank + i) as u16 % 127);
    let mut own = vec![bf16::ONE; 14_333];
    own.splice(9000..9333, nans(member.rank).map(bf16::from_bits));
    let gathered = mixed.all_gather(own, true).unwrap();
    for (rank, shard) in gathered.chunks(14_333).enumerate() {
        assert!(shard[9000..9333].iter().map(|v| v.to_bits()).eq(nans(rank)));
        let coded = shard[..9000].iter().chain(&shard[9333..]);
        let coded: Vec<_> = coded.map(|value| value.to_f32()).collect();
        assert!(error(&coded, &[1.0; 14_000]) < 0.02);
    }
}

pub(crate) fn bytes_of_any_lengths_are_gathered_up_to_a_limit(member: &mut Member) {
    let mut reducer = member.reducer::<f32>(&vector(Codec::Rot4, 0)).unwrap();
    for lengths in [[1, 70_001, 0], [20_003; 3], [0; 3]] {
        let bytes = |rank: usize| (0..lengths[rank % 3]).map(move |i| (i % 251 + rank) as u8);
        let all: Vec<Vec<_>> = (0..member.ranks).map(|r| bytes(r).collect()).collect();
        let total = all.concat().len();
        if total > 0 {
            let limit = total - usize::from(member.rank == 0);
            let refusal = reducer.all_gather_bytes(&all[member.rank], limit);
            assert!(matches!(refusal, Err(Error::Limit { .. })));
        }
        assert!(reducer.all_gather_bytes(&all[member.rank], total).unwrap() == all);
    }
}

pub(crate) fn started_calls_each_have_their_own_result(member: &mut Member) {
    let (setup, rank) = (vector(Codec::Cntk2, 45_000), member.rank);
    let [mut started, mut other, mut blocking] = [(); 3].map(|()| member.reducer(&setup).unwrap());
    let input = |step| gradient(rank, step, 45_000);
    let (first, beside) = (started.start(input(0)), other.start(input(0)));
    drop(started.start(input(1)));
    let third = started.start(input(2));
    let fourth = started.all_reduce(input(3)).unwrap();
    let expected = [0, 1, 2, 3].map(|step| blocking.all_reduce(input(step)).unwrap());
    assert!(fourth == expected[3] && third() == expected[2]);
    assert!(beside() == expected[0] && first() == expected[0]);
}

pub(crate) fn tiny_and_empty_buckets(member: &mut Member) {
    for codec in [Codec::Exact, Codec::Rot8, Codec::Cntk8] {
        for len in [0, 7] {
            let mut reducer = member.reducer(&vector(codec, len)).unwrap();
            let input = |rank: usize| (0..len).map(|i| (i + rank) as f32).collect::<Vec<_>>();
            let exact = mean(&(0..member.ranks).map(input).collect::<Vec<_>>());
            let result = reducer.all_reduce(input(member.rank)).unwrap();
            assert!(error(&result, &exact) < 1e-3, "{codec}: {result:?}");
            let stripe = reducer.reduce_scatter(input(member.rank), false).unwrap();
            assert!(error(&stripe, &exact[reducer.stripe()]) < 1e-3);
        }
    }
}

pub(crate) fn an_infinity_reaches_every_rank_and_the_next_step_is_clean(member: &mut Member) {
    for codec in [Codec::Rot4, Codec::Cntk1, Codec::Cntk4, Codec::Exact] {
        let mut reducer = member.reducer(&vector(codec, 20_000)).unwrap();
        let mut values = gradient(member.rank, 0, 20_000);
        if member.rank == member.ranks - 1 {
            values[5000] = f32::INFINITY;
        }
        let spoiled = reducer.all_reduce(values).unwrap();
        assert!(!spoiled[5000].is_finite(), "{codec}");
        assert!(
            spoiled[..4096]
                .iter()
                .chain(&spoiled[5120..])
                .all(|v| v.is_finite())
        );
        let clean = reducer
            .all_reduce(gradient(member.rank, 1, 20_000))
            .unwrap();
        assert!(clean.iter().all(|value| value.is_finite()), "{codec}");
    }
}

pub(crate) fn f16_sums_do_not_overflow(member: &mut Member) {
    for codec in [Codec::Rot4, Codec::Cntk1, Codec::Exact] {
        let mut reducer = member.reducer(&vector(codec, 8192)).unwrap();
        let result = reducer
            .all_reduce(vec![f16::from_f32(40_000.0); 8192])
            .unwrap();
        let result: Vec<_> = result.iter().map(|value| value.to_f32()).collect();
        let average = result.iter().sum::<f32>() / 8192.0;
        assert!((average - 40_000.0).abs() < 200.0, "{codec}: {average}");
        assert!(error(&result, &[40_000.0; 8192]) < 0.03, "{codec}");
    }
}

pub(crate) fn ranks_that_disagree_all_get_an_error(member: &mut Member) {
    let (usual, last) = (vector(Codec::Rot4, 50_000), member.ranks - 1);
    for (odd, cause) in [
        (vector(Codec::Rot2, 50_000), "disagree on the codecs"),
        (
            vector(Codec::Rot4, 50_001),
            "the number of values (50000 and 50001)",
        ),
        (usual.clone().seed(1), "the seed"),
        (usual.clone().chunk_len(8192), "the size of the chunks"),
        (usual.clone().op(Op::Sum), "the op"),
        (usual.clone().levels(Levels::Flat), "the levels"),
        (vector(Codec::Cntk64, 50_000), "cntk64 needs f64"),
    ] {
        let setup = if member.rank == last { &odd } else { &usual };
        match member.reducer::<f32>(setup) {
            Ok(_) => assert_eq!(member.ranks, 1, "{cause}"),
            Err(error) => assert!(error.to_string().contains(cause), "{error}"),
        }
    }
}

/// This leaves the group broken.
pub(crate) fn a_short_buffer_on_one_rank_is_an_error_on_all(member: &mut Member) -> Error {
    let mut reducer = member.reducer(&vector(Codec::Rot4, 50_000)).unwrap();
    let len = 50_000 - usize::from(member.rank == member.ranks - 1);
    let error = reducer.all_reduce(vec![1.0_f32; len]).unwrap_err();
    assert!(reducer.all_reduce(vec![1.0; 50_000]).is_err());
    error
}

pub(crate) fn a_restored_run_continues_bit_for_bit(member: &mut Member) {
    let input = |step| gradient(member.rank, step, 20_000);
    let inputs = [0, 1, 2].map(input);
    // Other chunks give a block to another rank, which matters if that has another kind of device.
    let on_a_gpu = f32::from(member.gpu.is_some());
    let mut census = member.reducer(&vector(Codec::Exact, 1)).unwrap();
    let is_one_kind = census.all_reduce(vec![on_a_gpu]).unwrap() == [on_a_gpu];
    drop(census);
    let chunk_len = if is_one_kind { 1 << 20 } else { 4096 };
    for codec in [Codec::Rot2, Codec::Cntk1] {
        let mut reducer = member.reducer(&vector(codec, 20_000).seed(3)).unwrap();
        let first = reducer.all_reduce(inputs[0].clone()).unwrap();
        let saved = either!(&reducer, save()).unwrap();
        let rest = [1, 2].map(|step| reducer.all_reduce(inputs[step].clone()).unwrap());

        let mut resumed = member
            .reducer(&vector(codec, 20_000).chunk_len(chunk_len))
            .unwrap();
        either!(&mut resumed, restore(&saved)).unwrap();
        assert!(rest == [1, 2].map(|step| resumed.all_reduce(inputs[step].clone()).unwrap()));
        either!(&mut resumed, reset()).unwrap();
        assert!(first == resumed.all_reduce(inputs[0].clone()).unwrap());

        // With the residuals scaled like the gradient, so is the result.
        either!(&mut resumed, rescale(0.25)).unwrap();
        let quarter = |values: &[f32]| values.iter().map(|v| v * 0.25).collect::<Vec<_>>();
        assert!(quarter(&rest[0]) == resumed.all_reduce(quarter(&inputs[1])).unwrap());
    }
}
