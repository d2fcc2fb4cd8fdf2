//! Tests that need a GPU.

#[cfg(feature = "nccl")]
mod nccl;
#[path = "../support/mod.rs"]
mod support;

use grad_reduce::quantize::gpu_device::{DevicePtr, ForeignSlice};
use grad_reduce::{Codec, Policy, Round, Tensor};
use support::by_hand::ByHand;
use support::cases::{self, gradients};
use support::data::{bits, error};
use support::member::{on_hosts, on_threads, open_gpu};

#[test]
#[ignore = "needs a GPU"]
fn every_case_passes_on_ranks_that_mix_gpu_and_cpu() {
    let gpu = open_gpu();
    for hosts in ["a", "aaa", "aab", "abcab"] {
        on_hosts(hosts, |member| {
            member.gpu = (member.rank % 2 == 0).then(|| gpu.clone());
            cases::all(member);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_buffer_on_one_rank_is_an_error_on_all() {
    on_threads(2, |member| {
        member.gpu = Some(open_gpu());
        let error = cases::a_short_buffer_on_one_rank_is_an_error_on_all(member);
        assert!(error.to_string().contains("has length 49999"), "{error}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_steps_work_in_foreign_memory_with_mixed_codecs() {
    let (gpu, stream) = open_gpu();
    let cntk = Tensor::new(&[30, 101]).codec(Codec::Cntk1);
    let tensors = [Tensor::new(&[9001]), Tensor::new(&[7]), cntk];
    let mut by_hand = ByHand::new(&Policy::default(), &tensors, 1);
    let (plan, round) = (by_hand.plans[0].clone(), Round::new(1, 2));
    let inputs = gradients(1, 0, plan.len());
    let expected = by_hand.all_reduce(round, &inputs);

    let owner = stream.clone_htod(&inputs[0]).unwrap();
    // SAFETY: `owner` outlives the work, all of which is on one stream.
    let mut values =
        unsafe { ForeignSlice::<f32>::new(&stream, owner.device_ptr(&stream).0, plan.len()) };
    let [mut first, mut second] = [(); 2].map(|()| stream.alloc_zeros::<f32>(plan.len()).unwrap());
    let lens = [plan.scatter_bytes(), plan.gather_bytes()];
    let [mut sent, mut mean] = lens.map(|len| stream.alloc_zeros::<u8>(len).unwrap());
    let steps = plan.on_gpu(&gpu, &stream, round);
    steps.encode(&values, Some(&mut first), &mut sent).unwrap();
    steps
        .recode::<f32>(&sent, Some(&mut second), &mut mean)
        .unwrap();
    steps.decode(&mean, &mut values).unwrap();

    let result = stream.clone_dtoh(&owner).unwrap();
    assert!(bits(&result[..9008]) == bits(&expected[..9008]));
    assert!(error(&result, &expected) < 1e-10);
    assert!(error(&stream.clone_dtoh(&first).unwrap(), &by_hand.senders[0]) < 1e-10);
}
