//! The order of coding and sending, for any device and any engine.

use std::collections::VecDeque;

use quantize::Element;

use super::{Coder, Decoder, Encoder, Setup, state};
use crate::engine::{Collective, Exchange, Link};
use crate::error::check_len;
use crate::{Error, Fingerprint, Plan, Result, Round};

/// Chunks in flight. Every rank starts its collectives in the same order, which follows from this.
const WINDOW: usize = 8;

/// A rank's vote is its fingerprint, then why it has none.
const VOTE_BYTES: usize = Fingerprint::LEN + 192;

pub(super) struct Pipeline<C: Coder> {
    link: Box<dyn Link<C::Packed>>,
    pub(super) coder: C,
    pub(super) plan: Plan,
    chunks: Vec<Plan>,
    /// That of the first chunk, which tells how many there are.
    first: Plan,
    spare: Vec<(C::Packed, C::Packed)>,
    pub(super) round: Round,
    pub(super) bytes_sent: u64,
    broken: Option<String>,
}

impl<C: Coder> Pipeline<C> {
    pub(super) fn new<T: Element>(
        setup: &Setup,
        message_bytes: usize,
        mut coder: C,
        mut link: Box<dyn Link<C::Packed>>,
    ) -> Result<Self> {
        let ((rank, ranks), round) = (link.place(), Round::new(setup.seed, 0));
        let mut prepare = || {
            let plan = Plan::new::<T>(&setup.policy, &setup.tensors, rank, ranks)?;
            let messages = widest(&plan).div_ceil(message_bytes).max(1);
            let usual = (plan.len() / ranks).div_ceil(messages);
            let chunks = plan.chunks(setup.chunk_len.unwrap_or(usual))?;
            coder.set_residuals(state::zeros(&plan)?)?;
            let len = ranks * chunks.iter().map(widest).fold(4, usize::max);
            let buffer = || coder.upload(state::zeroed(len)?);
            let pairs = chunks
                .iter()
                .take(WINDOW)
                .map(|_| Ok((buffer()?, buffer()?)));
            let spare = pairs.collect::<Result<_>>()?;
            Ok((plan, chunks, spare))
        };
        let prepared: Result<(_, Vec<Plan>, _)> = prepare();
        let vote = prepared
            .as_ref()
            .map(|(_, chunks, _)| chunks[0].fingerprint(round));
        let votes = poll(&coder, &mut *link, vote).inspect_err(|error| link.fail(error));
        let (plan, mut chunks, spare) = prepared?;
        count(&votes?)?;
        let first = chunks[0].clone();
        chunks.retain(|chunk| chunk.scatter_bytes() > 0);
        Ok(Self {
            link,
            coder,
            plan,
            chunks,
            first,
            spare,
            round,
            bytes_sent: 0,
            broken: None,
        })
    }

    pub(super) fn all_reduce<V: ?Sized>(&mut self, len: usize, values: &mut V) -> Result<()>
    where
        C: Encoder<V> + Decoder<V>,
    {
        self.step(len, |this| {
            let (mut waiting, mut in_flight) = (0..this.chunks.len(), VecDeque::new());
            while let Some((index, mut exchange)) =
                this.advance(&mut waiting, &mut in_flight, values)?
            {
                let (chunk, round) = (&this.chunks[index], this.round);
                if exchange.collective == Collective::AllToAll {
                    this.coder
                        .recode(chunk, round, &exchange.to, &mut exchange.from)?;
                    exchange.collective = Collective::AllGather;
                    exchange.stride = chunk.gather_bytes();
                    this.start(exchange)?;
                    in_flight.push_back(index);
                } else {
                    this.coder.decode(chunk, round, &exchange.to, values)?;
                    this.spare.push((exchange.from, exchange.to));
                }
            }
            Ok(())
        })
    }

    pub(super) fn reduce_scatter<V: ?Sized, S: ?Sized>(
        &mut self,
        (len, values): (usize, &V),
        (stripe_len, stripe): (usize, &mut S),
    ) -> Result<()>
    where
        C: Encoder<V> + Decoder<S>,
    {
        self.step(len, |this| {
            check_len("the stripe", this.plan.stripe().len(), stripe_len)?;
            let (mut waiting, mut in_flight) = (0..this.chunks.len(), VecDeque::new());
            while let Some((index, exchange)) =
                this.advance(&mut waiting, &mut in_flight, values)?
            {
                this.coder
                    .reduce(&this.chunks[index], this.round, &exchange.to, stripe)?;
                this.spare.push((exchange.from, exchange.to));
            }
            Ok(())
        })
    }

