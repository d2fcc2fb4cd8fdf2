//! `gradwire pack`.

mod encoder;
mod feedback;
mod losses;
mod uncarried;

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use gradwire::quantize::Codec;

use crate::device::DeviceArg;
use crate::distortion::Distortion;
use crate::files::packed::{Manifest, refuse_packed};
use crate::files::{Format, TensorFile};
use crate::output::{Output, Target, commit};
use crate::rewrite::Rewrite;
use crate::terminal;
use encoder::Encoder;
use feedback::ResidualPlan;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Every codec but exact loses bits. They are made for gradients, such as rot4 at an eighth of f32's
size, and harm a model's weights. A tensor that the codec cannot carry is stored exactly.")]
pub(crate) struct Args {
    /// A safetensors or .npy file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The packed file to write, which is a safetensors file
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// exact; rot1 to rot6, rot8; cntk1, cntk1-mean, cntk2, cntk4, cntk8, cntk16, cntk32 or cntk64
    #[arg(long, value_name = "C", default_value_t = Codec::Exact)]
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
    let target = Target::new(&args.output)?;
    target.keep_apart(&args.input, "the input and the output")?;
    let residual = args
        .residual
        .as_deref()
        .map(|path| ResidualPlan::new(path, args, &input));
    let residual = residual.transpose()?;

    let engine = args.device.open()?;
    let uncarried = uncarried::find(&input, args.codec).with_context(cannot_pack)?;
    (manifest.unchanged).extend(uncarried.iter().map(|&name| name.to_owned()));
    let stored = manifest.stored_tensors().with_context(cannot_pack)?;
    let output = Output::create(
        target,
        Format::Safetensors,
        stored,
        Some(&manifest.to_metadata()?),
    )?;
    let size = output.size();
    let rewrite = Rewrite::new("packing", &input, output);
    let feedback = residual.map(ResidualPlan::start).transpose()?;
    let mut encoder = Encoder::new(&engine, &manifest, feedback);
    let mut distortion = Distortion::default();
    for (name, tensor) in &input.tensors {
        let (codec, layout) = match manifest.coding(name)? {
            // A residual is added to a tensor that is stored exactly too.
            None if args.residual.is_some() => (Codec::Exact, tensor.layout(Codec::Exact)?),
            layout => (args.codec, layout),
        };
        encoder.codec = codec;
        let checksum = rewrite.tensor(&mut encoder, name, tensor, layout);
        let checksum = checksum.with_context(|| format!("{} at tensor {name:?}", cannot_pack()))?;
        manifest.checksums.insert(name.clone(), checksum);
        if let Some(lost) = encoder.lost.take().filter(|_| codec == args.codec) {
            distortion.add(name, lost);
        }
    }
    let output = rewrite
        .into_output()
        .finish(Some(&manifest.to_metadata()?))?;
    match encoder.feedback {
        Some(feedback) => feedback.commit_with(output)?,
        None => commit(output, None)?,
    }

    terminal::say(format_args!(
        "packed {} with {}, from {} to {}, on {engine}",
        terminal::counted(input.tensors.len(), "tensor"),
        args.codec,
        ByteSize(input.data_size()).display().si(),
        ByteSize(size).display().si(),
    ));
    losses::lines(args.codec, &distortion, &uncarried)
        .iter()
        .for_each(terminal::say);
    Ok(())
}

fn fresh_seed() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("cannot draw a seed: {error}; give --seed"))
}
