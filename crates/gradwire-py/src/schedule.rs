//! grad-reduce's schedules, whose exchanges Python hands to `torch.distributed`.

use std::ops::Range;

use gradwire::grad_reduce::schedule::{
    self, Buffers, Collective, Host, Message, Pace, Pattern, Step, Topology,
};
use gradwire::grad_reduce::{Levels, Op, Policy, Round, Tensor};
use gradwire::quantize::ElementType;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::memory::{Extent, element_type, typed};
use crate::place::Place;

/// A tensor's shape, its key, and its own codec and error feedback if it has them.
type Entry = (Vec<usize>, u64, Option<String>, Option<bool>);

/// The codec, the second stage's codec, the size under which a tensor is exact, feedback, and
/// row scales.
type Options = (String, Option<String>, usize, Option<bool>, bool);

/// The seed and the step.
type When = (u64, u64);

/// The start and the end of a range.
type Ends = (usize, usize);

/// See [`schedule::Recipe`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Recipe {
    recipe: schedule::Recipe,
    element: ElementType,
    host: Host,
}

#[pymethods]
impl Recipe {
    #[new]
    fn new(
        options: Options,
        dtype: &str,
        entries: Vec<Entry>,
        collective: &str,
        sums: bool,
        flat: bool,
    ) -> Result<Self> {
        let collective = match collective {
            "all_reduce" => Collective::AllReduce,
            "reduce_scatter" => Collective::ReduceScatter,
            "all_gather" => Collective::AllGather,
            _ => {
                return Err(Error::Refused(format!(
                    "there is no collective {collective:?}"
                )));
            }
        };
        let (policy, element) = (policy(options)?, element_type(dtype)?);
        let tensors: Vec<_> = entries.into_iter().map(tensor).collect::<Result<_>>()?;
        let recipe = typed!(element, schedule::Recipe::new(&policy, &tensors))?
            .collective(collective)
            .op(if sums { Op::Sum } else { Op::Mean })
            .levels(if flat { Levels::Flat } else { Levels::Auto });
        let host = Host::current();
        Ok(Self {
            recipe,
            element,
            host,
        })
    }

    #[getter]
    fn has_error_feedback(&self) -> bool {
        self.recipe.has_error_feedback()
    }

    /// The layout of the whole blocks and columns from value `start` up to value `end`, and the
    /// value at which they end.
    fn stretch(&self, start: usize, end: usize) -> Result<(Layout, usize)> {
        let (whole, element) = (self.recipe.layout(), self.element);
        let end = whole.boundary(end);
        let layout = whole.slice(start..end)?;
        Ok((Layout { layout, element }, end))
    }

    fn vote(&self, when: When, facts: Vec<(String, u64)>) -> Result<Vote> {
        let facts: Vec<_> = facts
            .iter()
            .map(|(what, value)| (&**what, *value))
            .collect();
        Ok(Vote(self.recipe.vote(
            Round::new(when.0, when.1),
            self.host,
            &facts,
        )?))
    }
}

/// See [`schedule::Vote`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Vote(schedule::Vote);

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

fn policy((codec, gather, exact_below, feedback, row_scales): Options) -> Result<Policy> {
    let gather = gather.as_ref().unwrap_or(&codec).parse()?;
    let policy = Policy::new(codec.parse()?).gather_codec(gather);
    let policy = policy.exact_below(exact_below).row_scales(row_scales);
    Ok(feedback.map_or(policy, |feedback| policy.error_feedback(feedback)))
}

fn tensor((shape, key, codec, feedback): Entry) -> Result<Tensor> {
    let mut tensor = Tensor::new(&shape).key(key);
    if let Some(codec) = codec {
        tensor = tensor.codec(codec.parse()?);
    }
    if let Some(feedback) = feedback {
        tensor = tensor.error_feedback(feedback);
    }
    Ok(tensor)
}
