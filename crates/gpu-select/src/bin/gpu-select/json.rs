//! `list --json`. An unknown figure is `null`.

use std::time::SystemTime;

use gpu_select::{Candidate, Holder, Rejection, Score, Survey, Term, Waiter};
use serde_json::{Value, json};

pub(crate) fn render(survey: &Survey) -> String {
    let gpus: Vec<_> = survey.candidates().iter().map(gpu).collect();
    let queue: Vec<_> = survey.queue().iter().map(waiter).collect();
    format!("{:#}", json!({ "gpus": gpus, "queue": queue }))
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

fn waiter(waiter: &Waiter) -> Value {
    let mut entry = holder(waiter.holder());
    entry["wanted"] = waiter.wanted().into();
    entry["stopped"] = waiter.is_stopped().into();
    entry
}
