//! The host's cost of allocating, profiling and reading pinned memory, each beside its peer.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use gpu_device::cudarc::driver::result;
use gpu_device::{Device, PinnedBuffer};

const BYTES: usize = 64 << 20;

/// The median of nine rounds after one to warm up, in nanoseconds a call.
fn nanoseconds(calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = || -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(calls))
    };
    round()?;
    let mut rounds = (0..9).map(|_| round()).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[4])
}

fn row(name: &str, ours: f64, peer_name: &str, peer: f64) {
    println!(
        "{name:<40} {ours:>12.1} {peer:>12.1} {:>9.2}  {peer_name}",
        peer / ours
    );
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    device.check_health()?;
    println!("{}", device.info());
    println!(
        "{:<40} {:>12} {:>12} {:>9}  peer",
        "", "ns", "peer's ns", "speed-up"
    );
    allocation(&device)?;
    profiling(&device)?;
    pinned_reads(&device)
}

fn allocation(device: &Device) -> Result<()> {
    let (allocator, stream) = (device.allocator(), device.stream()?);
    ensure!(allocator.copy_of(&stream, &vec![3u8; BYTES])?.to_vec()? == vec![3; BYTES]);
    for (name, waits) in [
        ("allocate and free 64 MiB", false),
        ("the same, then wait for the stream", true),
    ] {
        let finish = || Ok(if waits { stream.synchronize() } else { Ok(()) }?);
        let ours = nanoseconds(1000, || {
            // SAFETY: the memory is never read.
            unsafe { allocator.uninit::<u8>(&stream, BYTES) }?;
            finish()
        })?;
        let plain = nanoseconds(20, || {
            // SAFETY: as above.
            unsafe { result::free_sync(result::malloc_sync(BYTES)?) }?;
            finish()
        })?;
        let cudarc = nanoseconds(20, || {
            // SAFETY: as above.
            unsafe { stream.alloc::<u8>(BYTES) }?;
            finish()
        })?;
        row(name, ours, "cuMemAlloc and cuMemFree", plain);
        row("", ours, "cudarc's CudaStream::alloc", cudarc);
    }
    Ok(())
}

fn profiling(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let scope = || {
        let _scope = black_box(device).profiler().scope("scope", &stream);
        Ok(())
    };
    let nothing = nanoseconds(10_000_000, || {
        black_box(device);
        Ok(())
    })?;
    row(
        "a scope, profiler off",
        nanoseconds(10_000_000, scope)?,
        "an empty loop",
        nothing,
    );
    device.profiler().set_enabled(true);
    let on = nanoseconds(1000, scope)?;
    ensure!(device.profiler().report()?.entries()[0].calls() == 10_000);
    row("a scope, profiler on", on, "an empty loop", nothing);
    Ok(())
}

fn pinned_reads(device: &Device) -> Result<()> {
    const WORDS: usize = 1 << 18;
    let ours = PinnedBuffer::from_slice(device.context(), &vec![1u32; WORDS])?;
    // SAFETY: it is filled before it is read.
    let mut theirs = unsafe { device.context().alloc_pinned::<u32>(WORDS) }?;
    theirs.as_mut_slice()?.fill(1);
    let [ours, theirs] = [ours.as_slice()?, theirs.as_slice()?].map(|words| {
        nanoseconds(2, || {
            ensure!(black_box(words).iter().sum::<u32>() as usize == WORDS);
            Ok(())
        })
    });
    row(
        "sum 1 MiB of pinned memory on the CPU",
        ours?,
        "cudarc's alloc_pinned",
        theirs?,
    );
    Ok(())
}
