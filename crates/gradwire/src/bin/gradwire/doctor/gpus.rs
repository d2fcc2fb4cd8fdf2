//! The state and the health of each GPU.

use std::fmt::Display;

use bytesize::ByteSize;
use gradwire::gpu_select::{self, Candidate, ErrorKind, Rejection, Selector};
use gradwire::{DeviceChoice, DeviceRequest};

use super::finding::{Finding, Status};

const REPAIR: &str = "run `nvidia-smi`, and look for Xid errors in the kernel's log; after an upgrade of the driver, reboot";
/// A folder that cannot exist, and so holds no locks.
const NO_LOCKS: &str = "/proc/no-locks";

/// Checks every GPU. If the lock folder cannot be read, the GPUs are checked as if none were
/// locked. If it can be read but not written, GPUs that others hold are still left alone.
pub(super) fn check(can_lock: bool) -> Vec<Finding> {
    let mut selector = Selector::new().lock(can_lock);
    let mut survey = selector.survey();
    if matches!(survey, Err(gpu_select::Error::LockDir { .. })) {
        selector = selector.lock(false).lock_dir(NO_LOCKS);
        survey = selector.survey();
    }
    match survey {
        Ok(survey) => survey
            .candidates()
            .iter()
            .map(|candidate| gpu(&selector, candidate))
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
        .free_bytes()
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
        Err(gradwire::Error::NoUsableGpu { skipped, .. }) if !skipped.is_empty() => {
            trouble(judge_failure(skipped[0].kind()), skipped[0].error())
        }
        Err(error) => trouble(judge_failure(error.kind()), &error),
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
        Rejection::Faulty { .. } => (Status::Problem, REPAIR),
        Rejection::BadLockFile { .. } => (Status::Problem, "have its owner remove that lock file"),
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

fn judge_failure(kind: ErrorKind) -> Verdict {
    match kind {
        ErrorKind::Busy => BUSY,
        ErrorKind::Unsuitable => (
            Status::Problem,
            "upgrade the driver, or hide an old card with CUDA_VISIBLE_DEVICES",
        ),
        _ => (Status::Problem, REPAIR),
    }
}
