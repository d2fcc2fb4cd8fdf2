//! Tests that need a GPU.

#[cfg(feature = "nccl")]
mod nccl;
#[path = "../support/mod.rs"]
mod support;

use grad_reduce::quantize::gpu_device::{DevicePtr, ForeignSlice};
use grad_reduce::{Codec, GpuReducer, Group, Setup, Tensor};
use support::cases::{self, gradient};
use support::data::{bits, error};
use support::member::{on_hosts, on_threads, open_gpu};

#[test]
#[ignore = "needs a GPU"]
fn every_case_passes_on_ranks_that_mix_gpu_and_cpu() {
    let gpu = open_gpu();
    for hosts in ["a", "aaa", "aab", "abcab", "aabbcc"] {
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
fn a_reducer_works_in_foreign_memory_with_mixed_codecs() {
    let (gpu, stream) = open_gpu();
    let cntk = Tensor::new(&[30, 101]).codec(Codec::Cntk1);
    let tensors = [Tensor::new(&[9001]), Tensor::new(&[7]), cntk];
    let alone = Group::threads(1).remove(0);
    let mut reducer = GpuReducer::new(&Setup::new(tensors), alone, &gpu).unwrap();
    let input = gradient(0, 0, reducer.bucket_len());

    let [owner, mut tracked] = [(); 2].map(|()| stream.clone_htod(&input).unwrap());
    // SAFETY: `owner` outlives the work, all of which is ordered with one stream.
    let mut foreign =
        unsafe { ForeignSlice::<f32>::new(&stream, owner.device_ptr(&stream).0, input.len()) };
    reducer.all_reduce(&stream, &mut foreign).unwrap();
    reducer.reset().unwrap();
    reducer.all_reduce(&stream, &mut tracked).unwrap();

    let [result, expected] = [owner, tracked].map(|each| stream.clone_dtoh(&each).unwrap());
    assert!(bits(&result) == bits(&expected));
    assert!((0.02..0.027).contains(&error(&result[..9001], &input[..9001])));
}
