//! Assembles PTX with `ptxas`, to learn each kernel's registers and spills.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_128;

use crate::tools::{PTXAS, Tools};

/// What one function takes. Sizes are in bytes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Usage {
    pub(super) function: String,
    pub(super) registers: u32,
    pub(super) shared: u32,
    pub(super) stack: u32,
    pub(super) spilled: u32,
}

pub(super) struct Assembler {
    ptxas: PathBuf,
    version: String,
    reports: PathBuf,
}

impl Assembler {
    pub(super) fn new(tools: &Tools) -> Result<Self> {
        let (ptxas, reports) = (tools.wheel_path(PTXAS), tools.cache("ptxas"));
        fs::create_dir_all(&reports)?;
        Ok(Self {
            version: crate::output(Command::new(&ptxas).arg("--version"))?,
            ptxas,
            reports,
        })
    }

    /// The report is kept under the hash of its inputs, so unchanged PTX is not assembled again.
    pub(super) fn usage(&self, ptx: &str, arch: &str) -> Result<Vec<Usage>> {
        let hash = xxh3_128([&self.version, ptx].concat().as_bytes());
        let kept = self.reports.join(format!("{hash:032x}-{arch}"));
        if let Ok(report) = fs::read_to_string(&kept) {
            return parse(&report);
        }
        let scratch = tempfile::tempdir()?;
        fs::write(scratch.path().join("module.ptx"), ptx)?;
        let args = ["--verbose", "--gpu-name", arch, "module.ptx"];
        let output = Command::new(&self.ptxas)
            .args(args)
            .current_dir(&scratch)
            .output()?;
        let report = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "ptxas failed for {arch}:\n{report}"
        );
        let mut file = tempfile::NamedTempFile::new_in(&self.reports)?;
        file.write_all(report.as_bytes())?;
        file.persist(kept)?;
        parse(&report)
    }
}

fn parse(report: &str) -> Result<Vec<Usage>> {
    let read = |section: &str| {
        let number_before = |label| {
            section
                .split_once(label)?
                .0
                .split_whitespace()
                .last()?
                .parse()
                .ok()
        };
        Some(Usage {
            function: section.lines().next()?.trim().to_owned(),
            // Only kernels have these two.
            registers: number_before(" registers").unwrap_or(0),
            shared: number_before(" bytes smem").unwrap_or(0),
            stack: number_before(" bytes stack frame")?,
            spilled: number_before(" bytes spill stores")?,
        })
    };
    let sections = report.split("Function properties for ").skip(1);
    sections
        .map(read)
        .collect::<Option<_>>()
        .with_context(|| format!("cannot read the report of ptxas:\n{report}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_each_function_its_own_figures() {
        let report = "\
ptxas info    : Compiling entry function 'a' for 'sm_70'
ptxas info    : Function properties for a
    24 bytes stack frame, 20 bytes spill stores, 28 bytes spill loads
ptxas info    : Used 32 registers, 368 bytes cmem[0]
ptxas info    : Compiling entry function 'b' for 'sm_70'
ptxas info    : Function properties for b
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 8 registers, 128 bytes smem, 360 bytes cmem[0]
";
        let a = Usage {
            function: "a".into(),
            registers: 32,
            shared: 0,
            stack: 24,
            spilled: 20,
        };
        let b = Usage {
            function: "b".into(),
            registers: 8,
            shared: 128,
            ..Usage::default()
        };
        assert_eq!(parse(report).unwrap(), [a, b]);
        assert!(parse("Function properties for a\n  in some new format").is_err());
    }
}