    /// Encodes and sends as many chunks as there are buffers for, then takes the oldest back.
    fn advance<V: ?Sized>(
        &mut self,
        waiting: &mut impl Iterator<Item = usize>,
        in_flight: &mut VecDeque<usize>,
        values: &V,
    ) -> Result<Option<(usize, Exchange<C::Packed>)>>
    where
        C: Encoder<V>,
    {
        while !self.spare.is_empty()
            && let Some(index) = waiting.next()
            && let Some((mut from, to)) = self.spare.pop()
        {
            let chunk = &self.chunks[index];
            self.coder.encode(chunk, self.round, values, &mut from)?;
            self.start(Exchange {
                collective: Collective::AllToAll,
                stride: chunk.scatter_bytes(),
                from,
                to,
            })?;
            in_flight.push_back(index);
        }
        let oldest = in_flight.pop_front();
        oldest
            .map(|index| Ok((index, self.link.finish()?)))
            .transpose()
    }

    fn start(&mut self, exchange: Exchange<C::Packed>) -> Result<()> {
        self.bytes_sent += ((self.plan.ranks() - 1) * exchange.stride) as u64;
        self.link.start(exchange)
    }

    fn step(&mut self, len: usize, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.together(|this| {
            check_len("the bucket", this.plan.len(), len)?;
            work(this)?;
            this.round.step = this.round.step.wrapping_add(1);
            Ok(())
        })
    }

    /// Does something that the other ranks wait for, and tells them if it fails.
    pub(super) fn together<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.check()?;
        // This stands if `work` unwinds, as a buffer type of the caller's could make it.
        self.broken = Some("a call panicked".to_owned());
        let result = work(self).inspect_err(|error| self.link.fail(error));
        self.broken = result.as_ref().err().map(Error::to_string);
        result
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.broken.clone() {
            Some(cause) => Err(Error::Broken { cause }),
            None => self.link.check(),
        }
    }

    pub(super) fn check_background(&self) -> Result<()> {
        self.link.check_background()
    }

    pub(super) fn save(&self) -> Result<Vec<u8>> {
        let residuals = self.coder.residuals()?;
        self.check()?;
        Ok(state::write(&self.plan, self.round, &residuals))
    }

    pub(super) fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.replace_state(state::read(&self.plan, saved))
    }

    pub(super) fn reset(&mut self) -> Result<()> {
        let round = Round::new(self.round.seed, 0);
        self.replace_state(state::zeros(&self.plan).map(|zeros| (round, zeros)))
    }

    /// All ranks take their new state, or none does: with different seeds they would decode noise.
    fn replace_state(&mut self, new: Result<state::State<C::Wide>>) -> Result<()> {
        let vote = new
            .as_ref()
            .map(|&(round, _)| self.first.fingerprint(round));
        let votes = self.together(|this| poll(&this.coder, &mut *this.link, vote))?;
        let (round, residuals) = new?;
        count(&votes)?;
        self.round = round;
        self.together(|this| this.coder.set_residuals(residuals))
    }

    pub(super) fn rescale(&mut self, factor: f64) -> Result<()> {
        let mut residuals = self.coder.residuals()?;
        for residual in &mut residuals {
            quantize::rescale_residual(residual, factor);
        }
        self.coder.set_residuals(residuals)
    }
}

fn widest(plan: &Plan) -> usize {
    plan.scatter_bytes().max(plan.gather_bytes())
}

/// Gathers every rank's vote. As an all-to-all, this also has an engine make all its connections.
fn poll<C: Coder>(
    coder: &C,
    link: &mut dyn Link<C::Packed>,
    own: Result<Fingerprint, &Error>,
) -> Result<Vec<u8>> {
    let mut vote = match own {
        Ok(fingerprint) => fingerprint.to_bytes().to_vec(),
        Err(error) => [&[0; Fingerprint::LEN], error.to_string().as_bytes()].concat(),
    };
    vote.resize(VOTE_BYTES, 0);
    let copies = vote.repeat(link.place().1);
    link.start(Exchange {
        collective: Collective::AllToAll,
        stride: VOTE_BYTES,
        to: coder.upload(copies.clone())?,
        from: coder.upload(copies)?,
    })?;
    let votes = coder.download(link.finish()?.to)?;
    link.check().map(|()| votes)
}

fn count(votes: &[u8]) -> Result<()> {
    let mut fingerprints = Vec::new();
    for (rank, vote) in votes.chunks(VOTE_BYTES).enumerate() {
        let (fingerprint, cause) = vote.split_at(Fingerprint::LEN);
        let cause = String::from_utf8_lossy(cause)
            .trim_end_matches('\0')
            .to_owned();
        if !cause.is_empty() {
            return Err(Error::Peer { rank, cause });
        }
        fingerprints.extend(fingerprint);
    }
    Fingerprint::check(&fingerprints)
}
