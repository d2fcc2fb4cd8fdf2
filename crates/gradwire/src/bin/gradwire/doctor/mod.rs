//! `gradwire doctor`.

mod finding;
mod gpus;

use anyhow::{Result, ensure};
use gradwire::DeviceChoice;
use gradwire::gpu_device::{self, CudaVersion, Library};
use gradwire::gpu_select::{self, Selector};
use gradwire::quantize::Cpu;
use serde_json::json;

use crate::terminal::{self, counted};
use finding::{Finding, Status};

const OLDEST_CUDA: CudaVersion = CudaVersion::new(12, 0);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cpu = Cpu::new();
    let threads = counted(cpu.threads(), "thread");
    let mut findings = vec![
        Finding::ok("CPU", format!("{}, {threads}", cpu.instruction_set())),
        driver(),
    ];
    let locks = lock_folder();
    let can_lock = locks
        .iter()
        .all(|finding| finding.status != Status::Problem);
    findings.extend(gpus::check(can_lock));
    findings.extend(locks);
    findings.extend(
        Library::ALL
            .iter()
            .filter(|&&library| library != Library::Driver)
            .map(|&library| optional(library)),
    );
    let device = DeviceChoice::Auto.open()?;
    findings.push(Finding::ok(
        "--device auto",
        format!("{device}: {}", device.reason()),
    ));

    let problems = findings
        .iter()
        .filter(|finding| finding.status == Status::Problem)
        .count();
    if args.json {
        let report = json!({"version": env!("CARGO_PKG_VERSION"), "problems": problems, "findings": findings});
        terminal::print(format_args!("{report:#}"))?;
    } else {
        terminal::print(terminal::table(
            ["SUBJECT", "STATUS", "DETAIL"],
            3,
            findings.iter().flat_map(Finding::rows),
        ))?;
    }
    ensure!(problems == 0, "found {}", counted(problems, "problem"));
    Ok(())
}

fn driver() -> Finding {
    let trouble =
        |status, detail: String| Finding::new(status, "driver", detail, Library::Driver.remedy());
    match Library::Driver
        .load()
        .and_then(|driver| Ok((driver.path(), gpu_device::driver_version()?)))
    {
        Ok((path, cuda)) if cuda >= OLDEST_CUDA => {
            Finding::ok("driver", format!("for CUDA {cuda}, at {}", path.display()))
        }
        Ok((_, cuda)) => trouble(
            Status::Problem,
            format!("for CUDA {cuda}, and {OLDEST_CUDA} is needed"),
        ),
        Err(gpu_device::Error::LibraryNotFound { rejected, .. }) if rejected.is_empty() => trouble(
            Status::Note,
            "not found, so the codecs run on the CPU".into(),
        ),
        Err(error) => trouble(Status::Problem, error.to_string()),
    }
}

fn optional(library: Library) -> Finding {
    let user = match library {
        Library::Nvrtc => "ptx-jit's compiler",
        Library::Cudnn => "cudnn-tensor",
        Library::Nccl => "the all-reduce over NCCL",
        Library::Nvml => "gpu-select's view of load and processes",
        _ => "its handle in gpu-device",
    };
    let detail = match library.load() {
        Ok(loaded) => return Finding::ok(library, loaded.path().display()),
        Err(gpu_device::Error::LibraryNotFound { rejected, .. }) if rejected.is_empty() => {
            "not found".into()
        }
        Err(gpu_device::Error::LibraryNotFound { rejected, .. }) => {
            format!("rejected {}", rejected.join("; "))
        }
        Err(error) => error.to_string(),
    };
    Finding::new(
        Status::Note,
        library,
        format!("{detail}; only {user} needs it"),
        library.remedy(),
    )
}

fn lock_folder() -> Vec<Finding> {
    const SUBJECT: &str = "lock folder";
    const REMEDY: &str = "give it mode 1777 and room on its disk, or have all users set GPU_SELECT_LOCK_DIR to another folder";
    match Selector::new().check_lock_dir() {
        Ok(folder) if folder.warnings().is_empty() => {
            vec![Finding::ok(SUBJECT, folder.path().display())]
        }
        Ok(folder) => folder
            .warnings()
            .iter()
            .map(|warning| Finding::new(Status::Note, SUBJECT, warning, REMEDY))
            .collect(),
        Err(gpu_select::Error::LockDir { path, cause, .. }) => {
            vec![Finding::new(
                Status::Problem,
                SUBJECT,
                format!("cannot use {path:?}: {cause}"),
                REMEDY,
            )]
        }
        Err(error) => vec![Finding::new(Status::Problem, SUBJECT, error, REMEDY)],
    }
}
