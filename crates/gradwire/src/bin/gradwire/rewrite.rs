//! What `pack` and `unpack` share: each tensor of one file is coded or copied into another.

use anyhow::Result;
use gradwire::quantize::Layout;
use indicatif::ProgressBar;

use crate::distortion::Measurable;
use crate::element::with_element;
use crate::files::{Checksum, Hasher, Tensor, TensorFile};
use crate::output::Output;
use crate::pieces::{Buffer, byte_pieces};
use crate::terminal;

/// Encodes or decodes a tensor, and gives the checksum of its packed bytes.
pub(crate) trait Coder {
    fn code<T: Measurable>(
        &mut self,
        ends: &Ends<'_>,
        tensor: &Tensor,
        layout: &Layout,
    ) -> Result<Checksum>;
}

pub(crate) struct Rewrite<'a> {
    input: &'a TensorFile,
    output: Output,
    progress: ProgressBar,
}

impl<'a> Rewrite<'a> {
    pub(crate) fn new(activity: &'static str, input: &'a TensorFile, output: Output) -> Self {
        let progress = terminal::progress(activity, input.data_size());
        Self {
            input,
            output,
            progress,
        }
    }

    /// Writes one tensor, given as it is unpacked, and returns the checksum of its packed bytes.
    /// A tensor without a `layout` is copied.
    pub(crate) fn tensor(
        &self,
        coder: &mut impl Coder,
        name: &str,
        tensor: &Tensor,
        layout: Option<Layout>,
    ) -> Result<Checksum> {
        let ends = self.ends(name);
        match tensor.element().zip(layout) {
            Some((element, layout)) => {
                with_element!(element, T => coder.code::<T>(&ends, tensor, &layout))
            }
            None => pass_through(&ends, tensor),
        }
    }

    pub(crate) fn ends(&'a self, name: &'a str) -> Ends<'a> {
        let rewrite = self;
        Ends { rewrite, name }
    }

    /// See [`Output::shorten`].
    pub(crate) fn shorten(&mut self, name: &str, len: usize) -> Result<()> {
        self.output.shorten(name, len)
    }

    pub(crate) fn into_output(self) -> Output {
        self.output
    }
}

/// The tensors of one name in the input and in the output. Positions are in bytes.
pub(crate) struct Ends<'a> {
    rewrite: &'a Rewrite<'a>,
    pub(crate) name: &'a str,
}

impl Ends<'_> {
    /// The bytes of the tensor in the input.
    pub(crate) fn input_len(&self) -> usize {
        self.rewrite.input.tensors[self.name].size()
    }

    pub(crate) fn read(&self, at: usize, bytes: &mut [u8]) -> Result<()> {
        let Rewrite {
            input, progress, ..
        } = self.rewrite;
        progress.inc(bytes.len() as u64);
        input.read(&input.tensors[self.name], at, bytes)
    }

    pub(crate) fn write(&self, at: usize, bytes: &[u8]) -> Result<()> {
        self.rewrite.output.write(self.name, at, bytes)
    }
}

fn pass_through(ends: &Ends<'_>, tensor: &Tensor) -> Result<Checksum> {
    let (mut buffer, mut hasher) = (Buffer::default(), Hasher::default());
    for range in byte_pieces(tensor) {
        let bytes = buffer.take(range.len())?;
        ends.read(range.start, bytes)?;
        hasher.update(bytes);
        ends.write(range.start, bytes)?;
    }
    Ok(hasher.checksum())
}
