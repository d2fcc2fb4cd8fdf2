//! Tells the user what a run of `pack` has lost.

use gradwire::quantize::Codec;

use crate::distortion::Distortion;
use crate::terminal::{counted, figure};

/// The most tensors that are named. A checkpoint of a diverged run has a NaN in every tensor, and
/// naming them all would fill the screen.
const MOST_NAMED: usize = 10;

pub(super) fn lines(codec: Codec, distortion: &Distortion<'_>, uncarried: &[&str]) -> Vec<String> {
    let mut lines = Vec::from_iter(error(distortion));
    if lines.is_empty() && codec == Codec::Exact {
        lines.push("every value is kept; for smaller gradients, name a lossy --codec".into());
    }
    lines.extend(uncarried.iter().take(MOST_NAMED).map(|name| {
        format!(
            "tensor {name:?} is stored exactly: it has a NaN, an infinity, or values beyond the \
             range of {codec}"
        )
    }));
    if let Some(more @ 1..) = uncarried.len().checked_sub(MOST_NAMED) {
        lines.push(format!(
            "the same holds for {}",
            counted(more, "more tensor")
        ));
    }
    lines
}

fn error(distortion: &Distortion<'_>) -> Option<String> {
    let (worst, name) = distortion.worst?;
    let total = figure(distortion.total.relative());
    let mut line = format!("error {total} (squared error over squared norm)");
    if worst > 0.0 {
        line += &format!("; worst {}, in tensor {name:?}", figure(worst));
    }
    Some(line)
}
