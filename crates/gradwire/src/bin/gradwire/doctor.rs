//! `gradwire doctor`.

use std::fmt::Display;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use gradwire::gpu_device::{self, CudaVersion, Library};
use gradwire::gpu_select::{self, Candidate, ErrorKind, Rejection, Selector};
use gradwire::quantize::Cpu;
use gradwire::{DeviceChoice, DeviceRequest};
use serde::Serialize;
use serde_json::json;

use crate::terminal::{self, counted};

const OLDEST_CUDA: CudaVersion = CudaVersion::new(12, 0);
const REPAIR: &str = "run `nvidia-smi`, and look for Xid errors in the kernel's log; after an upgrade of the driver, reboot";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something is absent or busy, and gradwire works without it.
    Note,
    /// Something is there and does not work.
    Problem,
}

#[derive(Debug, Serialize)]
struct Finding {
    subject: String,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(subject: impl Display, detail: impl Display) -> Self {
        Self {
            subject: subject.to_string(),
            status: Status::Ok,
            detail: detail.to_string(),
            remedy: None,
        }
    }

    fn new(
        status: Status,
        subject: impl Display,
        detail: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self {
            status,
            remedy: Some(remedy.to_string()),
            ..Self::ok(subject, detail)
        }
    }

    fn rows(&self) -> impl Iterator<Item = [String; 3]> {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Problem => "PROBLEM",
        };
        let remedy = self
            .remedy
            .iter()
            .map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]);
        [[self.subject.clone(), status.into(), self.detail.clone()]]
            .into_iter()
            .chain(remedy)
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cpu = Cpu::new();
    let threads = counted(cpu.threads(), "thread");
    let mut findings = vec![
        Finding::ok("CPU", format!("{}, {threads}", cpu.instruction_set())),
        driver(),
    ];
    let locks = lock_folder();
    // A lock folder that cannot be used must not hide the state of the GPUs.
    let stand_in = locks
        .iter()
        .any(|finding| finding.status == Status::Problem)
        .then(tempfile::tempdir)
        .transpose()?;
    let selector = stand_in.iter().fold(Selector::new(), |selector, folder| {
        selector.lock_dir(folder.path())
    });
    findings.extend(gpus(&selector));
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
            ["CHECK", "STATUS", "FINDING"],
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
    const REMEDY: &str =
        "give it mode 1777, or have all users set GPU_SELECT_LOCK_DIR to a folder that has it";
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

fn gpus(selector: &Selector) -> Vec<Finding> {
    match selector.survey() {
        Ok(survey) => survey
            .candidates()
            .iter()
            .map(|candidate| gpu(selector, candidate))
            .collect(),
        Err(error) if error.kind() == ErrorKind::NoGpu => {
            let remedy = "if this machine has one, check the driver, `nvidia-smi -L` and CUDA_VISIBLE_DEVICES";
            vec![Finding::new(Status::Note, "GPUs", error, remedy)]
        }
        Err(error) => vec![Finding::new(Status::Problem, "GPUs", error, REPAIR)],
    }
}

/// Checks a GPU's health under its lock. One that another job holds is left alone.
fn gpu(selector: &Selector, candidate: &Candidate) -> Finding {
    let gpu = candidate.gpu();
    let subject = format!("GPU {}", gpu.id());
    let memory = gpu
        .free_memory()
        .map_or("free memory unknown".into(), |free| {
            format!("{} free", ByteSize(free))
        });
    let about = format!("{}, {}, {memory}", gpu.name(), gpu.uuid());
    let trouble = |(status, remedy), why: &dyn Display| {
        Finding::new(status, &subject, format!("{about}: {why}"), remedy)
    };
    if let Some(why) = candidate.rejection() {
        return trouble(judge_rejection(why), why);
    }
    let request =
        DeviceRequest::new(DeviceChoice::Uuid(gpu.uuid().into())).selector(selector.clone());
    match request.open() {
        Ok(device) => Finding::ok(
            &subject,
            format!("{device}, {}, {memory}: healthy", gpu.uuid()),
        ),
        Err(gradwire::Error::NoGpu { skipped, .. }) if !skipped.is_empty() => {
            trouble(judge_failure(skipped[0].error()), skipped[0].error())
        }
        Err(gradwire::Error::NoGpu { cause, .. }) if cause.kind() == ErrorKind::Busy => {
            trouble(BUSY, &cause)
        }
        Err(error) => trouble((Status::Problem, REPAIR), &error),
    }
}

type Verdict = (Status, &'static str);
const BUSY: Verdict = (
    Status::Note,
    "`--device wait` queues for a GPU, and `gpu-select list` shows who is ahead",
);

fn judge_rejection(why: &Rejection) -> Verdict {
    match why {
        _ if why.is_temporary() => BUSY,
        Rejection::Faulty(_) => (Status::Problem, REPAIR),
        Rejection::BadLockFile(_) => (Status::Problem, "have its owner remove that lock file"),
        Rejection::Hidden => (Status::Note, "to use it, add it to CUDA_VISIBLE_DEVICES"),
        Rejection::Forbidden => (
            Status::Note,
            "to use it, ask your scheduler or administrator for access",
        ),
        Rejection::Prohibited => (
            Status::Note,
            "an administrator can allow work with `nvidia-smi -c DEFAULT`",
        ),
        Rejection::Unpartitioned => (
            Status::Note,
            "an administrator can make an instance, or turn MIG off",
        ),
        _ => (
            Status::Note,
            "to use it, start a job of its own with its UUID in CUDA_VISIBLE_DEVICES",
        ),
    }
}

fn judge_failure(error: &gpu_device::Error) -> Verdict {
    use gpu_device::Error::{OutOfMemory, Unavailable, Unsupported};
    match error {
        Unavailable { .. } | OutOfMemory { .. } => BUSY,
        Unsupported { .. } => (
            Status::Problem,
            "upgrade the driver, or hide an old card with CUDA_VISIBLE_DEVICES",
        ),
        _ => (Status::Problem, REPAIR),
    }
}
