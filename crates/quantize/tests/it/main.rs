//! Tests that need no GPU.

#[path = "../common/mod.rs"]
mod common;
mod layout;
mod lossless;
mod pipeline;
mod quality;
#[cfg(target_os = "linux")]
mod recorded;
mod threads;

use common::path::{Engine, Path};
use quantize::{Cpu, InstructionSet};

fn paths() -> Vec<Path> {
    let cpus = InstructionSet::available()
        .map(|set| Engine::Cpu(Cpu::new().with_instruction_set(set).unwrap()));
    cpus.chain([Engine::Reference]).map(Path::from).collect()
}

common::conformance!(paths);
