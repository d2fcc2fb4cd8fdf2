//! The host code of the GPU's reducer, against a driver and an NCCL that record it.
//!
//! The stand-in kernels hash their inputs, so results are compared with each other and never with a mean.

#[allow(dead_code, reason = "these tests do not use the fake driver")]
#[path = "../../../../gpu-device/tests/support/build.rs"]
mod build;
#[path = "../../../../quantize/tests/it/recorded/kernels.rs"]
mod kernels;
#[allow(dead_code, reason = "these tests do not fork")]
#[path = "../../../../gpu-device/tests/support/process.rs"]
mod process;
#[path = "../../../../gpu-device/tests/recorder/mod.rs"]
mod recorder;

mod fake_nccl;
mod nccl;
mod pinned;

use std::sync::Arc;

use grad_reduce::quantize::gpu_device::{CudaSlice, CudaStream, DevicePtr, ForeignSlice};
use grad_reduce::{Codec, GpuReducer, Policy, Setup, Tensor};

use crate::support::cases::gradient;
use crate::support::data::bits;
use crate::support::member::{Any, Member};

/// Each rank's host: one rank, the flat schedule, a swap between two hosts, and two levels on three.
const HOSTS: [&str; 4] = ["a", "abc", "abb", "abca"];

/// A bucket with residuals and with rotated, exact and CNTK tensors, which takes several chunks.
fn setup() -> Setup {
    let cntk = Tensor::new(&[30, 101]).codec(Codec::Cntk1);
    let tensors = [Tensor::new(&[60_001]), Tensor::new(&[7]), cntk];
    let policy = Policy::new(Codec::Rot2).error_feedback(true);
    Setup::new(tensors).policy(policy).chunk_len(1024)
}

/// A bucket of 8 blocks, which goes through a step in one chunk.
fn one_chunk() -> Setup {
    Setup::new([Tensor::new(&[8192]).codec(Codec::Rot4)])
}

/// One rank's reducer, and its caller's stream.
struct Rank {
    reducer: GpuReducer<f32>,
    stream: Arc<CudaStream>,
    rank: usize,
}

/// A buffer that orders nothing by itself, as PyTorch's do not, so the reducer's own waits must.
struct Untracked {
    view: ForeignSlice<f32>,
    _owner: CudaSlice<f32>,
}

impl Rank {
    fn new(member: &mut Member, setup: &Setup) -> Self {
        let Any::Gpu(reducer, stream) = member.reducer(setup).unwrap() else {
            panic!("the member has no GPU");
        };
        let rank = member.rank;
        Self {
            reducer,
            stream,
            rank,
        }
    }

    fn upload(&self, step: u64, len: usize) -> Untracked {
        let owner = self
            .stream
            .clone_htod(&gradient(self.rank, step, len))
            .unwrap();
        // SAFETY: the view's uses are all given this stream, on which the owner is freed too.
        let view =
            unsafe { ForeignSlice::new(&self.stream, owner.device_ptr(&self.stream).0, len) };
        Untracked {
            view,
            _owner: owner,
        }
    }

    fn values(&self, step: u64) -> Untracked {
        self.upload(step, self.reducer.bucket_len())
    }

    fn download(&self, buffer: &impl DevicePtr<f32>) -> Vec<u32> {
        bits(&self.stream.clone_dtoh(buffer).unwrap())
    }

    /// Makes each collective with no wait in between, and gives the buffers that hold the results.
    fn collectives(&mut self) -> [Untracked; 3] {
        let mut buffers = [0, 1, 2].map(|step| self.values(step));
        let mut stripe = self.upload(3, self.reducer.stripe().len());
        let (
            Self {
                reducer, stream, ..
            },
            [first, second, third],
        ) = (self, &mut buffers);
        reducer.all_reduce(stream, &mut first.view).unwrap();
        reducer
            .reduce_scatter(stream, &second.view, &mut stripe.view)
            .unwrap();
        reducer
            .all_gather_packed(stream, &stripe.view, &mut second.view)
            .unwrap();
        reducer
            .all_gather(stream, &stripe.view, &mut third.view)
            .unwrap();
        reducer.broadcast(stream, 0, &mut third.view).unwrap();
        reducer.all_reduce(stream, &mut third.view).unwrap();
        buffers
    }
}

/// The results of every collective, of started calls, and of a step after a restore.
fn results(member: &mut Member, setup: &Setup) -> Vec<Vec<u32>> {
    let mut rank = Rank::new(member, setup);
    let buffers = rank.collectives();
    let mut results: Vec<_> = buffers
        .iter()
        .map(|buffer| rank.download(&buffer.view))
        .collect();

    let saved = rank.reducer.save().unwrap();
    let started = [4, 5].map(|step| {
        let Untracked { view, _owner } = rank.values(step);
        (
            rank.reducer.start_all_reduce(&rank.stream, view).unwrap(),
            _owner,
        )
    });
    results.extend(started.map(|(call, _owner)| rank.download(&call.wait().unwrap())));

    rank.reducer.restore(&saved).unwrap();
    let mut again = rank.values(4);
    rank.reducer
        .all_reduce(&rank.stream, &mut again.view)
        .unwrap();
    // A reducer that is dropped with work in flight must free its memory only after that work.
    drop(rank.reducer);
    assert!(bits(&rank.stream.clone_dtoh(&again.view).unwrap()) == results[3]);
    results
}

/// The results that all ranks have in common.
fn agreed(mut results: Vec<Vec<Vec<u32>>>) -> Vec<Vec<u32>> {
    results.dedup();
    assert_eq!(results.len(), 1, "the ranks' results differ");
    results.remove(0)
}

/// Whichever launch of a step the driver refuses, the caller's buffer is safe to free at once.
fn check_a_refused_launch(member: &mut Member, accepted: usize) {
    let mut rank = Rank::new(member, &setup());
    let mut values = rank.values(0);
    recorder::refuse_a_launch_after(accepted);
    let error = rank
        .reducer
        .all_reduce(&rank.stream, &mut values.view)
        .unwrap_err();
    assert!(error.to_string().contains("the test refused it"), "{error}");
    drop(values);
    assert!(rank.reducer.synchronize().is_err());
}
