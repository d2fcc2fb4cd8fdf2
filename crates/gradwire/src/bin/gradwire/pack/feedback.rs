//! The `--residual` option.

use std::path::Path;

use anyhow::{Context, Result};

use super::Args;
use crate::files::residual::{self, Checksums};
use crate::files::{Format, Hasher, TensorFile, Tensors};
use crate::output::{Draft, Output, Target, commit};
use crate::terminal;

/// A residual that is known to fit the input.
pub(super) struct ResidualPlan<'a> {
    target: Target,
    tensors: Tensors,
    old: Option<OldResidual<'a>>,
}

struct OldResidual<'a> {
    path: &'a Path,
    file: TensorFile,
    checksums: Checksums,
}

impl<'a> ResidualPlan<'a> {
    pub(super) fn new(path: &'a Path, args: &Args, input: &TensorFile) -> Result<Self> {
        let target = Target::new(path)?;
        target.keep_apart(&args.input, "the input and the residual")?;
        target.keep_apart(&args.output, "the output and the residual")?;
        let tensors = residual::tensors_for(&input.tensors)?;
        let old = target.exists().then(|| -> Result<_> {
            let file = TensorFile::open(path)?;
            let checksums = residual::check(&file, &tensors).with_context(|| cannot_use(path))?;
            Ok(OldResidual {
                path,
                file,
                checksums,
            })
        });
        Ok(Self {
            target,
            old: old.transpose()?,
            tensors,
        })
    }

    pub(super) fn start(self) -> Result<Feedback<'a>> {
        let checksums = Checksums::new();
        let metadata = residual::metadata(&self.tensors, &checksums)?;
        Ok(Feedback {
            new: Output::create(
                self.target,
                Format::Safetensors,
                self.tensors.clone(),
                Some(&metadata),
            )?,
            old: self.old,
            tensors: self.tensors,
            checksums,
            hashers: Default::default(),
        })
    }
}

fn cannot_use(residual: &Path) -> String {
    format!("cannot use the residual {residual:?}")
}

/// Reads the old residual and writes the new one, a tensor at a time and each in order.
pub(super) struct Feedback<'a> {
    old: Option<OldResidual<'a>>,
    new: Output,
    tensors: Tensors,
    checksums: Checksums,
    /// The hashes of the current tensor in the old residual and in the new one.
    hashers: (Hasher, Hasher),
}

impl Feedback<'_> {
    pub(super) fn read(&mut self, name: &str, at: usize, bytes: &mut [u8]) -> Result<()> {
        let Some(old) = &self.old else {
            bytes.fill(0);
            return Ok(());
        };
        old.file
            .read(&old.file.tensors[name], at, bytes)
            .with_context(|| cannot_use(old.path))?;
        self.hashers.0.update(bytes);
        Ok(())
    }

    pub(super) fn write(&mut self, name: &str, at: usize, bytes: &[u8]) -> Result<()> {
        self.hashers.1.update(bytes);
        self.new.write(name, at, bytes)
    }

    pub(super) fn end_tensor(&mut self, name: &str) -> Result<()> {
        let (read, written) = std::mem::take(&mut self.hashers);
        self.checksums.insert(name.to_owned(), written.checksum());
        if let Some(old) = &self.old
            && let Some(&expected) = old.checksums.get(name)
        {
            read.checksum()
                .verify(expected)
                .with_context(|| cannot_use(old.path))?;
        }
        Ok(())
    }

    /// Replaces the output and the residual. A residual that `pack` did not write may be a
    /// checkpoint that was named by mistake, so it is kept under another name.
    pub(super) fn commit_with(self, output: Draft) -> Result<()> {
        let metadata = residual::metadata(&self.tensors, &self.checksums)?;
        let new = self.new.finish(Some(&metadata))?;
        let Some(old) = self.old.filter(|old| !residual::is_ours(&old.file)) else {
            return commit(output, Some(new));
        };
        let original = new.target().keep_original()?;
        commit(output, Some(new))?;
        terminal::say(format_args!(
            "warning: `gradwire pack` did not write the residual {:?}, and has added it to the \
             input and replaced it; the original is now {:?}",
            old.path,
            original.keep()?
        ));
        Ok(())
    }
}
