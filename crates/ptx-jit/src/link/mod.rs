//! Links PTX and binary code through the driver.

mod diagnose;
mod input;
mod linked;
mod session;

use std::borrow::Cow;
use std::time::Instant;

use gpu_device::cudarc::driver::sys::CUjit_option;
use gpu_device::cudarc::driver::{CudaContext, DriverError};
use gpu_device::{During, driver_version};

use self::diagnose::Refusal;
pub use self::input::{Format, Input};
pub use self::linked::Linked;
use self::session::{Logs, Session};
use crate::context::make_current;
use crate::ptx::signatures_of;
use crate::{Arch, Error, Result, Signature};

const FIRST_LOG_BYTES: usize = 256 << 10;
const MAX_LOG_BYTES: usize = 1 << 30;
const MAX_OPTIMIZATION: u32 = 4;

/// Links any number of inputs into one cubin.
///
/// ```no_run
/// # fn link(context: &std::sync::Arc<ptx_jit::gpu_device::CudaContext>, ptx: &str) -> ptx_jit::Result<()> {
/// use std::path::Path;
///
/// use ptx_jit::{Format, Input, Linker};
///
/// let linked = Linker::new()
///     .input(Input::ptx(ptx))
///     .input(Input::file(Format::Library, Path::new("libfilters.a"))?)
///     .max_registers(64)
///     .verbose(true)
///     .link(context)?;
/// println!("{:?}\n{}", linked.wall_time(), linked.info_log());
/// let module = linked.load(context)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Linker<'a> {
    inputs: Vec<Input<'a>>,
    optimization: Option<u32>,
    max_registers: Option<u32>,
    target: Option<Arch>,
    line_info: bool,
    verbose: bool,
}

impl<'a> Linker<'a> {
    /// A linker with no inputs, and the driver's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. A library must come after the inputs that use it.
    pub fn input(mut self, input: Input<'a>) -> Self {
        self.inputs.push(input);
        self
    }

    /// Sets how hard PTX is optimised, from 0 to 4, which is the default.
    pub fn optimization_level(mut self, level: u32) -> Self {
        self.optimization = Some(level);
        self
    }

    /// Limits the registers of a thread, in code that is compiled from PTX.
    pub fn max_registers(mut self, registers: u32) -> Self {
        self.max_registers = Some(registers);
        self
    }

    /// Links for this architecture, in place of the context's.
    pub fn target(mut self, arch: Arch) -> Self {
        self.target = Some(arch);
        self
    }

    /// Keeps line numbers, for profilers and sanitizers.
    pub fn line_info(mut self, keep: bool) -> Self {
        self.line_info = keep;
        self
    }

    /// Puts each kernel's registers and memory in the info log.
    pub fn verbose(mut self, verbose: bool) -> Self {
        self.verbose = verbose;
        self
    }

    /// Compiles the PTX inputs and links everything. The driver caches compiled PTX by itself.
    ///
    /// # Errors
    /// [`Error::PtxTooNew`], [`Error::WrongArch`] or [`Error::Link`], each with the whole log;
    /// [`Error::InvalidInput`] if there is no input, one is damaged, or an option is out of range.
    pub fn link(&self, context: &CudaContext) -> Result<Linked> {
        let start = Instant::now();
        let options = self.options()?;
        let images = self
            .inputs
            .iter()
            .map(Input::image)
            .collect::<Result<Vec<_>>>()?;
        make_current(context)?;

        let mut capacity = FIRST_LOG_BYTES;
        let (outcome, logs) = loop {
            let mut logs = Logs::with_capacity(capacity);
            let session = Session::new(&options, &mut logs).during("start the linker", context)?;
            let outcome = self.run(session, &images);
            if !logs.may_be_cut() || capacity >= MAX_LOG_BYTES {
                break (outcome, logs);
            }
            capacity *= 16;
        };
        match outcome {
            Ok(cubin) => Ok(Linked {
                cubin,
                signatures: self.signatures(),
                info_log: logs.info(),
                error_log: logs.error(),
                wall_time: start.elapsed(),
            }),
            Err((input, error)) => {
                // A lost context is no fault of the inputs.
                if let Err(lost) = Err::<(), _>(error).during("link", context)
                    && !matches!(lost, gpu_device::Error::Driver(_))
                {
                    return Err(lost.into());
                }
                let target = self.target.map_or_else(|| Arch::of(context), Ok)?;
                let log = [logs.error(), logs.info()].join("\n").trim().to_owned();
                Err(Refusal {
                    input,
                    code: error.0,
                    log,
                    target,
                    driver: driver_version()?,
                }
                .explain())
            }
        }
    }

    fn options(&self) -> Result<Vec<(CUjit_option, u32)>> {
        let invalid = |reason| {
            Err(Error::InvalidInput {
                name: "the link".into(),
                reason,
            })
        };
        if self.inputs.is_empty() {
            return invalid("it has no input".into());
        }
        if let Some(level) = self.optimization.filter(|&level| level > MAX_OPTIMIZATION) {
            return invalid(format!(
                "optimisation level {level} is not between 0 and {MAX_OPTIMIZATION}"
            ));
        }
        let options = [
            (CUjit_option::CU_JIT_OPTIMIZATION_LEVEL, self.optimization),
            (CUjit_option::CU_JIT_MAX_REGISTERS, self.max_registers),
            (
                CUjit_option::CU_JIT_TARGET,
                self.target.map(Arch::jit_target),
            ),
            (
                CUjit_option::CU_JIT_GENERATE_LINE_INFO,
                self.line_info.then_some(1),
            ),
            (CUjit_option::CU_JIT_LOG_VERBOSE, self.verbose.then_some(1)),
        ];
        Ok(options
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .collect())
    }

    fn run(
        &self,
        mut session: Session<'_>,
        images: &[Cow<'_, [u8]>],
    ) -> Result<Vec<u8>, (Option<&Input<'a>>, DriverError)> {
        for (input, image) in self.inputs.iter().zip(images) {
            session
                .add(input, image)
                .map_err(|error| (Some(input), error))?;
        }
        session.finish().map_err(|error| (None, error))
    }

    fn signatures(&self) -> Vec<Signature> {
        self.inputs
            .iter()
            .filter_map(Input::text)
            .flat_map(|text| signatures_of(&text))
            .collect()
    }
}
