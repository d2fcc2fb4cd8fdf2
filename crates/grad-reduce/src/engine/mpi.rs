//! Ranks as MPI processes.
//!
//! rsmpi's safe requests borrow a scope, ignore return codes and panic if they are left
//! unfinished, as one with a dead peer must be. So this uses its raw bindings.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

use mpi::environment::{is_finalized, is_initialized, threading_support};
use mpi::{Threading, ffi, topology::Communicator};

use super::group::Engine;
use super::{Group, nothing_in_flight};
use crate::schedule::{Exchange, Message, RawBytes};
use crate::{Error, Result};

/// How long a wait polls without a pause, before it starts to sleep between polls. It must poll,
/// because MPI moves data only inside its calls.
const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

/// The largest notice that a failed rank sends. A notice holds the number of exchanges that its
/// sender finished, and then the cause as text.
const NOTICE_BYTES: usize = 512;
/// The tag of a notice. Other messages are tagged with their kind of call, which is below 256.
const NOTICE_TAG: c_int = 256;
const NOTICE_PATIENCE: Duration = Duration::from_secs(1);

struct Mpi {
    communicator: ffi::MPI_Comm,
    rank: c_int,
    ranks: c_int,
    any_thread: bool,
    /// The unfinished requests of each exchange.
    in_flight: VecDeque<Vec<ffi::MPI_Request>>,
    finished: u64,
    /// The first exchange that a failed rank will not finish, that rank, and its cause.
    notice: Option<(u64, usize, String)>,
    failed: bool,
}

// SAFETY: every use checks first that MPI allows calls from the current thread.
unsafe impl Send for Mpi {}

impl Group {
    /// Joins the ranks of an MPI communicator, which must all call this. The group has a duplicate
    /// of its own, so it never meets the program's other messages.
    ///
    /// Calls that run in the background need MPI initialised with `Threading::Multiple`. Drop the
    /// reducer before MPI is finalised. After a failed collective, end the job with
    /// `Communicator::abort`, since finalising waits for every rank.
    ///
    /// # Errors
    /// If MPI is not running, does not allow calls from this thread, or fails.
    pub fn mpi(communicator: &impl Communicator) -> Result<Self> {
        const JOIN: &str = "duplicate the MPI communicator";
        let running = is_initialized() && !is_finalized();
        let any_thread = running && threading_support() == Threading::Multiple;
        check_caller(any_thread)?;
        if communicator.test_inter() {
            return Err(Error::engine(JOIN, "it is an intercommunicator"));
        }
        let mut own = communicator.as_raw();
        // SAFETY: MPI is running, and both handles are valid when they are used.
        unsafe {
            check(JOIN, ffi::MPI_Comm_dup(communicator.as_raw(), &mut own))?;
            check(
                JOIN,
                ffi::MPI_Comm_set_errhandler(own, ffi::RSMPI_ERRORS_RETURN),
            )?;
        }
        let (rank, ranks) = (communicator.rank(), communicator.size());
        let engine = Mpi {
            communicator: own,
            rank,
            ranks,
            any_thread,
            in_flight: VecDeque::new(),
            finished: 0,
            notice: None,
            failed: false,
        };
        Ok(Self::new(Box::new(engine), rank as usize, ranks as usize))
    }
}

fn check(operation: &'static str, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast::<c_char>(), &mut len) };
    Err(Error::engine(
        operation,
        String::from_utf8_lossy(&text[..len as usize]),
    ))
}

fn wrong_thread() -> Error {
    let remedy = "initialise MPI with `Threading::Multiple`";
    Error::engine("call MPI from another thread than its main one", remedy)
}

fn check_caller(any_thread: bool) -> Result<()> {
    if !is_initialized() || is_finalized() {
        return Err(Error::engine(
            "call MPI",
            "it is not initialised, or was finalised",
        ));
    }
    let mut is_main = 0;
    // SAFETY: MPI is running, and any thread may ask this.
    check("call MPI", unsafe { ffi::MPI_Is_thread_main(&mut is_main) })?;
    if any_thread || is_main != 0 {
        Ok(())
    } else {
        Err(wrong_thread())
    }
}

/// Lets MPI make progress, and tells whether the request is done. It may be asked again after that.
fn test(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut done = 0;
    // SAFETY: the request is active or null.
    let code = unsafe { ffi::MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE) };
    check("wait for an MPI message", code).map(|()| done != 0)
}

/// Drops requests that are done, up to one that is not, and tells whether none is left.
fn test_all(requests: &mut Vec<ffi::MPI_Request>) -> Result<bool> {
    while requests.last_mut().map(test).transpose()? == Some(true) {
        requests.pop();
    }
    Ok(requests.is_empty())
}

