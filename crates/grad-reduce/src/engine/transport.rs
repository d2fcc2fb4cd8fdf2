//! Ranks that a transport of the caller's joins.

use std::io;
use std::time::Duration;

use super::Group;
use super::group::Engine;
use crate::error::check_rank;
use crate::schedule::{Exchange, Message, RawBytes};
use crate::{Error, Result};

/// A way to send bytes to other ranks. With [`Group::over`], every collective runs over it.
///
/// ```
/// use std::io;
/// use std::sync::mpsc::{Receiver, Sender, channel};
///
/// use grad_reduce::{CpuReducer, Group, Setup, Tensor, Transport, quantize::Cpu};
///
/// /// One end of a line between two ranks.
/// struct Line(Sender<Vec<u8>>, Receiver<Vec<u8>>);
///
/// impl Transport for Line {
///     fn exchange(
///         &mut self,
///         sends: &[(usize, &[u8])],
///         receives: &mut [(usize, &mut [u8])],
///     ) -> io::Result<()> {
///         for (_peer, bytes) in sends {
///             self.0.send(bytes.to_vec()).map_err(io::Error::other)?;
///         }
///         for (_peer, bytes) in receives {
///             bytes.copy_from_slice(&self.1.recv().map_err(io::Error::other)?);
///         }
///         Ok(())
///     }
/// }
///
/// let run = |rank: usize, line: Line| {
///     let setup = Setup::new([Tensor::new(&[100])]);
///     let mut reducer = CpuReducer::new(&setup, Group::over(line, rank, 2)?, &Cpu::new())?;
///     let mut gradient = [rank as f32; 100];
///     reducer.all_reduce(&mut gradient).map(|()| gradient)
/// };
/// let ((to_1, from_0), (to_0, from_1)) = (channel(), channel());
/// std::thread::spawn(move || run(1, Line(to_0, from_0)));
/// assert_eq!(run(0, Line(to_1, from_1))?, [0.5; 100]);
/// # Ok::<(), grad_reduce::Error>(())
/// ```
pub trait Transport: Send {
    /// Sends each message to the rank that it names, and fills each buffer from the rank that it
    /// names. None is empty, and none names this rank.
    ///
    /// Messages between two ranks must arrive in the order of sending. The peers make the same call
    /// meanwhile, so a send that waits for its receiver must not hold up this rank's receives.
    ///
    /// # Errors
    /// If a peer cannot be reached in time. The reducer then drops the transport, which should make
    /// the other ranks fail too.
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()>;
}

impl Group {
    /// Rank `rank` of the `ranks` that a transport joins. The transport sets its own time limits, so
    /// [`timeout`](Self::timeout) has no effect.
    ///
    /// # Errors
    /// If there is no such rank.
    pub fn over(transport: impl Transport + 'static, rank: usize, ranks: usize) -> Result<Self> {
        check_rank(rank, ranks)?;
        let transport = Some(transport);
        Ok(Self::new(Box::new(Over { transport, rank }), rank, ranks))
    }
}

struct Over<T> {
    /// `None` once this rank has failed.
    transport: Option<T>,
    rank: usize,
}

impl<T: Transport> Engine for Over<T> {
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        const EXCHANGE: &str = "exchange messages";
        // SAFETY: the caller vouches for the scratch. An exchange receives no byte twice, and none
        // that it also sends.
        let (mut sends, mut receives) = unsafe {
            let read = |each: &Message| Ok((each.peer, scratch.part(each.bytes())?.read()?));
            let write = |each: &Message| Ok((each.peer, scratch.part(each.bytes())?.write()?));
            (
                exchange.sends().map(read).collect::<Result<Vec<_>>>()?,
                exchange.receives().map(write).collect::<Result<Vec<_>>>()?,
            )
        };
        let own = sends.extract_if(.., |(peer, _)| *peer == self.rank);
        for ((_, from), (_, to)) in own.zip(receives.extract_if(.., |(peer, _)| *peer == self.rank))
        {
            to.copy_from_slice(from);
        }
        let Some(transport) = &mut self.transport else {
            return Err(Error::engine(EXCHANGE, "an earlier call has failed"));
        };
        (transport.exchange(&sends, &mut receives)).map_err(|cause| Error::engine(EXCHANGE, cause))
    }

    /// Each exchange has ended when it was started.
    fn finish(&mut self, _: Duration) -> Result<()> {
        Ok(())
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn fail(&mut self, _: &str) {
        self.transport = None;
    }
}
