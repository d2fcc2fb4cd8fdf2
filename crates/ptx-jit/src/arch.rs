//! GPU architectures.

use std::fmt;

use gpu_device::{CudaContext, During};

use crate::Result;

/// A GPU architecture, such as `sm_90`.
///
/// ```
/// use ptx_jit::Arch;
///
/// assert_eq!(Arch::sm(90).to_string(), "sm_90");
/// assert_eq!(Arch::sm(90).specific().to_string(), "sm_90a");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arch {
    number: u32,
    features: Features,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Features {
    Portable,
    Family,
    Specific,
}

impl Arch {
    /// The architecture `sm_NUMBER`: ten times the compute capability.
    pub const fn sm(number: u32) -> Self {
        Self {
            number,
            features: Features::Portable,
        }
    }

    /// The architecture of a context's GPU.
    ///
    /// # Errors
    /// If the driver cannot be asked.
    pub fn of(context: &CudaContext) -> Result<Self> {
        let (major, minor) = context
            .compute_capability()
            .during("read the compute capability", context)?;
        Ok(Self::sm((major * 10 + minor).unsigned_abs()))
    }

    /// With the instructions that only this architecture has, as in `sm_90a`.
    pub const fn specific(self) -> Self {
        Self {
            features: Features::Specific,
            ..self
        }
    }

    /// With the instructions that only this architecture's family has, as in `sm_100f`.
    pub const fn family(self) -> Self {
        Self {
            features: Features::Family,
            ..self
        }
    }

    /// The number in the name: 90 for `sm_90` and for `sm_90a`.
    pub const fn number(self) -> u32 {
        self.number
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        let rest = name
            .strip_prefix("sm_")
            .or_else(|| name.strip_prefix("compute_"))?;
        let digits = rest.trim_end_matches(['a', 'f']);
        let arch = Self::sm(digits.parse().ok()?);
        match &rest[digits.len()..] {
            "" => Some(arch),
            "a" => Some(arch.specific()),
            "f" => Some(arch.family()),
            _ => None,
        }
    }

    /// The value of `CUjit_target`, which cudarc lists only up to the CUDA version that it binds.
    pub(crate) fn jit_target(self) -> u32 {
        self.number
            | match self.features {
                Features::Portable => 0,
                Features::Specific => 0x1_0000,
                Features::Family => 0x2_0000,
            }
    }

    pub(crate) fn ptx_runs_on(self, gpu: Self) -> bool {
        match self.features {
            Features::Portable => self.number <= gpu.number,
            _ => self.cubin_runs_on(gpu),
        }
    }

    pub(crate) fn cubin_runs_on(self, gpu: Self) -> bool {
        match self.features {
            Features::Specific => self.number == gpu.number,
            _ => self.number / 10 == gpu.number / 10 && self.number <= gpu.number,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.features {
            Features::Portable => "",
            Features::Family => "f",
            Features::Specific => "a",
        };
        write!(f, "sm_{}{suffix}", self.number)
    }
}
