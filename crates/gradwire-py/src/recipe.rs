//! What a collective carries, and how each of its tensors travels.

use gradwire::grad_reduce::schedule::{self, Collective, Host};
use gradwire::grad_reduce::{Levels, Op};
use gradwire::quantize::{ColumnScales, Element, ElementType};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::memory::{Extent, check_apart, element_type, typed};
use crate::place::{On, Place};
use crate::policy::{Entry, Policy};

/// See [`schedule::Recipe`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Recipe {
    pub(crate) recipe: schedule::Recipe,
    element: ElementType,
    pub(crate) host: Host,
}

#[pymethods]
impl Recipe {
    /// With the type `uint8`, each entry is a string of plain bytes: for an all-gather, one rank's.
    #[new]
    #[pyo3(signature = (policy, dtype, entries, collective, sums, flat, root=0))]
    fn new(
        policy: Policy,
        dtype: &str,
        entries: Vec<Entry>,
        collective: &str,
        sums: bool,
        flat: bool,
        root: usize,
    ) -> Result<Self> {
        let collective = match collective {
            "all_reduce" => Collective::AllReduce,
            "reduce_scatter" => Collective::ReduceScatter,
            "all_gather" => Collective::AllGather,
            "broadcast" => Collective::Broadcast { root },
            _ => {
                return Err(Error::Refused(format!(
                    "there is no collective {collective:?}"
                )));
            }
        };
        let (recipe, element) = if dtype == "uint8" {
            let lengths: Vec<_> = entries
                .iter()
                .map(|each| each.shape.iter().product())
                .collect();
            (schedule::Recipe::bytes(&lengths)?, ElementType::F32)
        } else {
            let (policy, element) = (policy.parsed()?, element_type(dtype)?);
            let tensors: Vec<_> = entries.iter().map(Entry::parsed).collect::<Result<_>>()?;
            (
                typed!(element, schedule::Recipe::new(&policy, &tensors))?,
                element,
            )
        };
        let recipe = recipe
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

    /// The bytes that [`scale_columns`](Self::scale_columns) needs for its levels, and for its table.
    #[getter]
    fn column_bytes(&self) -> (usize, usize) {
        let sizes = |scales: &ColumnScales| (scales.levels_len(), 4 * scales.factors_len());
        self.recipe.column_scales().map_or((0, 0), sizes)
    }

    /// Makes the table of column factors that this rank's values alone would give.
    fn scale_columns(
        &self,
        py: Python<'_>,
        place: Place,
        values: Extent,
        levels: Extent,
        table: Extent,
    ) -> Result<()> {
        let (Some(scales), on) = (self.recipe.column_scales(), place.on()) else {
            return Ok(());
        };
        py.detach(|| {
            typed!(
                self.element,
                scale_columns(on, scales, [values, levels, table])
            )
        })
    }

    /// The layout of the whole blocks and columns from value `start` up to value `end`, and the
    /// value at which they end. It scales columns by `table`, which must outlive it.
    fn stretch(&self, start: usize, end: usize, table: Option<Extent>) -> Result<(Layout, usize)> {
        let (whole, element) = (self.recipe.layout(), self.element);
        let end = whole.boundary(end);
        let layout = whole.slice(start..end)?;
        Ok((
            Layout {
                layout,
                element,
                table,
            },
            end,
        ))
    }
}

fn scale_columns<T: Element>(
    on: On<'_>,
    scales: &ColumnScales,
    [values, levels, table]: [Extent; 3],
) -> Result<()> {
    check_apart(values, levels, Some(table))?;
    let stride = scales.levels_len();
    // SAFETY: Python vouches for the extents, which are apart and hold plain numbers.
    unsafe {
        match on {
            On::Cpu(_) => {
                scales.measure::<T>(values.read()?, levels.write()?)?;
                scales.factors(levels.read()?, stride, table.write()?)?;
            }
            On::Gpu(gpu, stream) => {
                let (mut levels, mut table) = (levels.on(&stream)?, table.on(&stream)?);
                gpu.measure_columns::<T>(&stream, scales, &values.on(&stream)?, &mut levels)?;
                gpu.column_factors(&stream, scales, &levels, stride, &mut table)?;
            }
        }
    }
    Ok(())
}
