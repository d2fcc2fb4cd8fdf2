//! Turns the linker's refusal into an error that says what to do. Nothing here needs a GPU.

use gpu_device::CudaVersion;
use gpu_device::cudarc::driver::sys::CUresult;

use super::{Format, Input};
use crate::cubin::CubinInfo;
use crate::{Arch, Error, PtxInfo, Version};

#[derive(Debug)]
pub(super) struct Refusal<'a> {
    /// `None` if every input was taken, and joining them failed.
    pub(super) input: Option<&'a Input<'a>>,
    pub(super) code: CUresult,
    pub(super) log: String,
    pub(super) target: Arch,
    /// The newest CUDA that the driver supports.
    pub(super) driver: CudaVersion,
}

impl Refusal<'_> {
    pub(super) fn explain(self) -> Error {
        let Self {
            input,
            code,
            log,
            target,
            driver,
        } = self;
        let Some(input) = input else {
            return Error::Link {
                input: None,
                code: code as u32,
                log,
            };
        };
        let name = input.name.clone();
        let header = input
            .text()
            .and_then(|text| PtxInfo::parse_header(&text).ok());
        if let Some(header) = &header
            && (code == CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION
                || log.contains("Unsupported .version"))
        {
            return Error::PtxTooNew {
                name,
                ptx: header.version(),
                supported: supported_ptx(&log),
                driver,
                log,
            };
        }
        let built_for = match input.format {
            Format::Cubin => CubinInfo::parse(&input.bytes)
                .ok()
                .map(|cubin| cubin.arch)
                .filter(|arch| !arch.cubin_runs_on(target)),
            _ => header
                .map(|header| header.arch())
                .filter(|arch| !arch.ptx_runs_on(target)),
        };
        if built_for.is_some() || code == CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU {
            return Error::WrongArch {
                name,
                built_for,
                needed: target,
                log,
            };
        }
        Error::Link {
            input: Some(name),
            code: code as u32,
            log,
        }
    }
}

/// The driver has no call that tells its PTX version, but its complaint does.
fn supported_ptx(log: &str) -> Option<Version> {
    let (_, rest) = log.split_once("current version is '")?;
    Version::parse(rest.split_once('\'')?.0)
}
