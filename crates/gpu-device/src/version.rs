//! The version numbers of CUDA and of GPUs.

use std::fmt;

macro_rules! major_minor {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            major: u32,
            minor: u32,
        }

        impl $name {
            /// The value `major.minor`.
            pub const fn new(major: u32, minor: u32) -> Self {
                Self { major, minor }
            }

            /// The number before the dot.
            pub const fn major(self) -> u32 {
                self.major
            }

            /// The number after the dot.
            pub const fn minor(self) -> u32 {
                self.minor
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}.{}", self.major, self.minor)
            }
        }
    };
}

major_minor! {
    /// A release of CUDA, such as 12.4.
    CudaVersion
}

major_minor! {
    /// A compute capability, such as 9.0.
    Capability
}

impl Capability {
    /// The f32 lanes of one multiprocessor, or `None` for an architecture that is not known here.
    pub const fn cores_per_multiprocessor(self) -> Option<u32> {
        match (self.major, self.minor) {
            (3, _) => Some(192),
            (6 | 8, 0) | (7, _) => Some(64),
            (5 | 6 | 8..=12, _) => Some(128),
            _ => None,
        }
    }
}
