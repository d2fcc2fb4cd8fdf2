//! What every path must do. The CPU and the GPU test binaries both run all of it.

pub(crate) mod agreement;
pub(crate) mod cases;
pub(crate) mod data;
pub(crate) mod path;
pub(crate) mod stored;

/// Declares each shared check as a test on every path that `$paths` gives.
macro_rules! conformance {
    ($(#[$attribute:meta])* $paths:path) => {
        $crate::common::conformance!(@each [$(#[$attribute])*] $paths;
            stored::cntk_2_7_vectors_match
            stored::golden_rotated_buffers_match
            agreement::single_tensors_match_the_reference
            agreement::lists_match_the_reference
            agreement::tall_columns_match_the_reference
            agreement::inexact_sums_move_only_the_bounds
            agreement::slices_are_ranges_of_the_packed_bytes
            cases::q1_zeros_decode_to_zeros
            cases::q2_empty_and_tiny_shapes_work
            cases::q3_a_non_finite_value_spoils_only_its_unit
            cases::q4_the_step_after_an_overflow_is_clean
            cases::q5_a_constant_survives
            cases::q6_rotated_error_is_the_same_at_any_magnitude
            cases::q7_finite_input_decodes_finite
            cases::q9_an_odd_start_changes_nothing
            cases::q10_half_types_keep_an_f32_residual
            cases::q13_buffers_that_do_not_fit_are_refused
        );
    };
    (@each $attributes:tt $paths:path; $($module:ident::$check:ident)+) => {
        $($crate::common::conformance!(@one $attributes $paths; $module $check);)+
    };
    (@one [$($attribute:tt)*] $paths:path; $module:ident $check:ident) => {
        #[test]
        $($attribute)*
        fn $check() {
            for path in $paths() {
                println!("on {path:?}");
                $crate::common::$module::$check(&path);
            }
        }
    };
}
pub(crate) use conformance;

/// Calls a generic function with each element type.
macro_rules! each_type {
    ($function:ident($($argument:expr),*)) => {{
        $function::<f32>($($argument),*);
        $function::<f64>($($argument),*);
        $function::<quantize::f16>($($argument),*);
        $function::<quantize::bf16>($($argument),*);
    }};
}
pub(crate) use each_type;
