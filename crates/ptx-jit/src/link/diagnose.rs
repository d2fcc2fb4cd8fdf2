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

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(input: &Input<'_>, code: CUresult, log: &str) -> Error {
        let (target, driver) = (Arch::sm(90), CudaVersion::new(12, 2));
        Refusal {
            input: Some(input),
            code,
            log: log.into(),
            target,
            driver,
        }
        .explain()
    }

    #[test]
    fn newer_ptx_gets_both_versions_and_the_remedy() {
        let input = Input::ptx(".version 9.0 .target sm_75").named("new.ptx");
        let log =
            "ptxas new.ptx, line 1; fatal   : Unsupported .version 9.0; current version is '8.2'";
        let message =
            explain(&input, CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION, log).to_string();
        let expected = "new.ptx is PTX 9.0, but the driver is for CUDA 12.2 and reads PTX up to 8.2; \
                        update the driver, or compile with CUDA 12.2 or older";
        assert_eq!(message, format!("{expected}:\n{log}"));
    }

    #[test]
    fn code_for_another_card_gets_both_architectures() {
        let inputs = [
            (
                Input::bytes(
                    Format::Cubin,
                    include_bytes!("../../tests/data/twice_sm70.cubin"),
                ),
                "sm_70",
            ),
            (
                Input::bytes(
                    Format::Cubin,
                    include_bytes!("../../tests/data/twice_sm100.cubin"),
                ),
                "sm_100",
            ),
            (Input::ptx(".version 8.0 .target sm_100"), "sm_100"),
            (Input::ptx(".version 8.0 .target sm_89a"), "sm_89a"),
        ];
        for (input, arch) in inputs {
            let message = explain(&input, CUresult::CUDA_ERROR_INVALID_IMAGE, "").to_string();
            let expected = format!("built for {arch}, but the GPU is sm_90; compile it for sm_90");
            assert!(message.contains(&expected), "{message}");
        }
    }

    #[test]
    fn a_fault_in_suitable_ptx_is_not_blamed_on_versions() {
        let input = Input::ptx(".version 8.0 .target sm_70 .entry {");
        let error = explain(&input, CUresult::CUDA_ERROR_INVALID_PTX, "syntax error");
        assert!(matches!(error, Error::Link { .. }), "{error}");
        assert_eq!(error.log(), Some("syntax error"));
    }
}
