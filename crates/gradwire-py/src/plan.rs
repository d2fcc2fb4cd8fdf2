//! One rank's part in the all-reduce of a bucket.

use gradwire::gpu_device::DevicePtrMut;
use gradwire::grad_reduce::{self, Policy, Round, Tensor};
use gradwire::quantize::{Element, ElementType};
use pyo3::prelude::*;

use crate::error::Result;
use crate::memory::{Span, check_apart, element_type, typed};
use crate::place::{On, Place};

/// A tensor's shape, its key, and its own codec if it has one.
type Entry = (Vec<usize>, u64, Option<String>);

/// The codec, the second stage's codec, the size under which a tensor is exact, and feedback.
type Options = (String, Option<String>, usize, Option<bool>);

/// The seed and the step.
type When = (u64, u64);

/// See [`grad_reduce::Plan`].
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Plan {
    plan: grad_reduce::Plan,
    element: ElementType,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(
        options: Options,
        dtype: &str,
        entries: Vec<Entry>,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        let (policy, element) = (policy(options)?, element_type(dtype)?);
        let tensors: Vec<_> = entries.into_iter().map(tensor).collect::<Result<_>>()?;
        let plan = typed!(
            element,
            grad_reduce::Plan::new(&policy, &tensors, rank, ranks)
        )?;
        Ok(Self { plan, element })
    }

    fn chunks(&self, values_per_rank: usize) -> Result<Vec<Self>> {
        let (chunks, element) = (self.plan.chunks(values_per_rank)?, self.element);
        Ok(Vec::from_iter(
            chunks.into_iter().map(|plan| Self { plan, element }),
        ))
    }

    #[getter]
    fn stripe(&self) -> (usize, usize) {
        let stripe = self.plan.stripe();
        (stripe.start, stripe.end)
    }

    #[getter]
    fn has_error_feedback(&self) -> bool {
        self.plan.has_error_feedback()
    }

    #[getter]
    fn scatter_bytes(&self) -> usize {
        self.plan.scatter_bytes()
    }

    #[getter]
    fn gather_bytes(&self) -> usize {
        self.plan.gather_bytes()
    }

    fn fingerprint(&self, when: When) -> Vec<u8> {
        let round = Round::new(when.0, when.1);
        self.plan.fingerprint(round).to_bytes().into()
    }

    fn encode(
        &self,
        py: Python<'_>,
        place: Place,
        when: When,
        values: Span,
        residual: Option<Span>,
        sent: Span,
    ) -> Result<()> {
        self.run(py, &place, when, Step::Encode(residual), values, sent)
    }

    fn recode(
        &self,
        py: Python<'_>,
        place: Place,
        when: When,
        received: Span,
        residual: Option<Span>,
        mean: Span,
    ) -> Result<()> {
        self.run(py, &place, when, Step::Recode(residual), received, mean)
    }

    fn decode(
        &self,
        py: Python<'_>,
        place: Place,
        when: When,
        gathered: Span,
        values: Span,
    ) -> Result<()> {
        self.run(py, &place, when, Step::Decode, gathered, values)
    }

    fn reduce(
        &self,
        py: Python<'_>,
        place: Place,
        when: When,
        received: Span,
        stripe: Span,
    ) -> Result<()> {
        self.run(py, &place, when, Step::Reduce, received, stripe)
    }
}

impl Plan {
    fn run(
        &self,
        py: Python<'_>,
        place: &Place,
        (seed, number): When,
        step: Step,
        from: Span,
        to: Span,
    ) -> Result<()> {
        let (on, round) = (place.on(), Round::new(seed, number));
        py.detach(|| typed!(self.element, run(&self.plan, on, round, step, from, to)))
    }
}

fn policy((codec, gather, exact_below, feedback): Options) -> Result<Policy> {
    let gather = gather.as_ref().unwrap_or(&codec).parse()?;
    let policy = Policy::new(codec.parse()?).gather_codec(gather);
    let policy = policy.exact_below(exact_below);
    Ok(feedback.map_or(policy, |feedback| policy.error_feedback(feedback)))
}

fn tensor((shape, key, codec): Entry) -> Result<Tensor> {
    let tensor = Tensor::new(&shape).key(key);
    Ok(match codec {
        Some(codec) => tensor.codec(codec.parse()?),
        None => tensor,
    })
}

/// A step, with its residual.
#[derive(Clone, Copy)]
enum Step {
    Encode(Option<Span>),
    Recode(Option<Span>),
    Decode,
    Reduce,
}

fn run<T: Element>(
    plan: &grad_reduce::Plan,
    on: On<'_>,
    round: Round,
    step: Step,
    from: Span,
    to: Span,
) -> Result<()> {
    let residual = match step {
        Step::Encode(residual) | Step::Recode(residual) => residual,
        Step::Decode | Step::Reduce => None,
    };
    check_apart(from, to, residual)?;
    // SAFETY: Python vouches for the spans, which are apart and hold plain numbers.
    unsafe {
        match on {
            On::Cpu(cpu) => {
                let steps = plan.on_cpu(cpu, round);
                let residual = residual.map(|span| span.write::<T::Wide>()).transpose()?;
                match step {
                    Step::Encode(_) => steps.encode::<T>(from.read()?, residual, to.write()?),
                    Step::Recode(_) => steps.recode(from.read()?, residual, to.write()?),
                    Step::Decode => steps.decode::<T>(from.read()?, to.write()?),
                    Step::Reduce => steps.reduce::<T>(from.read()?, to.write()?),
                }?;
            }
            On::Gpu(gpu, ref stream) => {
                let steps = plan.on_gpu(gpu, stream, round);
                let mut residual = residual.map(|span| span.on(stream)).transpose()?;
                let residual = residual.as_mut().map(|r| r as &mut dyn DevicePtrMut<_>);
                match step {
                    Step::Encode(_) => {
                        steps.encode::<T>(&from.on(stream)?, residual, &mut to.on(stream)?)
                    }
                    Step::Recode(_) => {
                        steps.recode(&from.on(stream)?, residual, &mut to.on(stream)?)
                    }
                    Step::Decode => steps.decode::<T>(&from.on(stream)?, &mut to.on(stream)?),
                    Step::Reduce => steps.reduce::<T>(&from.on(stream)?, &mut to.on(stream)?),
                }?;
            }
        }
    }
    Ok(())
}
