//! A survey in the form of `list --json`. An unknown figure is `null`.

use std::time::SystemTime;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{Candidate, Holder, Rejection, Score, Share, Survey, Term, Waiter};

/// Gives the keys of `gpu-select list --json`.
impl Serialize for Survey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let gpus: Vec<_> = self.candidates().iter().map(gpu).collect();
        let queue: Vec<_> = self.queue().iter().map(waiter).collect();
        json!({ "gpus": gpus, "queue": queue }).serialize(serializer)
    }
}

fn gpu(candidate: &Candidate) -> Value {
    let gpu = candidate.gpu();
    json!({
        "id": gpu.id().to_string(),
        "uuid": Some(gpu.uuid()).filter(|uuid| !uuid.is_empty()),
        "name": gpu.name(),
        "capability": gpu.capability().map(|(major, minor)| format!("{major}.{minor}")),
        "peak_flops": gpu.peak_flops(),
        "total_bytes": gpu.total_bytes(),
        "free_bytes": gpu.free_bytes(),
        "load": gpu.load(),
        "memory_load": gpu.memory_load(),
        "processes": gpu.processes(),
        "score": candidate.score().map(Score::value),
        "terms": candidate.score().map(|score| Value::from_iter(score.terms().iter().map(term))),
        "holder": candidate.holder().map(holder),
        "shares": Value::from_iter(candidate.shares().iter().map(share)),
        "available": candidate.rejection().is_none(),
        "rejection": candidate.rejection().map(Rejection::to_string),
    })
}

fn term(term: &Term) -> Value {
    json!({ "name": term.name(), "merit": term.merit(), "weight": term.weight() })
}

fn holder(holder: &Holder) -> Value {
    let since = holder
        .since()
        .and_then(|since| since.duration_since(SystemTime::UNIX_EPOCH).ok());
    json!({
        "user": holder.user(),
        "pid": holder.pid(),
        "label": holder.label(),
        "since": since.map(|since| since.as_secs()),
    })
}

fn share(share: &Share) -> Value {
    let mut entry = holder(share.holder());
    entry["reserved_bytes"] = share.reserved_bytes().into();
    entry["used_bytes"] = share.used_bytes().into();
    entry
}

fn waiter(waiter: &Waiter) -> Value {
    let mut entry = holder(waiter.holder());
    entry["wanted"] = waiter.wanted().into();
    entry["memory_bytes"] = waiter.memory().into();
    entry["stopped"] = waiter.is_stopped().into();
    entry
}
