//! `gpu-select run`: locks GPUs, and becomes the command.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use gpu_select::Wait;

use crate::args::Run;
use crate::signals;
use crate::terminal::say;

pub(crate) fn run(args: &Run) -> Result<()> {
    let (request, program, arguments) = (&args.request, &args.command[0], &args.command[1..]);
    let export = request.export()?;
    let selector = request.selector(
        Wait::Never,
        request.label(|| label(program, arguments.first())),
    );
    let selection = selector.select_with_progress(|shortage| {
        if !request.quiet {
            say(format_args!("waiting: {shortage}"));
        }
    })?;
    if request.verbose {
        say(format_args!("chose {}", selection.reason()));
    }
    let mut command = Command::new(program);
    signals::pass_on_settings(command.args(arguments));
    let Err(error) = selection.exec(&mut command, export);
    // A failed `exec` leaves `SIGPIPE` at the command's setting. It is ignored again, so that
    // printing the error to a closed pipe cannot kill this process and hide its exit status.
    signals::ignore(libc::SIGPIPE);
    Err(error.into())
}

/// Names the program and its script, as in `python train.py`.
/// Options stay out of the lock files, since they may hold secrets.
fn label(program: &OsStr, argument: Option<impl AsRef<Path>>) -> String {
    let script = argument
        .as_ref()
        .map(AsRef::as_ref)
        .filter(|path| path.is_file());
    let names = [Some(Path::new(program)), script]
        .into_iter()
        .filter_map(|path| path?.file_name());
    names
        .map(OsStr::to_string_lossy)
        .collect::<Vec<_>>()
        .join(" ")
}