impl Mpi {
    fn check_notices(&mut self) -> Result<()> {
        const READ: &str = "read a notice from another MPI rank";
        let (mut found, mut bytes) = (0, [0_u8; NOTICE_BYTES]);
        // SAFETY: a status is plain numbers. Only notices have this tag on our communicator, and
        // they fit the buffer.
        let source = unsafe {
            let (any, mut status) = (ffi::RSMPI_ANY_SOURCE, std::mem::zeroed::<ffi::MPI_Status>());
            check(
                READ,
                ffi::MPI_Iprobe(any, NOTICE_TAG, self.communicator, &mut found, &mut status),
            )?;
            if found != 0 {
                let (to, len) = (bytes.as_mut_ptr().cast(), NOTICE_BYTES as c_int);
                let (byte, source) = (ffi::RSMPI_UINT8_T, status.MPI_SOURCE);
                check(
                    READ,
                    ffi::MPI_Recv(
                        to,
                        len,
                        byte,
                        source,
                        NOTICE_TAG,
                        self.communicator,
                        &mut status,
                    ),
                )?;
            }
            status.MPI_SOURCE
        };
        if found != 0 {
            let cause = String::from_utf8_lossy(&bytes[8..])
                .trim_end_matches('\0')
                .to_owned();
            let notice = (
                u64::from_le_bytes(bytes.as_chunks().0[0]),
                source as usize,
                cause,
            );
            self.notice = self.notice.take().into_iter().chain([notice]).min();
        }
        match self.notice.take_if(|notice| notice.0 <= self.finished) {
            Some((_, rank, cause)) => Err(Error::Peer { rank, cause }),
            None => Ok(()),
        }
    }
}

impl Engine for Mpi {
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        const START: &str = "start an MPI message";
        check_caller(self.any_thread)?;
        let requests = self.in_flight.push_back_mut(Vec::new());
        let (on, tag) = (self.communicator, exchange.call().into());
        let mut post = |message: &Message, sends: bool| {
            let (bytes, peer) = (scratch.part(message.bytes())?, message.peer as c_int);
            let len = c_int::try_from(bytes.len());
            let len = len.map_err(|_| Error::engine(START, "it has over 2 GiB"))?;
            let at = bytes.pointer::<u8>().cast();
            // SAFETY: the bytes lie in the scratch, which the caller keeps for the request.
            check(START, unsafe {
                let (byte, request) = (
                    ffi::RSMPI_UINT8_T,
                    requests.push_mut(ffi::RSMPI_REQUEST_NULL),
                );
                match sends {
                    true => ffi::MPI_Isend(at, len, byte, peer, tag, on, request),
                    false => ffi::MPI_Irecv(at, len, byte, peer, tag, on, request),
                }
            })
        };
        exchange
            .receives()
            .try_for_each(|message| post(message, false))?;
        exchange
            .sends()
            .try_for_each(|message| post(message, true))?;
        // MPI moves data only inside its calls. Testing the requests once gets the messages on
        // their way before the caller leaves to code the next chunk.
        test_all(requests).map(drop)
    }

    fn finish(&mut self, timeout: Duration) -> Result<()> {
        check_caller(self.any_thread)?;
        let began = Instant::now();
        while !test_all(self.in_flight.front_mut().ok_or_else(nothing_in_flight)?)? {
            if began.elapsed() > SPIN {
                self.check_notices()?;
                if began.elapsed() > timeout {
                    return Err(Error::Timeout { timeout });
                }
                std::thread::sleep(NAP);
            }
        }
        self.in_flight.pop_front();
        self.finished += 1;
        Ok(())
    }

    fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Sends every other rank a notice of this rank's failure. Errors are ignored, because a rank
    /// that gets no notice still ends at its timeout.
    fn fail(&mut self, cause: &str) {
        if std::mem::replace(&mut self.failed, true) || check_caller(self.any_thread).is_err() {
            return;
        }
        let notice = [&self.finished.to_le_bytes(), cause.as_bytes()]
            .concat()
            .leak();
        let (from, len) = (
            notice.as_ptr().cast(),
            notice.len().min(NOTICE_BYTES) as c_int,
        );
        // SAFETY: the notice is never freed. A send that fails leaves its request null.
        let send = |peer| unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            ffi::MPI_Isend(
                from,
                len,
                byte,
                peer,
                NOTICE_TAG,
                self.communicator,
                &mut request,
            );
            request
        };
        let mut sends: Vec<_> = (0..self.ranks)
            .filter(|&peer| peer != self.rank)
            .map(send)
            .collect();
        let began = Instant::now();
        while !sends.is_empty() && began.elapsed() < NOTICE_PATIENCE {
            sends.retain_mut(|request| matches!(test(request), Ok(false)));
        }
    }

    fn check_background(&self) -> Result<()> {
        self.any_thread.then_some(()).ok_or_else(wrong_thread)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail("it panicked");
        }
        // Freeing a communicator is a collective call, which could hang after a rank has failed. In
        // that case the communicator is left for MPI to clean up.
        if !self.failed && self.in_flight.is_empty() && check_caller(self.any_thread).is_ok() {
            // SAFETY: the communicator is ours, and idle.
            unsafe { ffi::MPI_Comm_free(&mut self.communicator) };
        }
    }
}
