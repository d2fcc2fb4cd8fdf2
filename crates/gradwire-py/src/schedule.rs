//! grad-reduce's schedules, whose exchanges Python hands to `torch.distributed`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;

use gradwire::grad_reduce::Round;
use gradwire::grad_reduce::schedule::{self, Topology};
use pyo3::prelude::*;

use crate::error::Result;
use crate::recipe::Recipe;
use crate::steps::{PyStep, steps};

/// The seed and the step.
pub(crate) type When = (u64, u64);

/// The start and the end of a range.
pub(crate) type Ends = (usize, usize);

/// See [`schedule::Pace`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Pace(schedule::Pace);

#[pymethods]
impl Pace {
    #[new]
    #[pyo3(signature = (
        depth, *, message_len=None, chunk_len=None, overlap_len=None, least_message_len=None
    ))]
    fn new(
        depth: usize,
        message_len: Option<usize>,
        chunk_len: Option<usize>,
        overlap_len: Option<usize>,
        least_message_len: Option<usize>,
    ) -> Self {
        let pace = schedule::Pace::new(depth)
            .message_len(message_len.unwrap_or(usize::MAX))
            .chunk_len(chunk_len.unwrap_or(usize::MAX))
            .overlap_len(overlap_len.unwrap_or(usize::MAX));
        Self(least_message_len.map_or(pace, |len| pace.least_message_len(len)))
    }
}

/// See [`schedule::Vote`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Vote(schedule::Vote);

#[pymethods]
impl Vote {
    #[new]
    fn new(recipe: &Recipe, pace: &Pace, when: When, facts: Vec<(String, u64)>) -> Result<Self> {
        let facts: Vec<_> = facts
            .iter()
            .map(|(what, value)| (&**what, *value))
            .collect();
        let (paced, round) = (
            recipe.recipe.clone().pace(pace.0),
            Round::new(when.0, when.1),
        );
        Ok(Self(paced.vote(round, recipe.host, &facts)?))
    }

    #[getter]
    fn message(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The number of each rank's host.
    fn count(&self, gathered: &[u8]) -> Result<Vec<usize>> {
        Ok(self.0.count(gathered)?.hosts_of_ranks().to_vec())
    }
}

/// See [`schedule::Schedule`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Schedule {
    schedule: Arc<schedule::Schedule>,
    topology: Topology,
    rank: usize,
    /// A hash of the hosts and the number of levels, by which an engine finds its groups for them.
    #[pyo3(get)]
    arrangement: u64,
}

#[pymethods]
impl Schedule {
    #[new]
    fn new(recipe: &Recipe, pace: &Pace, hosts: Vec<usize>, rank: usize) -> Result<Self> {
        let (recipe, topology) = (recipe.recipe.clone().pace(pace.0), Topology::new(hosts));
        let schedule = schedule::Schedule::new(&recipe, &topology, rank)?;
        let arrangement = (topology.hosts_of_ranks(), schedule.has_two_levels());
        Ok(Self {
            arrangement: BuildHasherDefault::<DefaultHasher>::new().hash_one(arrangement),
            schedule: schedule.into(),
            topology,
            rank,
        })
    }

    fn __str__(&self) -> String {
        self.schedule.to_string()
    }

    #[getter]
    fn scratch_bytes(&self) -> usize {
        self.schedule.scratch_bytes()
    }

    /// The bytes sent between hosts, and those sent inside the host.
    #[getter]
    fn traffic(&self) -> (u64, u64) {
        let traffic = self.schedule.traffic();
        (traffic.between_hosts, traffic.inside_host)
    }

    #[getter]
    fn stripe(&self) -> Ends {
        ends(&self.schedule.stripe())
    }

    #[getter]
    fn residuals(&self) -> [Vec<Ends>; 2] {
        self.schedule.residuals().map(all_ends)
    }

    #[getter]
    fn team(&self) -> usize {
        self.schedule.team()
    }

    /// The [`Topology::grid`], unless a transfer may reach beyond one host or one seat of it.
    fn grid(&self) -> Option<Vec<Vec<usize>>> {
        let grid = self.topology.grid()?;
        (grid.len() == 1 || self.schedule.has_two_levels()).then_some(grid)
    }

    /// Each rank's relay on this host, and this rank's on each host.
    fn relays(&self) -> (Vec<usize>, Vec<usize>) {
        let (topology, rank) = (&self.topology, self.rank);
        (topology.relays_beside(rank), topology.relays_of(rank))
    }

    fn steps(&self) -> Vec<PyStep> {
        steps(&self.schedule)
    }
}

pub(crate) fn ends(range: &Range<usize>) -> Ends {
    (range.start, range.end)
}

pub(crate) fn all_ends(ranges: &[Range<usize>]) -> Vec<Ends> {
    ranges.iter().map(ends).collect()
}
