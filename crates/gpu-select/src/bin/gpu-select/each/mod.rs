//! `gpu-select each`: runs a file of commands as GPUs come free.
//!
//! Only the next command waits in the queue, so other users' requests are served in between.

mod children;
mod lines;
mod logs;
pub(crate) mod supervisor;
mod syntax;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result};
use gpu_select::{Export, Gpu, Selection, Wait};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal};

use crate::args::{Each, Mistake};
use crate::signals;
use crate::terminal::say;
use children::Ended;
use lines::Line;
use logs::{Logs, Survivor};

pub(crate) fn run(args: &Each) -> Result<ExitCode> {
    if args.request.no_lock {
        anyhow::bail!(Mistake(
            "a sweep needs locks: without them no GPU ever looks taken".into()
        ));
    }
    let export = args.request.export()?;
    let lines = lines::read(&args.file).map_err(|error| Mistake(format!("{error:#}")))?;
    let beside_file = || args.file.with_added_extension("logs");
    let logs = Logs::open(args.logs.clone().unwrap_or_else(beside_file))?;
    let mut survivors = logs.survivors()?;
    survivors.retain(|survivor| lines.iter().any(|line| line.text == survivor.text));
    let still_runs = |line: &&Line| survivors.iter().any(|survivor| survivor.text == line.text);
    let (later, now): (Vec<_>, Vec<_>) = lines.iter().partition(still_runs);

    children::adopt_orphans();
    signals::note_interrupts();
    let mut sweep = Sweep {
        args,
        export,
        logs,
        progress: progress_bar(lines.len(), args.request.quiet)?,
        running: Vec::new(),
        succeeded: 0,
        skipped: 0,
        failures: Vec::new(),
    };
    // After an error no further command starts, and those that run are left to finish.
    let started = sweep.start_all(&now).and_then(|()| {
        sweep.wait_for(&survivors);
        sweep.start_all(&later)
    });
    sweep.wait_until(|running| running.is_empty());
    if let Some(signal) = signals::interrupt().and_then(Signal::from_named_raw) {
        sweep.say("stopping the commands; Ctrl-C kills them at once");
        children::end_all(sweep.running.iter().map(|job| job.group), signal);
    }
    sweep.summarise(lines.len());
    // Dying of the signal makes a shell's loop stop too.
    signals::interrupt().into_iter().for_each(signals::die_of);
    let status = ExitCode::from(u8::from(!sweep.failures.is_empty()));
    started.map(|()| status)
}

fn progress_bar(commands: usize, is_hidden: bool) -> Result<ProgressBar> {
    if is_hidden {
        return Ok(ProgressBar::hidden());
    }
    let style = ProgressStyle::with_template("{wide_bar} {pos} of {len} ended, {msg}, {elapsed}")?;
    Ok(ProgressBar::new(commands as u64).with_style(style))
}

/// A command that runs.
struct Job<'a> {
    line: &'a Line,
    /// Its supervisor's process id, which is also that of its process group.
    group: Pid,
    gpus: Vec<Gpu>,
    log: PathBuf,
}

struct Sweep<'a> {
    args: &'a Each,
    export: Export,
    logs: Logs,
    progress: ProgressBar,
    running: Vec<Job<'a>>,
    succeeded: usize,
    /// The commands that `--resume` has left out.
    skipped: usize,
    /// The number of each line that failed, and a sentence about it.
    failures: Vec<(usize, String)>,
}

