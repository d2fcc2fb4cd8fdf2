//! A plan, its memory and its state, run over an engine.

mod background;
mod cpu;
mod gpu;
mod pipeline;
mod state;

pub use background::Pending;
pub use cpu::CpuReducer;
pub use gpu::GpuReducer;
use quantize::Wide;

use crate::{Plan, Policy, Result, Round, Tensor};

/// What a reducer averages, and how. Every rank must use the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Setup {
    tensors: Vec<Tensor>,
    policy: Policy,
    seed: u64,
    chunk_len: Option<usize>,
}

impl Setup {
    /// For a bucket that holds these tensors back to back, with the default policy and seed 0.
    pub fn new(tensors: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            tensors: tensors.into_iter().collect(),
            policy: Policy::default(),
            seed: 0,
            chunk_len: None,
        }
    }

    /// Chooses the codecs.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Sets the seed of the run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how many values go to each rank in one message; see [`Plan::chunks`]. It changes no
    /// result. By default a message is about 60 KB on a [`Group`](crate::Group), and 8 MiB on NCCL.
    pub fn chunk_len(self, values_per_rank: usize) -> Self {
        Self {
            chunk_len: Some(values_per_rank),
            ..self
        }
    }
}

/// Open MPI sends up to 64 KiB over TCP at once. A larger message waits for a handshake, which
/// queues behind the data that flows the other way.
const HOST_MESSAGE_BYTES: usize = 60_000;

/// The device that a reducer codes on, with its two residuals. Packed buffers may be longer than a
/// step needs.
trait Coder: Send + 'static {
    type Wide: Wide;
    type Packed: Send;

    fn upload(&self, bytes: Vec<u8>) -> Result<Self::Packed>;
    fn download(&self, packed: Self::Packed) -> Result<Vec<u8>>;

    /// The sender's and the owner's.
    fn residuals(&self) -> Result<[Vec<Self::Wide>; 2]>;
    fn set_residuals(&mut self, residuals: [Vec<Self::Wide>; 2]) -> Result<()>;

    fn recode(
        &mut self,
        plan: &Plan,
        round: Round,
        from: &Self::Packed,
        to: &mut Self::Packed,
    ) -> Result<()>;
}

trait Encoder<V: ?Sized>: Coder {
    fn encode(&mut self, plan: &Plan, round: Round, from: &V, to: &mut Self::Packed) -> Result<()>;
}

trait Decoder<V: ?Sized>: Coder {
    fn decode(&self, plan: &Plan, round: Round, from: &Self::Packed, to: &mut V) -> Result<()>;
    fn reduce(&self, plan: &Plan, round: Round, from: &Self::Packed, to: &mut V) -> Result<()>;
}
