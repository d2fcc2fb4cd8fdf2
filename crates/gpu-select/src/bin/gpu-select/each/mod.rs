//! `gpu-select each`: runs a file of commands as GPUs come free.
//!
//! Only the next command waits in the queue, so other users' requests are served in between.

mod children;
mod lines;
mod logs;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use gpu_select::{Export, Gpu, Selection, Wait};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal};

use crate::args::{Each, Mistake};
use crate::signals;
use crate::terminal::say;
use lines::Line;
use logs::Logs;

pub(crate) fn run(args: &Each) -> Result<ExitCode> {
    if args.request.no_lock {
        anyhow::bail!(Mistake(
            "a sweep needs locks: without them no GPU ever looks taken".into()
        ));
    }
    let export = args.request.export()?;
    let mut lines = lines::read(&args.file).map_err(|error| Mistake(format!("{error:#}")))?;
    let beside_file = || args.file.with_added_extension("logs");
    let mut logs = Logs::open(args.logs.clone().unwrap_or_else(beside_file))?;
    let total = lines.len();
    if args.resume {
        logs.skip_succeeded(&mut lines)?;
    }
    let skipped = total - lines.len();

    children::adopt_orphans();
    signals::note_interrupts();
    let mut sweep = Sweep {
        args,
        export,
        logs,
        progress: progress_bar(lines.len(), args.request.quiet)?,
        running: Vec::new(),
        succeeded: 0,
        failures: Vec::new(),
        error: None,
    };
    for line in &lines {
        if let Err(error) = sweep.start(line) {
            sweep.error.get_or_insert(error);
        }
    }
    sweep.wait_until(|running| running.is_empty());
    if let Some(signal) = signals::interrupt().and_then(Signal::from_named_raw) {
        sweep.say("stopping the commands; Ctrl-C kills them at once");
        children::end_all(sweep.running.iter().map(|job| job.group), signal);
    }
    sweep.summarise(total, skipped);
    signals::die_if_interrupted();
    let status = ExitCode::from(u8::from(!sweep.failures.is_empty()));
    sweep.error.map_or(Ok(status), Err)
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
    /// Its shell's process id, which is also that of its process group.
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
    /// The number of each line that failed, and a sentence about it.
    failures: Vec<(usize, String)>,
    /// What keeps further commands from starting. Those that run are left to finish.
    error: Option<anyhow::Error>,
}

impl<'a> Sweep<'a> {
    fn start(&mut self, line: &'a Line) -> Result<()> {
        let Some(selection) = self.select(line)? else {
            return Ok(());
        };
        if self.args.request.verbose {
            self.say(format_args!(
                "line {}: chose {}",
                line.number,
                selection.reason()
            ));
        }
        let (output, log) = self.logs.start(line)?;
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg("--")
            .arg(line.command())
            .process_group(0);
        shell
            .stdin(Stdio::null())
            .stderr(output.try_clone()?)
            .stdout(output);
        signals::pass_on_settings(&mut shell);
        let gpus = selection.gpus().to_vec();
        let child = selection.spawn(shell, self.export);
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

    /// Waits for the GPUs of `line`, unless the sweep is to stop.
    fn select(&mut self, line: &Line) -> Result<Option<Selection>> {
        let request = &self.args.request;
        let file = self.args.file.file_name().unwrap_or_default().display();
        let selector = request.selector(Wait::Forever, || format!("{file}:{}", line.number));
        while self.goes_on() {
            let selection = selector.select_while(|news| {
                if let Some(shortage) = news.filter(|_| self.running.is_empty() && !request.quiet) {
                    self.say(format_args!("waiting: {shortage}"));
                }
                self.goes_on()
            })?;
            let Some(selection) = selection.filter(|_| self.goes_on()) else {
                break;
            };
            // Inside a job, a request for whole GPUs never waits, and may return a GPU that one of
            // this sweep's commands is using. The sweep then waits for a command to end, and asks
            // again.
            let mut taken = self.running.iter().flat_map(|job| &job.gpus);
            let is_chosen = |gpu: &Gpu| selection.gpus().iter().any(|own| own.uuid() == gpu.uuid());
            if request.filters.memory.is_some() || !taken.any(is_chosen) {
                return Ok(Some(selection));
            }
            drop(selection);
            let before = self.running.len();
            self.wait_until(|running| running.len() < before);
        }
        Ok(None)
    }

    /// Takes note of the commands that have ended, and tells whether more may start.
    fn goes_on(&mut self) -> bool {
        // A command that ends after an interrupt has not done its work, whatever its status.
        while signals::interrupt().is_none()
            && let Some((pid, status)) = children::reap()
        {
            let Some(at) = self.running.iter().position(|job| job.group == pid) else {
                continue;
            };
            let Job { line, log, .. } = self.running.remove(at);
            if status.success() {
                self.succeeded += 1;
                self.error = self.error.take().or(self.logs.note_success(line).err());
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
        self.error.is_none() && signals::interrupt().is_none()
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

    fn summarise(&mut self, total: usize, skipped: usize) {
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
