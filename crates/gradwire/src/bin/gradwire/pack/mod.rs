//! `gradwire pack`.

mod encoder;
mod feedback;
mod losses;
mod uncarried;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::ArgPredicate;
use gradwire::quantize::Codec;

use crate::device::{DeviceArg, Engine};
use crate::distortion::Distortion;
use crate::files::packed::{Manifest, Packing, refuse_packed};
use crate::files::{Format, TensorFile};
use crate::output::{Output, Target, commit};
use crate::rewrite::Rewrite;
use crate::{lossless, terminal};
use encoder::Encoder;
use feedback::ResidualPlan;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Every codec but lossless and exact loses bits. They are made for gradients, such as rot4 at an eighth
of f32's size, and harm a model's weights. A tensor that the codec cannot carry is stored exactly.")]
pub(crate) struct Args {
    /// A safetensors or .npy file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The packed file to write, which is a safetensors file
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// lossless, exact; rot1 to rot6, rot8; cntk1, cntk1-mean, cntk2, cntk4, cntk8, cntk16, cntk32 or cntk64
    #[arg(long, value_name = "C", default_value = "lossless")]
    #[arg(default_value_if("residual", ArgPredicate::IsPresent, "exact"))]
    codec: Packing,
    /// An earlier version of the input, which unpack will need too. Only the changes are stored
    #[arg(long, value_name = "OLD")]
    base: Option<PathBuf>,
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
    refuse_packed(&input).with_context(|| format!("cannot pack {:?}", args.input))?;
    let target = Target::new(&args.output)?;
    target.keep_apart(&args.input, "the input and the output")?;
    match args.codec {
        Packing::Lossless => without_loss(args, &input, target),
        Packing::Fixed(codec) => with_fixed_sizes(args, codec, &input, target),
    }
}

fn without_loss(args: &Args, input: &TensorFile, target: Target) -> Result<()> {
    ensure!(
        args.residual.is_none(),
        "the lossless codec loses nothing, so it takes no --residual"
    );
    if let Some(base) = &args.base {
        target.keep_apart(base, "the base and the output")?;
    }
    let base = args.base.as_deref().map(lossless::open_base).transpose()?;
    let (manifest, engine) = (
        Manifest::new(input, args.codec, args.seed.unwrap_or(0)),
        args.device.open()?,
    );
    let size = lossless::pack(&engine, input, base.as_ref(), manifest, target);
    tell(
        args,
        input,
        size.with_context(|| format!("cannot pack {:?}", args.input))?,
        &engine,
    );
    terminal::say("every value is kept");
    Ok(())
}

fn with_fixed_sizes(args: &Args, codec: Codec, input: &TensorFile, target: Target) -> Result<()> {
    ensure!(
        args.base.is_none(),
        "only the lossless codec takes a --base, not {codec}"
    );
    let cannot_pack = || format!("cannot pack {:?}", args.input);
    let mut manifest = Manifest::new(input, args.codec, args.seed.map_or_else(fresh_seed, Ok)?);
    let residual = args
        .residual
        .as_deref()
        .map(|path| ResidualPlan::new(path, args, input));
    let residual = residual.transpose()?;

    let engine = args.device.open()?;
    let uncarried = uncarried::find(input, codec).with_context(cannot_pack)?;
    (manifest.unchanged).extend(uncarried.iter().map(|&name| name.to_owned()));
    let stored = manifest.stored_tensors().with_context(cannot_pack)?;
    let output = Output::create(
        target,
        Format::Safetensors,
        stored,
        Some(&manifest.to_metadata()?),
    )?;
    let size = output.size();
    let rewrite = Rewrite::new("packing", input, output);
    let feedback = residual.map(ResidualPlan::start).transpose()?;
    let mut encoder = Encoder::new(&engine, codec, manifest.seed, feedback);
    let mut distortion = Distortion::default();
    for (name, tensor) in &input.tensors {
        let (own_codec, layout) = match manifest.coding(name)? {
            // A residual is added to a tensor that is stored exactly too.
            None if args.residual.is_some() => (Codec::Exact, tensor.layout(Codec::Exact)?),
            layout => (codec, layout),
        };
        encoder.codec = own_codec;
        let checksum = rewrite.tensor(&mut encoder, name, tensor, layout);
        let checksum = checksum.with_context(|| format!("{} at tensor {name:?}", cannot_pack()))?;
        manifest.checksums.insert(name.clone(), checksum);
        if let Some(lost) = encoder.lost.take().filter(|_| own_codec == codec) {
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

    tell(args, input, size, &engine);
    losses::lines(codec, &distortion, &uncarried)
        .iter()
        .for_each(terminal::say);
    Ok(())
}

fn tell(args: &Args, input: &TensorFile, size: u64, engine: &Engine) {
    terminal::say(format_args!(
        "packed {} with {}, from {} to {}, on {engine}",
        terminal::counted(input.tensors.len(), "tensor"),
        args.codec,
        ByteSize(input.data_size()).display().si(),
        ByteSize(size).display().si(),
    ));
}

fn fresh_seed() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("cannot draw a seed: {error}; give --seed"))
}
