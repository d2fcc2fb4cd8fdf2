//! A kernel's parameters and launch bounds.

use std::fmt;

/// What a parameter or an argument holds, as far as PTX tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// An integer of either sign, a boolean, or a pointer that the compiler did not mark as one.
    Integer,
    /// A floating-point number.
    Float,
    /// An address.
    Pointer,
    /// A struct or an array, passed by value.
    Struct,
    /// Bits of unknown meaning: PTX's `.b32` and the like, and all parameters of binary code.
    Untyped,
}

/// The kind and the size of a parameter or an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub(super) kind: Kind,
    pub(super) size: usize,
}

impl Type {
    pub(crate) const fn new(kind: Kind, size: usize) -> Self {
        Self { kind, size }
    }

    /// What it holds.
    pub fn kind(self) -> Kind {
        self.kind
    }

    /// Its size in bytes.
    pub fn size_in_bytes(self) -> usize {
        self.size
    }

    /// Only a clash that is certain is refused: a struct or untyped bits may hold anything.
    #[inline]
    pub(crate) fn accepts(self, argument: Self) -> bool {
        use Kind::{Float, Integer, Pointer};
        let kinds = (self.kind, argument.kind);
        self.size == argument.size
            && !matches!(
                kinds,
                (Float, Integer | Pointer) | (Integer | Pointer, Float)
            )
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = match self.kind {
            Kind::Integer => "integer",
            Kind::Float => "float",
            Kind::Pointer => "pointer",
            Kind::Struct => "struct",
            Kind::Untyped => "value",
        };
        write!(f, "{}-byte {noun}", self.size)
    }
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    name: String,
    ty: Type,
}

impl Param {
    pub(crate) fn new(name: impl Into<String>, ty: Type) -> Self {
        Self {
            name: name.into(),
            ty,
        }
    }

    /// Its name in the PTX. Compilers name parameters by position, as in `scale_param_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its kind and size.
    pub fn ty(&self) -> Type {
        self.ty
    }
}

/// A kernel's name, parameters and launch bounds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    name: String,
    pub(super) params: Vec<Param>,
    pub(super) max_threads: Option<u32>,
    pub(super) required_block: Option<(u32, u32, u32)>,
}

impl Signature {
    pub(crate) fn new(name: &str, params: Vec<Param>) -> Self {
        Self {
            name: name.to_owned(),
            params,
            max_threads: None,
            required_block: None,
        }
    }

    /// The kernel's symbol: mangled, unless it was declared `extern "C"`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parameters, in order.
    pub fn params(&self) -> &[Param] {
        &self.params
    }

    /// The most threads in a block, from `__launch_bounds__` (`.maxntid`).
    pub fn max_threads_per_block(&self) -> Option<u32> {
        self.max_threads
    }

    /// The only block that the kernel takes, if it names one (`.reqntid`), as Triton's do.
    pub fn required_block(&self) -> Option<(u32, u32, u32)> {
        self.required_block
    }
}
