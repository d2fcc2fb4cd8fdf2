//! Device memory over a host engine, by way of pinned buffers. Only packed bytes are copied.

use std::collections::VecDeque;
use std::sync::Arc;

use gpu_device::{CudaSlice, CudaStream, PinnedBuffer};

use super::{Exchange, Group, HostLink, Link, nothing_in_flight};
use crate::{Error, Result};

pub(crate) struct Staged {
    host: HostLink<PinnedBuffer<u8>>,
    /// The stream that codes.
    stream: Arc<CudaStream>,
    in_flight: VecDeque<Exchange<CudaSlice<u8>>>,
    spare: Vec<PinnedBuffer<u8>>,
}

impl Staged {
    pub(crate) fn new(group: Group, stream: Arc<CudaStream>) -> Self {
        Self {
            host: HostLink::new(group),
            stream,
            in_flight: VecDeque::new(),
            spare: Vec::new(),
        }
    }

    fn pinned(&mut self, len: usize) -> Result<PinnedBuffer<u8>> {
        match self.spare.pop().filter(|spare| spare.len() >= len) {
            Some(spare) => Ok(spare),
            None => Ok(PinnedBuffer::zeroed(self.stream.context(), len)?),
        }
    }
}

impl Link<CudaSlice<u8>> for Staged {
    fn place(&self) -> (usize, usize) {
        self.host.place()
    }

    fn start(&mut self, exchange: Exchange<CudaSlice<u8>>) -> Result<()> {
        let [sent, _] = exchange.lens(self.place().1);
        let mut staged = Exchange {
            collective: exchange.collective,
            stride: exchange.stride,
            from: self.pinned(exchange.from.len())?,
            to: self.pinned(exchange.to.len())?,
        };
        staged
            .from
            .copy_from_device(&self.stream, &exchange.from.slice(..sent))?;
        self.in_flight.push_back(exchange);
        self.host.start(staged)
    }

    fn finish(&mut self) -> Result<Exchange<CudaSlice<u8>>> {
        let mut staged = self.host.finish()?;
        let mut exchange = self.in_flight.pop_front().ok_or_else(nothing_in_flight)?;
        let [_, received] = exchange.lens(self.place().1);
        staged
            .to
            .copy_to_device(&self.stream, &mut exchange.to.slice_mut(..received))?;
        self.spare.extend([staged.to, staged.from]);
        Ok(exchange)
    }

    fn fail(&mut self, error: &Error) {
        self.host.fail(error);
    }

    fn check_background(&self) -> Result<()> {
        self.host.check_background()
    }
}
