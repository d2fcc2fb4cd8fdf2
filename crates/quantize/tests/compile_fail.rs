//! Programs that would touch a buffer in flight do not compile.
// It starts Cargo, which a test under Wine cannot do.
#![cfg(not(windows))]

#[test]
fn a_buffer_in_flight_cannot_be_touched() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
