//! Ends a waiter.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::folder::Folder;
use super::queue::Queue;
use super::turn::Turn;
use crate::process::Process;
use crate::{Error, Result, Waiter};

/// How long to wait for the waiter to leave the queue. A sweep takes longer to exit, since it gives
/// its running jobs time to end, but it leaves the queue first.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) fn cancel(folder: Option<&Folder>, pid: u32) -> Result<()> {
    let refused = |why: &str| Error::invalid(format!("cannot cancel {pid}: {why}"));
    let not_waiting = || refused("it is not in the queue, which `gpu-select list` shows");
    let folder = folder.ok_or_else(not_waiting)?;
    let places = || -> Result<Vec<Waiter>> {
        let mut queue = Queue::scan(folder, None)?;
        let waiters = queue.waiters(folder);
        Ok(Vec::from_iter(
            waiters.filter(|waiter| waiter.holder().pid() == Some(pid)),
        ))
    };

    // While this process has the turn, the waiter cannot become a running job.
    let turn = Turn::take(folder);
    let listed = places()?;
    if listed.is_empty() {
        return Err(not_waiting());
    }
    // Anybody can write any process id into a ticket. So the process is signalled only if it really
    // holds that place in the queue.
    let holds_place = |process: &Process| {
        let mut files = listed.iter().filter_map(|waiter| waiter.file);
        files.any(|file| process.has_open(file))
    };
    let target = (Process::find(pid).filter(holds_place))
        .and_then(|process| Pid::from_raw(process.pid.try_into().ok()?))
        .ok_or_else(|| refused("that waiter is another user's, or in another container"))?;
    kill_process(target, Signal::TERM).map_err(|error| refused(&error.to_string()))?;
    // A stopped process handles a signal only once it continues.
    let _ = kill_process(target, Signal::CONT);
    drop(turn);

    let started = Instant::now();
    while places()?
        .iter()
        .any(|left| listed.iter().any(|place| place.file == left.file))
    {
        if started.elapsed() > PATIENCE {
            return Err(refused("it ignores SIGTERM and still waits"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
