//! `gradwire pack`.

mod feedback;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use bytesize::ByteSize;
use gradwire::quantize::{Codec, Element, ElementType, Encode, Layout};

use crate::device::{DeviceArg, Engine};
use crate::files::packed::{Manifest, refuse_packed};
use crate::files::{Checksum, Format, Hasher, Tensor, TensorFile};
use crate::output::{Output, Target, commit};
use crate::pieces::{Buffer, pieces};
use crate::rewrite::{Coder, Ends, Rewrite};
use crate::terminal;
use feedback::{Feedback, ResidualPlan};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A safetensors or .npy file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The packed file to write, which is a safetensors file
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// rot1, rot2, rot4, rot8; cntk1, cntk1-mean, cntk2, cntk4, cntk8, cntk16, cntk32, cntk64; or exact
    #[arg(long, value_name = "C", default_value_t)]
    codec: Codec,
    #[command(flatten)]
    device: DeviceArg,
    /// Makes the output repeatable. Errors average out only over different seeds [default: a fresh one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Error feedback: adds this file to the input if it exists, then replaces it with what was lost
    #[arg(long, value_name = "FILE")]
    residual: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let input = TensorFile::open(&args.input)?;
    let cannot_pack = || format!("cannot pack {:?}", args.input);
    refuse_packed(&input).with_context(cannot_pack)?;
    let mut manifest = Manifest::new(&input, args.codec, args.seed.map_or_else(fresh_seed, Ok)?);
    let stored = manifest.stored_tensors().with_context(cannot_pack)?;
    let target = Target::new(&args.output)?;
    target.keep_apart(&args.input, "the input and the output")?;
    let residual = args
        .residual
        .as_deref()
        .map(|path| ResidualPlan::new(path, args, &input));
    let residual = residual.transpose()?;

    let engine = args.device.open()?;
    let output = Output::create(
        target,
        Format::Safetensors,
        stored,
        Some(&manifest.to_metadata()?),
    )?;
    let size = output.size();
    let rewrite = Rewrite::new("packing", &input, output, args.codec);
    let mut encoder = Encoder {
        engine: &engine,
        codec: args.codec,
        seed: manifest.seed,
        feedback: residual.map(ResidualPlan::start).transpose()?,
        buffers: Default::default(),
    };
    for (name, tensor) in &input.tensors {
        let checksum = rewrite.tensor(&mut encoder, name, tensor);
        let checksum = checksum.with_context(|| format!("{} at tensor {name:?}", cannot_pack()))?;
        manifest.checksums.insert(name.clone(), checksum);
    }
    let output = rewrite
        .into_output()
        .finish(Some(&manifest.to_metadata()?))?;
    commit(output, encoder.feedback.map(Feedback::finish).transpose()?)?;

    terminal::say(format_args!(
        "packed {} with {}, from {} to {}, on {engine}",
        terminal::counted(input.tensors.len(), "tensor"),
        args.codec,
        ByteSize(input.data_size()).display().si(),
        ByteSize(size).display().si(),
    ));
    Ok(())
}

fn fresh_seed() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("cannot draw a seed: {error}; give --seed"))
}

/// The rotated codecs compute in f32, where such a value would turn its block into NaN.
fn check_range(values: &[f64], codec: Codec) -> Result<()> {
    let overflows = |value: &&f64| value.is_finite() && (**value as f32).is_infinite();
    if let Some(value) = values.iter().find(overflows) {
        bail!("{value:e} is too large for {codec}, which computes in f32; CNTK's codecs take f64");
    }
    Ok(())
}

struct Encoder<'a> {
    engine: &'a Engine,
    codec: Codec,
    seed: u64,
    feedback: Option<Feedback<'a>>,
    buffers: [Buffer; 3],
}

impl Coder for Encoder<'_> {
    fn code<T: Element>(
        &mut self,
        ends: &Ends<'_>,
        tensor: &Tensor,
        layout: &Layout,
    ) -> Result<Checksum> {
        let [values, residual, packed] = &mut self.buffers;
        let mut hasher = Hasher::default();
        for piece in pieces(tensor, layout) {
            let piece = piece?;
            let values = values.take::<T>(piece.layout.len())?;
            let packed = packed.take(piece.layout.packed_len())?;
            ends.read(piece.start * size_of::<T>(), cast_slice_mut(values))?;
            if T::TYPE == ElementType::F64 && self.codec.is_rotated() {
                check_range(cast_slice(values), self.codec)?;
            }
            let how = Encode::new(&piece.layout).seed(self.seed);
            if let Some(feedback) = &mut self.feedback {
                let residual = residual.take::<T::Wide>(values.len())?;
                let at = piece.start * size_of::<T::Wide>();
                feedback.read(ends.name, at, cast_slice_mut(residual))?;
                self.engine.encode(how, values, Some(residual), packed)?;
                feedback.write(ends.name, at, cast_slice(residual))?;
            } else {
                self.engine.encode(how, values, None, packed)?;
            }
            hasher.update(packed);
            ends.write(piece.packed_start, packed)?;
        }
        if let Some(feedback) = &mut self.feedback {
            feedback.end_tensor(ends.name)?;
        }
        Ok(hasher.checksum())
    }
}
