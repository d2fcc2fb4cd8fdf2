//! Real processes, finished and running.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process};

use super::PATIENCE;

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    stdout: String,
    stderr: String,
}

impl Outcome {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
        Self {
            status: output.status,
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// What it printed, given that it succeeded.
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert!(
            self.status.success(),
            "{}\n{}\n{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    /// Asserts the exit status, that the command did not run, and a part of the message.
    #[track_caller]
    pub(crate) fn fails(&self, status: i32, message: &str) -> &Self {
        assert_eq!(
            (self.status.code(), &*self.stdout),
            (Some(status), ""),
            "{self:?}"
        );
        assert!(self.stderr.contains(message), "{self:?}");
        self
    }

    pub(crate) fn stderr(&self) -> &str {
        &self.stderr
    }
}

/// A running process, which is killed on drop.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

impl Job {
    /// Prints its devices and lives until its input is closed.
    pub(crate) const SCRIPT: &str = "echo $CUDA_VISIBLE_DEVICES; exec cat";

    pub(crate) fn start(command: &mut Command) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        Self {
            child,
            stdout: lines(stdout),
            stderr: lines(stderr),
        }
    }

    /// Its next line of output.
    #[track_caller]
    pub(crate) fn line(&mut self) -> String {
        match self.stdout.recv_timeout(PATIENCE) {
            Ok(line) => line,
            Err(error) => panic!("{error}: {:?}", Vec::from_iter(self.stderr.try_iter())),
        }
    }

    /// Its next line on standard error.
    #[track_caller]
    pub(crate) fn message(&mut self) -> String {
        self.stderr.recv_timeout(PATIENCE).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its input and waits for it.
    pub(crate) fn end(mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}
