//! From a type that a file names to a type that the compiler knows.

/// Runs `$body` with `$T` as the type that an `ElementType` names.
macro_rules! with_element {
    ($element:expr, $T:ident => $body:expr) => {{
        use gradwire::quantize::{ElementType, bf16, f16};
        match $element {
            ElementType::F16 => {
                type $T = f16;
                $body
            }
            ElementType::Bf16 => {
                type $T = bf16;
                $body
            }
            ElementType::F32 => {
                type $T = f32;
                $body
            }
            ElementType::F64 => {
                type $T = f64;
                $body
            }
            other => Err(anyhow::anyhow!("{other} values are not supported")),
        }
    }};
}
pub(crate) use with_element;
