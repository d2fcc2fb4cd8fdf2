//! The time from CUDA C++ to a loaded kernel: compiled, from the cache, and from CuPy's cache.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use gpu_device::Device;
use ptx_jit::{Arg, Cache, Compiler, LaunchConfig, Program, args};

const KERNELS: &str = include_str!("../tests/data/kernels.cu");
const SOURCES: usize = 5;

/// The median over `rounds` passes through the sources.
fn milliseconds(
    device: &Device,
    compiler: &Compiler,
    sources: &[String],
    rounds: usize,
) -> Result<f64> {
    let toolkit = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let (mut times, mut kept) = (Vec::new(), Vec::new());
    for source in sources.iter().cycle().take(rounds * sources.len()) {
        let start = Instant::now();
        let program = Program::new(source).include_path(toolkit.join("include"));
        kept.push(
            compiler
                .load(device.context(), &program)?
                .kernel("scalars")?,
        );
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let stream = device.stream()?;
    for kernel in kept {
        let mut sum = [0.0_f64];
        let config = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (1, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the kernel writes one double.
        unsafe {
            kernel.launch(
                &stream,
                config,
                args![
                    Arg::output(&mut sum),
                    true,
                    2_i8,
                    3_i16,
                    4,
                    5_u64,
                    6.0_f32,
                    7.0
                ],
            )
        }?;
        ensure!(sum == [28.0], "the kernel gave {sum:?}");
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn cupy_milliseconds(sources: &[String]) -> Result<f64> {
    let cache = tempfile::tempdir()?;
    let output = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()))
        .args(["-c", include_str!("cupy_cache.py")])
        .args(sources)
        .env("CUPY_CACHE_DIR", cache.path())
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        output.status.success(),
        "CuPy could not be timed: PYTHON must name an interpreter that has it"
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

fn main() -> Result<()> {
    let (device, cache) = (Device::open(0)?, tempfile::tempdir()?);
    let compiler = Compiler::find()?.with_cache(Cache::new(cache.path()));
    // NVRTC 13 and the driver have caches of their own, which a source never seen before misses.
    let stamp = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();

    println!("{}, NVRTC {}", device.context().name()?, compiler.version());
    println!(
        "{:18} {:>11} {:>8} {:>9} {:>13} {:>11}",
        "source", "compile, ms", "hit, ms", "speed-up", "CuPy hit, ms", "hit / CuPy"
    );
    for (name, header) in [
        ("7 kernels", ""),
        ("with cuda_fp16.h", "#include <cuda_fp16.h>\n"),
    ] {
        let source = |index| {
            format!(
                "{header}{KERNELS}\n__device__ int unique_{stamp}_{index}_{};",
                header.len()
            )
        };
        let sources: Vec<_> = (0..SOURCES).map(source).collect();
        let miss = milliseconds(&device, &compiler, &sources, 1)?;
        let hit = milliseconds(&device, &compiler, &sources, 5)?;
        print!("{name:18} {miss:11.1} {hit:8.3} {:9.0}", miss / hit);
        let cupy = cupy_milliseconds(&sources).inspect_err(|_| println!())?;
        println!(" {cupy:13.3} {:11.2}", hit / cupy);
    }
    Ok(())
}
