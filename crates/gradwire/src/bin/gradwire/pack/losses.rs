//! Tells the user what a run of `pack` has lost.

use gradwire::quantize::Codec;

use crate::distortion::{Distortion, Squares};
use crate::terminal::{counted, figure};

/// The most tensors that a warning names. A checkpoint of a diverged run has a NaN in every tensor,
/// and naming them all would fill the screen.
const MOST_NAMED: usize = 10;

#[derive(Debug, Default)]
pub(super) struct Losses<'a> {
    distortion: Distortion<'a>,
    /// The tensors that the codec cannot carry, each with the number of values that it ruins.
    ruined: Vec<(&'a str, u64)>,
}

impl<'a> Losses<'a> {
    pub(super) fn add(&mut self, name: &'a str, lost: Squares) {
        if lost.ruined > 0 {
            self.ruined.push((name, lost.ruined));
        } else {
            self.distortion.add(name, lost);
        }
    }

    pub(super) fn lines(&self, codec: Codec) -> Vec<String> {
        let mut lines = Vec::from_iter(self.error());
        lines.extend(self.ruined.iter().take(MOST_NAMED).map(|&(name, count)| {
            format!(
                "warning: {codec} cannot carry tensor {name:?}, which has a NaN, an infinity or a \
                 huge value: {} will unpack as NaN or as a false infinity; `--codec exact` keeps them",
                counted(count as usize, "value")
            )
        }));
        if let Some(more @ 1..) = self.ruined.len().checked_sub(MOST_NAMED) {
            let tensors = counted(more, "more tensor");
            lines.push(format!("warning: {codec} cannot carry {tensors}"));
        }
        lines
    }

    fn error(&self) -> Option<String> {
        let (worst, name) = self.distortion.worst?;
        let total = figure(self.distortion.total.relative());
        let mut line = format!("error {total} (squared error over squared norm)");
        if worst > 0.0 {
            line += &format!("; worst {}, in tensor {name:?}", figure(worst));
        }
        let left_out = self.ruined.len() + self.distortion.not_finite.len();
        if left_out > 0 {
            line += &format!("; {} not measured", counted(left_out, "tensor"));
        }
        Some(line)
    }
}
