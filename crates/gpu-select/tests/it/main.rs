//! The command and the library, in real processes, on doubles of NVIDIA's libraries.
#![cfg(target_os = "linux")]

mod choosing;
mod command;
mod interface;
mod library;
mod locks;
mod queue;
mod released;
mod shares;
mod stress;
#[path = "../support/mod.rs"]
mod support;
mod survey;
mod survival;
mod sweeps;
mod untrusted;
mod visible;

/// The exit statuses of `gpu-select run`.
const BUSY: i32 = 75;
const NEVER: i32 = 69;
const BROKEN: i32 = 125;
const MISUSE: i32 = 2;

/// This test again, in a process of `machine`, where [`inside_machine`] holds.
fn this_test(machine: &support::Machine) -> std::process::Command {
    let mut command = machine.command(std::env::current_exe().unwrap());
    command.args([
        "--exact",
        "--nocapture",
        std::thread::current().name().unwrap(),
    ]);
    command
}

/// The folder of the made-up machine that this process runs in.
fn inside_machine() -> Option<std::path::PathBuf> {
    std::env::var_os("FAKE_MACHINE").map(Into::into)
}