impl<'a> Sweep<'a> {
    fn start_all(&mut self, lines: &[&'a Line]) -> Result<()> {
        let mut left = Vec::from_iter(lines.iter().copied().zip(self.logs.have_succeeded(lines)?));
        left.retain(|&(_, has_succeeded)| !(has_succeeded && self.args.resume));
        self.skipped += lines.len() - left.len();
        self.progress.dec_length((lines.len() - left.len()) as u64);
        let mut left = &left[..];
        while !left.is_empty() && self.goes_on() {
            let selections = self.select(left.iter().map(|&(line, _)| line))?;
            let chosen;
            (chosen, left) = left.split_at(selections.len());
            for (&(line, is_repeat), selection) in chosen.iter().zip(selections) {
                if self.goes_on() {
                    self.start(line, is_repeat, selection)?;
                }
            }
        }
        Ok(())
    }

    fn wait_for(&mut self, survivors: &[Survivor]) {
        for survivor in survivors {
            if self.goes_on() && survivor.is_running() && !self.args.request.quiet {
                self.say(format_args!(
                    "waiting: a command of an earlier sweep still runs; see {:?}",
                    survivor.log
                ));
            }
            self.wait_until(|_| !survivor.is_running());
        }
    }

    fn start(&mut self, line: &'a Line, is_repeat: bool, selection: Selection) -> Result<()> {
        if self.args.request.verbose {
            self.say(format_args!(
                "line {}: chose {}",
                line.number,
                selection.reason()
            ));
        }
        let (output, log) = self.logs.start(line)?;
        let mut command = supervisor::command(line, &log, is_repeat);
        command.process_group(0).stdin(Stdio::null());
        signals::pass_on_settings(command.stderr(output.try_clone()?).stdout(output));
        let gpus = selection.gpus().to_vec();
        let child = selection.spawn(command, self.export);
        let child = child.with_context(|| format!("line {}", line.number))?;
        let group = Pid::from_child(&child);
        self.running.push(Job {
            line,
            group,
            gpus,
            log,
        });
        Ok(())
    }

    /// Waits for the GPUs of the first line, and takes shares for those after it that fit at once.
    /// It gives none if the caller should ask again, or stop.
    fn select(&mut self, lines: impl Iterator<Item = &'a Line>) -> Result<Vec<Selection>> {
        let request = &self.args.request;
        let file = self.args.file.file_name().unwrap_or_default().display();
        let mut labels = lines.map(|line| request.label(|| format!("{file}:{}", line.number)));
        let selector = request.selector(Wait::Forever, labels.next().unwrap_or_default());
        let selections = selector.select_several(labels, |news| {
            if let Some(shortage) = news.filter(|_| self.running.is_empty() && !request.quiet) {
                self.say(format_args!("waiting: {shortage}"));
            }
            self.goes_on()
        })?;
        // Inside a job, a request for whole GPUs never waits, and may return a GPU that one of this
        // sweep's commands is using. The sweep then waits for a command to end, and asks again.
        self.goes_on();
        let mut taken = self.running.iter().flat_map(|job| &job.gpus);
        let chosen = || selections.iter().flat_map(Selection::gpus);
        let is_chosen = |gpu: &Gpu| chosen().any(|own| own.uuid() == gpu.uuid());
        if request.filters.memory.is_some() || !taken.any(is_chosen) {
            return Ok(selections);
        }
        drop(selections);
        let before = self.running.len();
        self.wait_until(|running| running.len() < before);
        Ok(Vec::new())
    }

    /// Takes note of the commands that have ended, and tells whether more may start.
    fn goes_on(&mut self) -> bool {
        // A command that ends after an interrupt has not done its work, whatever its status.
        while signals::interrupt().is_none()
            && let Some(Ended { pid, status, .. }) = children::reap()
        {
            let Some(at) = self.running.iter().position(|job| job.group == pid) else {
                continue;
            };
            let Job { line, log, .. } = self.running.remove(at);
            if status.success() {
                self.succeeded += 1;
            } else {
                let (number, command) = (line.number, line.command());
                let failure = format!("line {number} failed ({status}): {command:?}; see {log:?}");
                self.failures.push((number, failure));
            }
            self.progress.inc(1);
        }
        let (running, failed) = (self.running.len(), self.failures.len());
        self.progress
            .set_message(format!("{running} running, {failed} failed"));
        signals::interrupt().is_none()
    }

    fn wait_until(&mut self, is_over: impl Fn(&[Job<'_>]) -> bool) {
        while signals::interrupt().is_none() && !is_over(&self.running) {
            std::thread::sleep(children::POLL);
            self.goes_on();
        }
    }

    fn say(&self, message: impl std::fmt::Display) {
        self.progress.suspend(|| say(message));
    }

    fn summarise(&mut self, total: usize) {
        let skipped = self.skipped;
        self.progress.finish_and_clear();
        self.failures.sort();
        self.failures.iter().for_each(|(_, failure)| say(failure));
        let (succeeded, failed) = (self.succeeded + skipped, self.failures.len());
        let mut summary = format!("{succeeded} of {total} succeeded");
        if skipped > 0 {
            summary += &format!(" ({skipped} earlier)");
        }
        for (count, fate) in [
            (failed, "failed"),
            (total - succeeded - failed, "not finished"),
        ] {
            if count > 0 {
                summary += &format!(", {count} {fate}");
            }
        }
        summary += &format!("; logs are in {:?}", self.logs.folder());
        if succeeded < total {
            say(summary + "; --resume runs the rest");
        } else if !self.args.request.quiet {
            say(summary);
        }
    }
}
