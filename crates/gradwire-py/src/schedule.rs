//! grad-reduce's schedules, whose exchanges Python hands to `torch.distributed`.

use std::ops::Range;

use gradwire::grad_reduce::Round;
use gradwire::grad_reduce::schedule::{self, Buffers, Message, Pace, Pattern, Step, Topology};
use pyo3::prelude::*;

use crate::error::Result;
use crate::memory::Extent;
use crate::place::Place;
use crate::recipe::Recipe;

/// The seed and the step.
pub(crate) type When = (u64, u64);

/// The start and the end of a range.
type Ends = (usize, usize);

/// See [`schedule::Vote`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Vote(pub(crate) schedule::Vote);

#[pymethods]
impl Vote {
    #[getter]
    fn message(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The number of each rank's host.
    fn count(&self, gathered: &[u8]) -> Result<Vec<usize>> {
        Ok(self.0.count(gathered)?.hosts_of_ranks().to_vec())
    }
}

/// The peer of a message, and where it lies in the scratch.
type Letter = (usize, usize, usize);

/// The sends, the receives, and the usual collective that may run in their place.
type Transfer = (Vec<Letter>, Vec<Letter>, Option<(&'static str, Ends, Ends)>);

/// A step as Python sees it. Codings of one kind that follow each other are one step, to save calls.
#[derive(IntoPyObject)]
enum PlainStep {
    /// What the codings do, in one word, and their range of steps.
    Code((String, Ends)),
    /// The transfers, the bytes that they send, and those that they receive.
    Start((Vec<Transfer>, Vec<Ends>, Vec<Ends>)),
    Finish(()),
}

/// See [`schedule::Schedule`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Schedule(schedule::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(
        recipe: &Recipe,
        hosts: Vec<usize>,
        rank: usize,
        pace: (usize, usize, usize),
    ) -> Result<Self> {
        let (depth, message_len, chunk_len) = pace;
        let pace = Pace::new(depth)
            .message_len(message_len)
            .chunk_len(chunk_len);
        let (recipe, topology) = (recipe.recipe.clone().pace(pace), Topology::new(hosts));
        Ok(Self(schedule::Schedule::new(&recipe, &topology, rank)?))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    #[getter]
    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    /// The bytes sent between hosts, and those sent inside the host.
    #[getter]
    fn traffic(&self) -> (u64, u64) {
        let traffic = self.0.traffic();
        (traffic.between_hosts, traffic.inside_host)
    }

    #[getter]
    fn residuals(&self) -> [Vec<Ends>; 2] {
        self.0.residuals().map(all_ends)
    }

    #[getter]
    fn team(&self) -> usize {
        self.0.team()
    }

    fn steps(&self) -> Vec<PlainStep> {
        let mut plain = Vec::new();
        for (index, step) in self.0.steps().iter().enumerate() {
            match step {
                Step::Code(coding) => {
                    let text = coding.to_string();
                    let verb = text.split(' ').next().unwrap_or_default();
                    match plain.last_mut() {
                        Some(PlainStep::Code((last, (_, end)))) if last == verb => *end += 1,
                        _ => plain.push(PlainStep::Code((verb.into(), (index, index + 1)))),
                    }
                }
                Step::Start(exchange) => plain.push(PlainStep::Start((
                    exchange.transfers().iter().map(transfer).collect(),
                    all_ends(&exchange.sent_bytes()),
                    all_ends(&exchange.received_bytes()),
                ))),
                Step::Finish => plain.push(PlainStep::Finish(())),
            }
        }
        plain
    }

    /// Runs the codings in a range of steps. `memory` is the input, the output, the sender's
    /// residual, the owner's, and the scratch.
    fn code(
        &self,
        py: Python<'_>,
        steps: Ends,
        place: Place,
        when: When,
        memory: [Extent; 5],
    ) -> Result<()> {
        let (processor, round) = (place.processor(), Round::new(when.0, when.1));
        let [input, output, sender, owner, scratch] = memory.map(Extent::raw);
        let mut buffers = Buffers::default();
        (buffers.input, buffers.output) = (input, output);
        (buffers.residuals, buffers.scratch) = ([sender, owner], scratch);
        py.detach(|| {
            for step in self.0.steps().iter().take(steps.1).skip(steps.0) {
                if let Step::Code(coding) = step {
                    // SAFETY: Python vouches for the extents. The residuals and the scratch are
                    // tensors of the package's own, so they overlap nothing else.
                    unsafe { self.0.code(coding, &processor, round, &buffers) }?;
                }
            }
            Ok(())
        })
    }
}

fn transfer(transfer: &schedule::Transfer) -> Transfer {
    let letters = |messages: &[Message]| {
        let letter =
            |message: &Message| (message.peer(), message.bytes().start, message.bytes().end);
        messages.iter().map(letter).collect()
    };
    let collective = transfer.as_collective().and_then(|(pattern, from, to)| {
        let name = match pattern {
            Pattern::AllToAll => "all_to_all",
            Pattern::AllGather => "all_gather",
            // The messages do the same work as any collective.
            _ => return None,
        };
        Some((name, (from.start, from.end), (to.start, to.end)))
    });
    (
        letters(transfer.sends()),
        letters(transfer.receives()),
        collective,
    )
}

fn all_ends(ranges: &[Range<usize>]) -> Vec<Ends> {
    ranges
        .iter()
        .map(|range| (range.start, range.end))
        .collect()
}
