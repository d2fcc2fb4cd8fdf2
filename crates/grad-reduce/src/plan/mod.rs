//! The flat all-reduce as three steps, for a caller that moves the bytes between them itself.

mod calls;
mod cpu;
mod gpu;

use std::{ops::Range, sync::Arc};

pub use cpu::CpuSteps;
pub use gpu::GpuSteps;
use quantize::{Element, Layout};

use crate::bucket::Bucket;
use crate::coding::{Run, Slots};
use crate::error::check_rank;
use crate::seed::hash;
use crate::{Fingerprint, Policy, Result, Round, Tensor};

/// One rank's part in the flat all-reduce of one bucket, for a caller that moves the bytes itself.
///
/// A [`Schedule`](crate::schedule::Schedule) does the same for every collective and for two levels,
/// over a transport that sends messages between ranks.
///
/// The caller owns every buffer, and a plan holds no state. Make it once and keep it: steps then
/// plan nothing, and a GPU keeps its tables. Every rank's stripe is padded to one size, so plain
/// all-to-all and all-gather calls serve. The padding is never read or written.
///
/// ```
/// use grad_reduce::{Fingerprint, Plan, Policy, Round, Tensor, quantize::Cpu};
///
/// # let (rank, ranks) = (0, 1);
/// # let all_to_all = |from: &[u8], to: &mut [u8]| to.copy_from_slice(from);
/// # let all_gather = all_to_all;
/// let tensors = [Tensor::new(&[512, 512]), Tensor::new(&[512])];
/// let plan = Plan::new::<f32>(&Policy::default(), &tensors, rank, ranks)?;
/// let round = Round::new(42, 0);
///
/// let mut fingerprints = vec![0; ranks * Fingerprint::LEN];
/// all_gather(&plan.fingerprint(round).to_bytes(), &mut fingerprints);
/// Fingerprint::check(&fingerprints)?;
///
/// let mut gradient = vec![1.0_f32; plan.len()];
/// let mut sent = vec![0; ranks * plan.scatter_bytes()];
/// let mut received = sent.clone();
/// let mut mean = vec![0; plan.gather_bytes()];
/// let mut gathered = vec![0; ranks * plan.gather_bytes()];
///
/// let cpu = Cpu::new();
/// let steps = plan.on_cpu(&cpu, round);
/// steps.encode(&gradient, None, &mut sent)?;
/// all_to_all(&sent, &mut received);
/// steps.recode::<f32>(&received, None, &mut mean)?;
/// all_gather(&mean, &mut gathered);
/// steps.decode(&gathered, &mut gradient)?;
/// # Ok::<(), grad_reduce::Error>(())
/// ```
///
/// # Residuals
///
/// A plan that [has error feedback](Self::has_error_feedback) needs two buffers of the wide type, which start
/// as zeros. The sender's residual has one value for each value of the bucket. The owner's has one
/// for each value of this rank's [stripe](Self::stripe). Both are in the gradient's units, so when
/// a loss scale changes, multiply both by the same ratio.
///
/// When tensors move to other buckets, carry the sender's residual along by
/// [`tensor_ranges`](Self::tensor_ranges). The owners change too: put the owner's residual in its
/// place among zeros, carry that along likewise, sum it exactly over ranks, and keep the new
/// stripe. With [keys](Tensor::key), results are then the same bits as without the move.
#[derive(Clone, Debug)]
pub struct Plan {
    bucket: Arc<Bucket>,
    rank: usize,
    ranks: usize,
    /// This plan covers piece `chunk` of `chunks` of every stripe.
    chunk: usize,
    chunks: usize,
    scatter: Arc<Stage>,
    gather: Arc<Stage>,
}

/// The codec calls that fill or read the buffers of one of the two collectives.
#[derive(Debug)]
struct Stage {
    /// Bytes in each rank's piece, with its padding.
    stride: usize,
    /// Covers the pieces of all ranks, back to back.
    all: Vec<Run>,
    /// Covers this rank's piece alone.
    own: Vec<Run>,
}

impl Stage {
    fn new(bucket: &Bucket, layout: &Layout, pieces: &[Range<usize>], rank: usize) -> Result<Self> {
        let slots = Slots::new(bucket, layout, pieces)?;
        Ok(Self {
            stride: slots.stride,
            all: slots.runs(pieces)?,
            own: slots.runs(&pieces[rank..=rank])?,
        })
    }
}

