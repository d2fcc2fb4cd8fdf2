//! Finds the Python that has the `gradwire` package.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The first Python in which `code` succeeds, and what it printed there.
///
/// The environment that this command was installed into comes first, as it need not be active.
pub(crate) fn find(code: &str) -> Option<(PathBuf, Vec<u8>)> {
    let beside = env::current_exe().map(|command| command.with_file_name("python3"));
    let mut pythons = beside.into_iter().chain(["python3".into()]);
    pythons.find_map(|python| {
        let mut command = start(&python);
        let output = command.args(["-c", code]).stdin(Stdio::null()).output();
        let output = output.ok().filter(|output| output.status.success())?;
        Some((python, output.stdout))
    })
}

/// A file in the job's folder, such as `random.py`, must not take the place of a module.
pub(crate) fn start(python: &Path) -> Command {
    let mut command = Command::new(python);
    command.env("PYTHONSAFEPATH", "1");
    command
}
