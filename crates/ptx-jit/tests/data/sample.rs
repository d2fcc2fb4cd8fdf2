//! What any compiler must make of `kernels.cu`.

use ptx_jit::{Kind, PtxInfo};

/// Pointers are listed as integers, since only some compilers mark them.
pub(crate) fn assert_signatures(info: &PtxInfo) {
    use Kind::{Float, Integer, Struct};
    const POINTER: (Kind, usize) = (Integer, 8);
    let scalars = [
        POINTER,
        (Integer, 1),
        (Integer, 1),
        (Integer, 2),
        (Integer, 4),
        (Integer, 8),
        (Float, 4),
        (Float, 8),
    ];
    let expected: [(&str, &[(Kind, usize)]); 7] = [
        ("scalars", &scalars),
        ("affine", &[POINTER, POINTER, (Struct, 12)]),
        ("look_up", &[POINTER, (Integer, 4), (Struct, 4000)]),
        ("count", &[]),
        ("weigh", &[POINTER]),
        ("reverse", &[POINTER, (Integer, 4)]),
        (
            "_ZN5image5scaleIfEEvPT_S1_j",
            &[POINTER, (Float, 4), (Integer, 4)],
        ),
    ];
    assert_eq!(info.kernels().len(), expected.len());
    for (name, params) in expected {
        let kernel = info.kernel(name).unwrap();
        let types = kernel.params().iter().map(|param| match param.ty().kind() {
            Kind::Pointer => (Integer, param.ty().size_in_bytes()),
            kind => (kind, param.ty().size_in_bytes()),
        });
        assert_eq!(types.collect::<Vec<_>>(), params, "{name}");
        assert_eq!(
            kernel.max_threads_per_block(),
            (name == "affine").then_some(128),
            "{name}"
        );
    }
}
