#![doc = include_str!("../README.md")]

mod acquire;
mod candidate;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gpu;
mod group;
mod holder;
mod id;
mod json;
mod judge;
mod lock;
mod machine;
mod process;
mod reason;
mod rejection;
mod scene;
mod score;
mod selection;
mod selector;
mod share;
mod survey;
mod text;
mod visible;

pub use candidate::Candidate;
pub use error::{Error, ErrorKind, Result, Shortage};
pub use gpu::Gpu;
pub use holder::Holder;
pub use id::GpuId;
pub use lock::{LockDirStatus, Waiter};
pub use rejection::Rejection;
pub use score::{Policy, Preference, Score, Term};
pub use selection::{Export, Selection};
pub use selector::{Count, Selector, Wait};
pub use share::Share;
pub use survey::Survey;
