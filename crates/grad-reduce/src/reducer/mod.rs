//! A bucket's schedules, their memory and their state, run over an engine.

mod background;
mod block;
mod core;
mod cpu;
#[cfg(feature = "cuda")]
mod gpu;
mod saved;
mod state;
mod wire;

pub use background::Pending;
pub use cpu::CpuReducer;
#[cfg(feature = "cuda")]
pub use gpu::GpuReducer;
use quantize::Element;

use crate::schedule::{Pace, Recipe};
use crate::{Levels, Op, Policy, Result, Tensor};

/// What a reducer averages, and how. Every rank must use the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Setup {
    tensors: Vec<Tensor>,
    policy: Policy,
    op: Op,
    levels: Levels,
    seed: u64,
    chunk_len: Option<usize>,
}

impl Setup {
    /// For a bucket that holds these tensors back to back, with the default policy and seed 0.
    pub fn new(tensors: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            tensors: tensors.into_iter().collect(),
            policy: Policy::default(),
            op: Op::default(),
            levels: Levels::default(),
            seed: 0,
            chunk_len: None,
        }
    }

    /// Chooses the codecs.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Chooses between the mean, which is the default, and the sum.
    pub fn op(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// Chooses whether to make use of which ranks share a host, as is the default.
    pub fn levels(self, levels: Levels) -> Self {
        Self { levels, ..self }
    }

    /// Sets the seed of the run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how many values go to each rank in one packed message, which changes no result.
    /// By default a message is about 60 KB on a [`Group`](crate::Group), and 8 MiB on NCCL.
    pub fn chunk_len(self, values_per_rank: usize) -> Self {
        Self {
            chunk_len: Some(values_per_rank),
            ..self
        }
    }

    /// Makes the recipe. `pace` is the engine's default, which a chunk length in this setup
    /// overrides.
    fn recipe<T: Element>(&self, pace: Pace) -> Result<Recipe> {
        let pace = self
            .chunk_len
            .map_or(pace, |len| Pace::new(pace.depth).message_len(len));
        let recipe = Recipe::new::<T>(&self.policy, &self.tensors)?;
        Ok(recipe.op(self.op).levels(self.levels).pace(pace))
    }
}

/// The pace over threads and MPI, whose messages stay under 64 KiB. Open MPI sends that much over
/// TCP at once. A larger message first waits for a handshake, which queues behind the data that
/// flows the other way.
fn group_pace() -> Pace {
    Pace::new(8).message_bytes(60_000)
}
