//! A GPU's identity.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

/// The identity of a GPU or a MIG instance, which is the same in every process and container.
///
/// It is written as `nvidia-smi -L` writes it. Parsing ignores letter case and takes the digits
/// without a prefix too, as PyTorch prints them. Only the digits count in comparisons.
///
/// ```
/// let uuid: gpu_device::Uuid = "8932F937-d72c-4106-c12f-20bd9faed9f6".parse()?;
/// assert_eq!(uuid.to_string(), "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6");
/// # Ok::<(), gpu_device::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Uuid {
    bytes: [u8; 16],
    pub(crate) mig: bool,
}

impl Uuid {
    /// The UUID of a whole GPU with these bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self { bytes, mig: false }
    }

    /// The bytes, in the order in which they are written.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.bytes
    }

    /// Whether this names a MIG instance rather than a whole GPU.
    pub const fn is_mig(&self) -> bool {
        self.mig
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.mig { "MIG" } else { "GPU" };
        let hex = format!("{:032x}", u128::from_be_bytes(self.bytes));
        f.pad(
            &[
                prefix,
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..],
            ]
            .join("-"),
        )
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Uuid {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for Uuid {}

impl Ord for Uuid {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes.cmp(&other.bytes)
    }
}

impl PartialOrd for Uuid {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Uuid {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}