impl Plan {
    /// Plans for rank `rank` of `ranks`, and values of type `T`.
    ///
    /// # Errors
    /// If there is no such rank, a size overflows, or a tensor's codecs don't suit `T` or each other.
    pub fn new<T: Element>(
        policy: &Policy,
        tensors: &[Tensor],
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        check_rank(rank, ranks)?;
        Self::of_bucket(Bucket::new::<T>(policy, tensors)?.into(), rank, ranks)
    }

    pub(crate) fn of_bucket(bucket: Arc<Bucket>, rank: usize, ranks: usize) -> Result<Self> {
        Self::of_chunk(bucket, (rank, ranks), (0, 1))
    }

    fn of_chunk(
        bucket: Arc<Bucket>,
        (rank, ranks): (usize, usize),
        (chunk, chunks): (usize, usize),
    ) -> Result<Self> {
        let pieces: Vec<_> = (0..ranks)
            .map(|owner| bucket.piece(owner * chunks + chunk, ranks * chunks))
            .collect();
        Ok(Self {
            scatter: Stage::new(&bucket, &bucket.scatter, &pieces, rank)?.into(),
            gather: Stage::new(&bucket, &bucket.gather, &pieces, rank)?.into(),
            bucket,
            rank,
            ranks,
            chunk,
            chunks,
        })
    }

    /// Splits the work into plans that each cover about `values_per_rank` values of every stripe
    /// (4,096 at least), so that one can be coded while another is sent.
    ///
    /// Each takes the whole bucket and the whole residuals, with smaller packed buffers of its own.
    /// Together they give the same bits as this plan.
    ///
    /// # Errors
    /// If a size overflows.
    pub fn chunks(&self, values_per_rank: usize) -> Result<Vec<Self>> {
        let covered = self.len() / self.ranks / self.chunks;
        let count = covered.div_ceil(values_per_rank.max(4096)).max(1);
        (0..count)
            .map(|i| {
                let chunk = (self.chunk * count + i, self.chunks * count);
                Self::of_chunk(self.bucket.clone(), (self.rank, self.ranks), chunk)
            })
            .collect()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The number of values in the bucket.
    pub fn len(&self) -> usize {
        self.bucket.len()
    }

    /// Whether the bucket has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where each tensor lies in the bucket.
    pub fn tensor_ranges(&self) -> &[Range<usize>] {
        &self.bucket.tensors
    }

    /// The values that this rank owns, which may be none. Stripes follow the order of ranks.
    ///
    /// They are cut between blocks and columns, into about equal numbers of bytes. A bucket of one
    /// like tensor for each rank is cut between the tensors, which gives equal shards.
    pub fn stripe(&self) -> Range<usize> {
        self.bucket.piece(self.rank, self.ranks)
    }

    /// Whether the steps need residuals.
    pub fn has_error_feedback(&self) -> bool {
        self.bucket.has_error_feedback()
    }

    /// Bytes that go from each rank to each rank in the all-to-all; a multiple of 4.
    pub fn scatter_bytes(&self) -> usize {
        self.scatter.stride
    }

    /// Bytes that each rank gives to the all-gather; a multiple of 4.
    pub fn gather_bytes(&self) -> usize {
        self.gather.stride
    }

    /// Bytes in either buffer of the all-to-all.
    fn scattered(&self) -> usize {
        self.ranks * self.scatter_bytes()
    }

    /// Bytes that the all-gather delivers.
    fn gathered(&self) -> usize {
        self.ranks * self.gather_bytes()
    }

    /// Bytes that a rank sends to the others in both collectives.
    pub fn bytes_sent(&self) -> u64 {
        (self.ranks as u64 - 1) * (self.scatter_bytes() as u64 + self.gather_bytes() as u64)
    }

    /// What must be equal on all ranks in this round. It takes nanoseconds to make.
    pub fn fingerprint(&self, round: Round) -> Fingerprint {
        let cuts = hash([self.ranks, self.chunk, self.chunks].map(|n| n as u64));
        self.bucket.fingerprint(cuts, round)
    }
}
