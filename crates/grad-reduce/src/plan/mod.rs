//! Who owns which values, and where their bytes go. Nothing here touches a value or a network.

mod bucket;
mod stage;

use std::{ops::Range, sync::Arc};

use bucket::Bucket;
use quantize::Element;
pub(crate) use stage::{Run, Stage};

use crate::seed::hash;
use crate::{Error, Fingerprint, Policy, Result, Round, Tensor};

pub(crate) const MOST_RANKS: usize = 1 << 16;

/// Raised whenever the same plan would put other bytes on the wire.
const WIRE_VERSION: u64 = 1;

/// One rank's part in the all-reduce of one bucket, for a caller that moves the bytes itself.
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
    pub(crate) scatter: Arc<Stage>,
    pub(crate) gather: Arc<Stage>,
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
        if rank >= ranks || ranks > MOST_RANKS {
            return Err(Error::Rank { rank, ranks });
        }
        let bucket = Arc::new(Bucket::new::<T>(policy, tensors)?);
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
        self.bucket.scatter.len()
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
        self.bucket.zones.iter().any(|&(_, feedback)| feedback)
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
    pub(crate) fn scattered(&self) -> usize {
        self.ranks * self.scatter_bytes()
    }

    /// Bytes that the all-gather delivers.
    pub(crate) fn gathered(&self) -> usize {
        self.ranks * self.gather_bytes()
    }

    /// Bytes that a rank sends to the others in both collectives.
    pub fn bytes_sent(&self) -> u64 {
        (self.ranks as u64 - 1) * (self.scatter_bytes() as u64 + self.gather_bytes() as u64)
    }

    /// Tells apart plans whose residuals mean different things.
    pub(crate) fn residual_identity(&self) -> u64 {
        let place = [self.rank, self.ranks].map(|n| n as u64);
        hash(self.bucket.hashes.into_iter().chain(place))
    }

    /// What must be equal on all ranks in this round. It takes nanoseconds to make.
    pub fn fingerprint(&self, round: Round) -> Fingerprint {
        let [element, shapes, codecs] = self.bucket.hashes;
        let cuts = hash([self.ranks, self.chunk, self.chunks].map(|n| n as u64));
        let (len, Round { seed, step }) = (self.len() as u64, round);
        Fingerprint([WIRE_VERSION, len, element, shapes, codecs, cuts, seed, step])
    }
}
