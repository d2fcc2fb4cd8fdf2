//! The steps of a schedule, as Python runs them.

use std::ops::Range;
use std::sync::Arc;

use gradwire::grad_reduce::Round;
use gradwire::grad_reduce::schedule::{self, Buffers, Message, Step};
use pyo3::prelude::*;

use crate::error::Result;
use crate::memory::Extent;
use crate::place::Place;
use crate::schedule::{Ends, When, all_ends, ends};

/// One step. Codings of one kind that follow each other are one step, to save calls.
#[derive(IntoPyObject)]
pub(crate) enum PyStep {
    Codings(Codings),
    Exchange(Exchange),
    Finish(Finish),
}

pub(crate) fn steps(schedule: &Arc<schedule::Schedule>) -> Vec<PyStep> {
    let mut steps = Vec::new();
    for (index, step) in schedule.steps().iter().enumerate() {
        match (step, steps.last_mut()) {
            (Step::Code(coding), Some(PyStep::Codings(last)))
                if last.kind == coding.kind().name() =>
            {
                last.steps.end += 1;
            }
            (Step::Code(coding), _) => steps.push(PyStep::Codings(Codings {
                kind: coding.kind().name(),
                schedule: schedule.clone(),
                steps: index..index + 1,
            })),
            (Step::Start(exchange), _) => steps.push(PyStep::Exchange(Exchange(exchange.clone()))),
            (Step::Finish, _) => steps.push(PyStep::Finish(Finish)),
        }
    }
    steps
}

/// Some [`schedule::Coding`]s in a row.
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Codings {
    /// The name of their [`schedule::CodingKind`].
    #[pyo3(get)]
    kind: &'static str,
    schedule: Arc<schedule::Schedule>,
    steps: Range<usize>,
}

#[pymethods]
impl Codings {
    /// `memory` is the input, the output, the sender's residual, the owner's, the steps that a GPU
    /// has counted, and the scratch.
    fn run(&self, py: Python<'_>, place: Place, when: When, memory: [Extent; 6]) -> Result<()> {
        let (processor, round) = (place.processor(), Round::new(when.0, when.1));
        let [input, output, sender, owner, steps, scratch] = memory.map(Extent::raw);
        let mut buffers = Buffers::default();
        (buffers.input, buffers.output) = (input, output);
        (buffers.residuals, buffers.scratch) = ([sender, owner], scratch);
        buffers.steps = steps;
        py.detach(|| {
            for step in &self.schedule.steps()[self.steps.clone()] {
                if let Step::Code(coding) = step {
                    // SAFETY: Python vouches for the extents. The residuals and the scratch are
                    // tensors of the package's own, so they overlap nothing else.
                    unsafe { self.schedule.code(coding, &processor, round, &buffers) }?;
                }
            }
            Ok(())
        })
    }
}

/// Starts a [`schedule::Exchange`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Exchange(schedule::Exchange);

#[pymethods]
impl Exchange {
    #[getter]
    fn transfers(this: &Bound<'_, Self>) -> Vec<Transfer> {
        let transfer = |index| Transfer(this.clone().unbind(), index);
        (0..this.get().0.transfers().len()).map(transfer).collect()
    }

    #[getter]
    fn sent(&self) -> Vec<Ends> {
        all_ends(&self.0.sent_bytes())
    }

    #[getter]
    fn received(&self) -> Vec<Ends> {
        all_ends(&self.0.received_bytes())
    }
}

/// Waits for the oldest exchange.
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Finish;

/// See [`schedule::Among`].
#[pyclass(frozen, eq, hash, module = "gradwire._gradwire")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Among {
    AllRanks,
    ThisHost,
    Hosts,
}

/// See [`schedule::Pattern`].
#[pyclass(frozen, eq, hash, module = "gradwire._gradwire")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    AllToAll,
    AllGather,
}

/// The [`schedule::Transfer`] with this index in an exchange. Its messages become Python's values
/// only when they are asked for, since an engine that has a collective for them never asks.
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Transfer(Py<Exchange>, usize);

impl Transfer {
    fn get(&self) -> &schedule::Transfer {
        &self.0.get().0.transfers()[self.1]
    }
}

#[pymethods]
impl Transfer {
    #[getter]
    fn among(&self) -> Among {
        match self.get().among() {
            schedule::Among::AllRanks => Among::AllRanks,
            schedule::Among::ThisHost => Among::ThisHost,
            schedule::Among::Hosts => Among::Hosts,
        }
    }

    #[getter]
    fn sends(&self) -> Vec<(usize, Ends)> {
        messages(self.get().sends())
    }

    #[getter]
    fn receives(&self) -> Vec<(usize, Ends)> {
        messages(self.get().receives())
    }

    /// The collective that may run in place of the messages, its input and its output.
    #[getter]
    fn collective(&self) -> Option<(Pattern, Ends, Ends)> {
        let (pattern, from, to) = self.get().as_collective()?;
        let pattern = match pattern {
            schedule::Pattern::AllToAll => Pattern::AllToAll,
            schedule::Pattern::AllGather => Pattern::AllGather,
            // The messages do the same work as any collective.
            _ => return None,
        };
        Some((pattern, ends(&from), ends(&to)))
    }
}

/// Each message's peer, and where it lies in the scratch.
fn messages(messages: &[Message]) -> Vec<(usize, Ends)> {
    let pair = |message: &Message| (message.peer(), ends(&message.bytes()));
    messages.iter().map(pair).collect()
}
