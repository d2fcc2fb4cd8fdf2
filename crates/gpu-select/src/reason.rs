//! One line on why some GPUs were chosen.

use crate::text::size;
use crate::{Candidate, Gpu, GpuId, Rejection, Selector};

/// `chosen` holds at least one position in `candidates`.
pub(crate) fn explain(
    selector: &Selector,
    candidates: &[Candidate],
    chosen: &[usize],
    inherited: bool,
) -> String {
    let count = |keep: fn(Option<&Rejection>) -> bool| {
        candidates
            .iter()
            .filter(|gpu| keep(gpu.rejection()))
            .count()
    };
    let available = count(|why| why.is_none());
    let asked_for = count(|why| why != Some(&Rejection::NotAskedFor));
    let summary = match chosen.len() {
        _ if inherited => "held by the enclosing job".to_owned(),
        1 if candidates.len() == 1 => "the only GPU".to_owned(),
        taken if taken == asked_for && !selector.only.is_empty() => "asked for".to_owned(),
        1 if available == 1 => format!("the only one available of {}", candidates.len()),
        1 => format!("the best of {available} available"),
        taken => format!("the best {taken} of {available} available"),
    };
    let parts = std::iter::once(summary)
        .chain(renumbering(selector, candidates[chosen[0]].gpu()))
        .chain(chosen.iter().map(|&at| merits(&candidates[at])));
    parts.collect::<Vec<_>>().join("; ")
}

/// Says so where the one GPU that was asked for by CUDA's index has another number in `nvidia-smi`.
fn renumbering(selector: &Selector, gpu: &Gpu) -> Option<String> {
    selector.only.iter().find_map(|ids| match ids[..] {
        [GpuId::CudaIndex(index)] if gpu.id() != GpuId::SmiIndex(index) => {
            Some(format!("cuda:{index} is GPU {} in nvidia-smi", gpu.id()))
        }
        _ => None,
    })
}

fn merits(candidate: &Candidate) -> String {
    let gpu = candidate.gpu();
    let free = gpu
        .free_bytes
        .map_or("memory unknown".to_owned(), |b| format!("{} free", size(b)));
    let load = gpu
        .load()
        .map_or("load unknown".to_owned(), |load| format!("{load:.0}% load"));
    format!(
        "GPU {}: score {:.2}, {free}, {load}",
        gpu.id(),
        candidate.score_value()
    )
}
