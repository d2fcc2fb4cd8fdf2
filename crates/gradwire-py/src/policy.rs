//! grad-reduce's decisions on how each tensor travels, which Python reads back.

use gradwire::grad_reduce::{self, Optimizer, Tensor};
use pyo3::prelude::*;

use crate::error::{Error, Result};

/// Python's `Policy`. What is `None` is left to [`grad_reduce::Policy`]'s default.
#[derive(FromPyObject)]
pub(crate) struct Policy {
    codec: Option<String>,
    gather_codec: Option<String>,
    exact_below: Option<usize>,
    error_feedback: Option<bool>,
    row_scales: bool,
}

impl Policy {
    pub(crate) fn parsed(&self) -> Result<grad_reduce::Policy> {
        let mut policy = match &self.codec {
            Some(codec) => grad_reduce::Policy::new(codec.parse()?),
            None => grad_reduce::Policy::default(),
        };
        if let Some(codec) = &self.gather_codec {
            policy = policy.gather_codec(codec.parse()?);
        }
        if let Some(size) = self.exact_below {
            policy = policy.exact_below(size);
        }
        if let Some(feedback) = self.error_feedback {
            policy = policy.error_feedback(feedback);
        }
        Ok(policy.row_scales(self.row_scales))
    }
}

/// Python's `Entry`, which describes a [`Tensor`].
#[derive(FromPyObject)]
pub(crate) struct Entry {
    pub(crate) shape: Vec<usize>,
    key: u64,
    codec: Option<String>,
    optimizer: String,
    shard_of: Option<usize>,
    matrix: Option<u64>,
    is_table: bool,
}

impl Entry {
    pub(crate) fn parsed(&self) -> Result<Tensor> {
        let optimizer = match &*self.optimizer {
            "adam" => Optimizer::Adam,
            "muon" => Optimizer::Muon,
            "other" => Optimizer::Other,
            kind => {
                return Err(Error::Refused(format!(
                    "unknown kind of optimizer {kind:?}"
                )));
            }
        };
        let mut tensor = Tensor::new(&self.shape).key(self.key).optimizer(optimizer);
        if let Some(codec) = &self.codec {
            tensor = tensor.codec(codec.parse()?);
        }
        if let Some(number) = self.matrix {
            tensor = tensor.matrix(number);
        }
        if let Some(whole_len) = self.shard_of {
            tensor = tensor.shard_of(whole_len);
        }
        Ok(if self.is_table {
            tensor.table()
        } else {
            tensor
        })
    }
}

/// The names of an entry's codecs at the two stages, and whether it has error feedback.
#[pyfunction]
pub(crate) fn travel(policy: Policy, entry: Entry) -> Result<(&'static str, &'static str, bool)> {
    let travel = policy.parsed()?.travel(&entry.parsed()?);
    let (codec, gather_codec) = (travel.codec.name(), travel.gather_codec.name());
    Ok((codec, gather_codec, travel.error_feedback))
}

/// The shape, the key and the members of a [`grad_reduce::Bundle`].
type Bundle = (Vec<usize>, u64, Vec<(usize, usize)>);

/// See [`grad_reduce::Policy::bundle`].
#[pyfunction]
pub(crate) fn bundle(policy: Policy, entries: Vec<Entry>) -> Result<Vec<Bundle>> {
    let tensors: Vec<_> = entries.iter().map(Entry::parsed).collect::<Result<_>>()?;
    let bundles = policy.parsed()?.bundle(&tensors).into_iter();
    Ok(bundles
        .map(|each| (each.tensor.shape().to_vec(), each.key, each.members))
        .collect())
}
