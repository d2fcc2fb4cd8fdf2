//! `gradwire unpack`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use gradwire::quantize::{Decode, Layout};

use crate::device::{DeviceArg, Engine};
use crate::distortion::Measurable;
use crate::files::packed::{Manifest, Packing};
use crate::files::{Checksum, Format, Hasher, Tensor, TensorFile};
use crate::output::{Output, Target, commit};
use crate::pieces::{Buffer, pieces};
use crate::rewrite::{Coder, Ends, Rewrite};
use crate::{lossless, terminal};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A file that `gradwire pack` wrote
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write: .safetensors or .npy by its name, or else of the kind that was packed
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The file that `pack` was given as its base. It may be OUT too
    #[arg(long, value_name = "OLD")]
    base: Option<PathBuf>,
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
    let base = args.base.as_deref().map(lossless::open_base).transpose()?;
    lossless::check_base(&manifest, base.as_ref()).with_context(cannot_unpack)?;

    let engine = args.device.open()?;
    let output = Output::create(target, format, manifest.tensors.clone(), metadata)?;
    let size = output.size();
    let rewrite = Rewrite::new("unpacking", &input, output);
    let mut decoder = Decoder {
        engine: &engine,
        seed: manifest.seed,
        buffers: Default::default(),
    };
    for (name, tensor) in &manifest.tensors {
        let read = if manifest.codec == Packing::Lossless {
            let base = base.as_ref().filter(|_| manifest.bases.contains_key(name));
            lossless::unpack_tensor(&engine, &rewrite.ends(name), tensor, base)
        } else {
            rewrite.tensor(&mut decoder, name, tensor, manifest.coding(name)?)
        };
        read.and_then(|checksum| checksum.verify(manifest.checksums[name]))
            .with_context(|| format!("{} at tensor {name:?}", cannot_unpack()))?;
    }
    commit(rewrite.into_output().finish(metadata)?, None)?;

    terminal::say(format_args!(
        "unpacked {} from {}, to {}, on {engine}",
        terminal::counted(manifest.tensors.len(), "tensor"),
        manifest.codec,
        ByteSize(size).display().si(),
    ));
    Ok(())
}

struct Decoder<'a> {
    engine: &'a Engine,
    seed: u64,
    buffers: [Buffer; 2],
}

impl Coder for Decoder<'_> {
    fn code<T: Measurable>(
        &mut self,
        ends: &Ends<'_>,
        tensor: &Tensor,
        layout: &Layout,
    ) -> Result<Checksum> {
        let [packed, values] = &mut self.buffers;
        let mut hasher = Hasher::default();
        for piece in pieces(tensor, layout) {
            let piece = piece?;
            let packed = packed.take(piece.layout.packed_len())?;
            let values = values.take::<T>(piece.layout.len())?;
            ends.read(piece.packed_start, packed)?;
            hasher.update(packed);
            self.engine
                .decode(Decode::new(&piece.layout).seed(self.seed), packed, values)?;
            ends.write(piece.start * size_of::<T>(), bytemuck::cast_slice(values))?;
        }
        Ok(hasher.checksum())
    }
}
