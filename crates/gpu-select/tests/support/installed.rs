//! Finds the command without a compile-time path, for binaries that run on another machine.

use std::path::Path;
use std::process::Command;

/// `gpu-select` from Cargo's build folder or else from `PATH`, with its own lock folder.
pub(crate) fn gpu_select(locks: &Path) -> Command {
    let this = std::env::current_exe().unwrap();
    let built = this
        .ancestors()
        .nth(2)
        .map(|folder| folder.join("gpu-select"));
    let mut command = Command::new(
        built
            .filter(|path| path.is_file())
            .unwrap_or("gpu-select".into()),
    );
    command.env("GPU_SELECT_LOCK_DIR", locks);
    command
}
