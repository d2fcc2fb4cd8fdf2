//! A module as it is linked from compute capability 8.0 on. `cargo xtask ptx` includes this file,
//! so that it checks the same text as a GPU gets.

/// Uncovers the instructions that need that capability; see `ON_AMPERE` in common.cuh.
pub(super) fn for_ampere(ptx: &str) -> String {
    ptx.replacen(".target sm_70", ".target sm_80", 1)
        .replace("//sm_80 ", "")
}
