//! What every path must do. The CPU and the GPU test binaries both run all of it.

pub(crate) mod agreement;
pub(crate) mod cases;
pub(crate) mod column_scales;
pub(crate) mod data;
pub(crate) mod lossless;
pub(crate) mod path;
pub(crate) mod quality;
pub(crate) mod row_scales;
pub(crate) mod stored;

/// Declares each shared check as a test on every path that `$paths` gives.
macro_rules! conformance {
    ($(#[$attribute:meta])* $paths:path) => {
        $crate::common::conformance!(@each [$(#[$attribute])*] $paths;
            stored::cntk_2_7_vectors_match
            stored::golden_rotated_buffers_match
            stored::golden_buffers_of_more_widths_and_row_scales_match
            agreement::single_tensors_match_the_reference
            agreement::lists_match_the_reference
            agreement::sums_of_many_inputs_match_the_reference
            agreement::tall_columns_match_the_reference
            agreement::inexact_sums_move_only_the_bounds
            agreement::slices_are_ranges_of_the_packed_bytes
            agreement::the_largest_sums_of_codes_match_the_reference
            agreement::the_largest_sums_of_every_width_match_the_reference
            cases::zeros_decode_to_zeros
            cases::empty_and_tiny_shapes_work
            cases::a_non_finite_value_spoils_only_its_unit
            cases::the_step_after_an_overflow_is_clean
            cases::a_constant_survives
            cases::rotated_error_is_the_same_at_any_magnitude
            cases::finite_input_decodes_finite
            cases::a_spike_just_past_the_range_of_f16_saturates
            cases::an_odd_start_changes_nothing
            cases::half_types_keep_an_f32_residual
            cases::buffers_that_do_not_fit_are_refused
            row_scales::rows_of_every_kind_match_the_reference
            row_scales::a_rows_error_follows_its_own_size
            row_scales::a_row_of_zeros_stays_zero_through_a_sum_and_a_recode
            row_scales::scaled_rows_have_the_same_error_at_any_magnitude
            row_scales::a_non_finite_value_among_scaled_rows_spoils_only_its_block
            column_scales::levels_and_factors_match_the_reference
            column_scales::a_strong_column_drowns_no_other
            column_scales::each_input_may_have_a_table_of_its_own
            column_scales::chance_gives_no_column_a_scale
            column_scales::a_scaled_column_overflows_only_if_it_did_before
            quality::the_error_is_within_1_percent_of_the_references
            quality::the_error_averages_out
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
