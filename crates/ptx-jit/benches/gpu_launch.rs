//! The host's cost of a checked launch, against cudarc's unchecked launch of the same kernel.

use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::PushKernelArg;
use cudarc::nvrtc::Ptx;
use gpu_device::{CudaStream, Device, DevicePtr};
use ptx_jit::{LaunchConfig, Module, args};

const PTX: &str = include_str!("../tests/data/nvcc12.ptx");
/// Few enough that the driver's queue never fills, which would time the GPU instead.
const BATCH: u32 = 200;
const ROUNDS: usize = 301;
const CONFIG: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

fn microseconds(stream: &CudaStream, launch: &mut impl FnMut() -> Result<()>) -> Result<f64> {
    stream.synchronize()?;
    let start = Instant::now();
    (0..BATCH).try_for_each(|_| launch())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(BATCH))
}

/// Alternates the two, so that drift in the clocks hits both.
fn compare(
    name: &str,
    stream: &CudaStream,
    mut checked: impl FnMut() -> Result<()>,
    mut unchecked: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        times[0].push(microseconds(stream, &mut checked)?);
        times[1].push(microseconds(stream, &mut unchecked)?);
    }
    let [ours, theirs] =
        times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    println!("{name:24} {ours:11.3} {theirs:10.3} {:6.2}", ours / theirs);
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let stream = device.stream()?;
    let ours = Module::from_ptx(device.context(), PTX)?;
    let theirs = device.context().load_module(Ptx::from_src(PTX))?;
    let (count, scalars) = (ours.kernel("count")?, ours.kernel("scalars")?);
    let (their_count, their_scalars) = (
        theirs.load_function("count")?,
        theirs.load_function("scalars")?,
    );
    let (mut our_sum, mut their_sum) =
        (stream.alloc_zeros::<f64>(1)?, stream.alloc_zeros::<f64>(1)?);
    let (our_address, their_address) = (
        our_sum.device_ptr(&stream).0,
        their_sum.device_ptr(&stream).0,
    );

    println!("{}", device.context().name()?);
    println!(
        "{:24} {:>11} {:>10} {:>6}",
        "arguments", "ptx-jit, us", "cudarc, us", "ratio"
    );
    // SAFETY: `count` touches its own counter, and `scalars` writes the one double that it is given.
    unsafe {
        compare(
            "none",
            &stream,
            || Ok(count.launch(&stream, CONFIG, args![])?),
            || {
                Ok(stream
                    .launch_builder(&their_count)
                    .launch(CONFIG)
                    .map(drop)?)
            },
        )?;
        macro_rules! with_scalars {
            ($name:literal, $ours:expr, $theirs:expr) => {
                compare(
                    $name,
                    &stream,
                    || {
                        Ok(scalars.launch(
                            &stream,
                            CONFIG,
                            args![$ours, true, 2_i8, 3_i16, 4, 5_u64, 6.0_f32, 7.0],
                        )?)
                    },
                    || {
                        let mut call = stream.launch_builder(&their_scalars);
                        call.arg($theirs)
                            .arg(&true)
                            .arg(&2_i8)
                            .arg(&3_i16)
                            .arg(&4_i32)
                            .arg(&5_u64);
                        Ok(call.arg(&6.0_f32).arg(&7.0_f64).launch(CONFIG).map(drop)?)
                    },
                )
            };
        }
        with_scalars!("an address, 7 scalars", our_address, &their_address)?;
        with_scalars!("a slice, 7 scalars", &mut our_sum, &mut their_sum)?;
    }
    ensure!(
        stream.clone_dtoh(&our_sum)? == [28.0] && stream.clone_dtoh(&their_sum)? == [28.0],
        "a sum is wrong"
    );
    let launches = ours.global("launches")?.read::<u32>(&stream)?;
    ensure!(
        launches == [BATCH * ROUNDS as u32],
        "{launches:?} launches ran"
    );
    Ok(())
}
