//! The first line of a PTX file, whose hash lets an unchanged module go without being compiled.

use std::fs;

use anyhow::{Context, Result};
use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3;

use super::sources::Module;
use super::{COMPILER_OPTIONS, NEWEST, OLDEST};

const PINS: &str = include_str!("../../requirements/ptx.txt");

/// A module that spills gets no hash, so that every check compiles it and fails again.
pub(super) fn with_header(module: &Module, ptx: &str, spills: bool) -> Result<String> {
    let stamp = if spills {
        "It spills".to_owned()
    } else {
        format!("Hash {:016x}", hash(module, ptx)?)
    };
    let source = module.source.display();
    Ok(format!(
        "// Made from {source} by `cargo xtask ptx`. {stamp}.\n{ptx}\n"
    ))
}

/// Whether neither the module's file nor anything that it is made from has changed.
pub(super) fn is_current(module: &Module) -> bool {
    let file = fs::read_to_string(&module.output).unwrap_or_default();
    let (_, ptx) = file.split_once('\n').unwrap_or_default();
    with_header(module, ptx.trim_end(), false).is_ok_and(|fresh| fresh.lines().eq(file.lines()))
}

/// Covers the compiler, its options, the source, every header beside it, and the PTX itself.
fn hash(module: &Module, ptx: &str) -> Result<u64> {
    let settings = (COMPILER_OPTIONS, OLDEST, NEWEST, &module.defines);
    let mut texts = vec![format!("{settings:?}"), PINS.to_owned(), ptx.to_owned()];
    let folder = module.source.parent().context("a source has no folder")?;
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        let is_other_source = path.extension() == Some("cu".as_ref()) && path != module.source;
        if path.is_file() && !is_other_source {
            texts.push(fs::read_to_string(path)?);
        }
    }
    let mut hash = Xxh3::new();
    // Line by line, since git may give a checkout other line endings.
    for line in texts.iter().flat_map(|text| text.lines()) {
        hash.update(line.as_bytes());
        hash.update(b"\n");
    }
    Ok(hash.digest())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_the_source_a_header_or_the_ptx_makes_a_module_stale() {
        for changed in [
            "kernels/a.cu",
            "kernels/common.cuh",
            "a.ptx",
            "kernels/b.cu",
        ] {
            let folder = tempfile::tempdir().unwrap();
            let path = |name| folder.path().join(name);
            fs::create_dir(path("kernels")).unwrap();
            for name in ["kernels/a.cu", "kernels/b.cu", "kernels/common.cuh"] {
                fs::write(path(name), "int x;\n").unwrap();
            }
            let module = Module {
                source: path("kernels/a.cu"),
                defines: Vec::new(),
                output: path("a.ptx"),
            };
            for spills in [true, false] {
                fs::write(path("a.ptx"), with_header(&module, "ret;", spills).unwrap()).unwrap();
                assert_eq!(is_current(&module), !spills);
            }
            let text = fs::read_to_string(path(changed)).unwrap();
            fs::write(path(changed), text + "exit;\n").unwrap();
            assert_eq!(is_current(&module), changed == "kernels/b.cu", "{changed}");
        }
    }
}
