//! Tests of the facade and the command that need no GPU.

mod bad_input;
mod compare;
mod devices;
mod npy;
mod pack;
mod residual;
#[path = "../support/mod.rs"]
mod support;
mod survival;

use support::Sandbox;

/// With no GPU in sight, whatever the machine has.
fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::of(env!("CARGO_BIN_EXE_gradwire"));
    sandbox.set("CUDA_VISIBLE_DEVICES", "");
    sandbox
}

/// After a change that is meant, run this with `INSTA_UPDATE=always`.
#[test]
fn the_help_is_as_released() {
    let sandbox = sandbox();
    let overview = sandbox.run("--help");
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1);
    let commands = listed
        .map_while(|line| line.split_whitespace().next())
        .filter(|&name| name != "help");
    let pages: String = commands
        .map(|name| format!("\n---\n{}", sandbox.run(&format!("{name} --help"))))
        .collect();
    insta::assert_snapshot!("help", format!("{overview}{pages}"));
}
