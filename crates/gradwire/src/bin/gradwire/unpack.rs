//! `gradwire unpack`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use gradwire::quantize::{Decode, Element, Layout};
use indicatif::ProgressBar;

use crate::device::{DeviceArg, Engine};
use crate::files::packed::Manifest;
use crate::files::{Format, Hasher, Tensor, TensorFile};
use crate::output::{Output, Target, commit};
use crate::pieces::{Buffer, pass_through, pieces, with_element};
use crate::terminal;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A file that `gradwire pack` wrote
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write: .safetensors or .npy by its name, or else of the kind that was packed
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    device: DeviceArg,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let input = TensorFile::open(&args.input)?;
    let cannot_unpack = || format!("cannot unpack {:?}", args.input);
    let manifest = Manifest::read(&input).with_context(cannot_unpack)?;
    let target = Target::new(&args.output)?;
    target.keep_apart(&args.input, "the input and the output")?;
    let extension = args
        .output
        .extension()
        .and_then(|extension| extension.to_str());
    let format = extension.and_then(Format::named).unwrap_or(manifest.source);
    let metadata = manifest.metadata.as_ref();

    let engine = args.device.open()?;
    let mut unpacker = Unpacker {
        engine: &engine,
        input: &input,
        seed: manifest.seed,
        output: Output::create(target, format, manifest.tensors.clone(), metadata)?,
        buffers: Default::default(),
        progress: terminal::progress("unpacking", input.data_size()),
    };
    for (name, tensor) in &manifest.tensors {
        let read = match tensor.element().zip(tensor.layout(manifest.codec)?) {
            Some((element, layout)) => {
                with_element!(element, T => unpacker.decode::<T>(name, tensor, &layout))
            }
            None => pass_through(&input, name, &unpacker.output, &unpacker.progress),
        };
        read.and_then(|bytes| bytes.verify(manifest.checksums[name]))
            .with_context(|| format!("{} at tensor {name:?}", cannot_unpack()))?;
    }
    let size = unpacker.output.size();
    commit(unpacker.output.finish(metadata)?, None)?;

    drop(unpacker.progress);
    terminal::say(format_args!(
        "unpacked {} from {}, to {}, on {engine}",
        terminal::counted(manifest.tensors.len(), "tensor"),
        manifest.codec,
        ByteSize(size).display().si(),
    ));
    Ok(())
}

struct Unpacker<'a> {
    engine: &'a Engine,
    input: &'a TensorFile,
    seed: u64,
    output: Output,
    buffers: [Buffer; 2],
    progress: ProgressBar,
}

impl Unpacker<'_> {
    /// Returns the hash of the packed bytes.
    fn decode<T: Element>(
        &mut self,
        name: &str,
        tensor: &Tensor,
        layout: &Layout,
    ) -> Result<Hasher> {
        let [packed, values] = &mut self.buffers;
        let mut hasher = Hasher::default();
        for piece in pieces(tensor, layout) {
            let piece = piece?;
            let packed = packed.take(piece.layout.packed_len())?;
            let values = values.take::<T>(piece.layout.len())?;
            self.input
                .read(&self.input.tensors[name], piece.packed_start, packed)?;
            hasher.update(packed);
            self.engine
                .decode(Decode::new(&piece.layout).seed(self.seed), packed, values)?;
            self.output.write(
                name,
                piece.start * size_of::<T>(),
                bytemuck::cast_slice(values),
            )?;
            self.progress.inc(packed.len() as u64);
        }
        Ok(hasher)
    }
}
