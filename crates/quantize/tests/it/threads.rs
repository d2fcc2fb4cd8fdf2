//! Results do not depend on how the work is spread.

use quantize::{Codec, Cpu, InstructionSet, Layout};

use crate::common::data::{assert_same, assert_same_bytes, gaussian};
use crate::common::path::{Engine, Path};

#[test]
fn every_thread_count_and_set_of_vector_instructions_gives_the_same_bits() {
    let mut builder = Layout::builder::<f32>();
    builder
        .tensor(Codec::Rot4, &[300_000])
        .unwrap()
        .tensor(Codec::Exact, &[140_000])
        .unwrap();
    builder
        .tensor(Codec::Cntk1, &[300, 1100])
        .unwrap()
        .tensor(Codec::Cntk1Mean, &[2, 270_001])
        .unwrap();
    let layout = builder.tensor(Codec::Cntk8, &[300_003]).unwrap().build();
    let values = gaussian::<f32>(1, layout.len(), 1.0);
    let run = |cpu: Cpu| {
        let (path, mut residual) = (Path::from(Engine::Cpu(cpu)), gaussian(2, layout.len(), 0.1));
        let packed = path.encode(&layout, 3, &values, Some(&mut residual));
        (path.decode::<f32>(&layout, 3, &packed), residual, packed)
    };

    let expected = run(Cpu::new().with_threads(1).unwrap());
    assert_same(
        &Path::from(Engine::Reference).decode(&layout, 3, &expected.2),
        &expected.0,
        "the reference",
    );
    let threads = [2, 3, 7].map(|threads| Cpu::new().with_threads(threads).unwrap());
    // The portable code rotates in floats where the others use integers.
    let sets = InstructionSet::available()
        .filter(|&set| set != InstructionSet::Portable)
        .map(|set| Cpu::new().with_instruction_set(set).unwrap());
    for cpu in sets.chain(threads) {
        let (what, actual) = (format!("{cpu:?}"), run(cpu));
        assert_same(&actual.0, &expected.0, &what);
        assert_same(&actual.1, &expected.1, &what);
        assert_same_bytes(&actual.2, &expected.2, &what);
    }
}

#[test]
fn an_instruction_set_that_is_missing_is_an_error() {
    let foreign = if cfg!(target_arch = "aarch64") {
        InstructionSet::Avx2
    } else {
        InstructionSet::Neon
    };
    let error = Cpu::new().with_instruction_set(foreign).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with(&format!("this processor has no {foreign}")),
        "{error}"
    );
}
