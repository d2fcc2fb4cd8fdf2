//! `.npy` files, in and out.

use safetensors::Dtype;

use crate::sandbox;
use crate::support::{Model, Tensor};

/// What `numpy.save` wrote for `arange(24).reshape(2, 3, 4)` as `<f4`, and in other arrangements.
const PLAIN: &[u8] = include_bytes!("../data/plain.npy");
const ARRANGED: [(&[u8], Dtype); 4] = [
    (include_bytes!("../data/big-endian.npy"), Dtype::F32),
    (include_bytes!("../data/fortran.npy"), Dtype::F32),
    (
        include_bytes!("../data/big-endian-fortran-f16-v2.npy"),
        Dtype::F16,
    ),
    (
        include_bytes!("../data/big-endian-fortran-f64-v3.npy"),
        Dtype::F64,
    ),
];

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}");
    let text = format!("{text:117}\n");
    [
        b"\x93NUMPY\x01\x00",
        &(text.len() as u16).to_le_bytes()[..],
        text.as_bytes(),
        data,
    ]
    .concat()
}

#[test]
fn every_order_of_bytes_and_axes_reads_alike() {
    let sandbox = sandbox();
    for (file, dtype) in ARRANGED {
        sandbox.write("in.npy", file);
        sandbox.run("pack in.npy packed --codec exact");
        sandbox.run("unpack packed out.safetensors");
        let array = &sandbox.load("out.safetensors").tensors["array"];
        assert_eq!((array.dtype, &array.shape[..]), (dtype, &[2, 3, 4][..]));
        assert_eq!(
            array.floats().unwrap(),
            Vec::from_iter((0..24).map(f64::from))
        );
    }
}

#[test]
fn an_array_comes_back_as_numpy_writes_it() {
    let sandbox = sandbox();
    let complex = |bytes: fn(f32) -> [u8; 4]| [1.0, -2.0].map(bytes).concat();
    let same = |file: Vec<u8>| (file.clone(), file);
    for (file, expected) in [
        (ARRANGED[1].0.to_vec(), PLAIN.to_vec()),
        same(npy("'<f8'", "False", "()", &2.5_f64.to_le_bytes())),
        same(npy("'|b1'", "False", "(3,)", &[1, 0, 1])),
        (
            npy("'>i2'", "False", "(1,)", &[1, 2]),
            npy("'<i2'", "False", "(1,)", &[2, 1]),
        ),
        (
            npy("'<f4'", "True", "(3, 0)", &[]),
            npy("'<f4'", "False", "(3, 0)", &[]),
        ),
        (
            npy("'>c8'", "False", "(1,)", &complex(f32::to_be_bytes)),
            npy("'<c8'", "False", "(1,)", &complex(f32::to_le_bytes)),
        ),
    ] {
        sandbox.write("in", file);
        sandbox.run("pack in packed --codec exact");
        for name in ["out", "out.NPY"] {
            sandbox.run(&format!("unpack packed {name}"));
            assert_eq!(sandbox.read(name), expected);
        }
    }
}

#[test]
fn what_an_npy_file_cannot_hold_is_refused() {
    let sandbox = sandbox();
    let brain = Model::of([("w", Tensor::noise(Dtype::BF16, &[4]))]);
    for (model, cause) in [
        (Model::mixed(), "holds one tensor"),
        (brain, "cannot hold BF16"),
    ] {
        sandbox.save("in", &model);
        sandbox.run("pack in packed");
        sandbox.refuses("unpack packed out.npy", cause);
    }
}

#[test]
fn bad_arrays_are_refused() {
    let sandbox = sandbox();
    let nested = format!("{}1{}", "(".repeat(2000), ")".repeat(2000));
    let many_axes = format!("({})", "1,".repeat(65));
    for (file, cause) in [
        (PLAIN[..PLAIN.len() - 1].to_vec(), "truncated"),
        (PLAIN[..40].to_vec(), "truncated"),
        (PLAIN[..7].to_vec(), "truncated"),
        ([PLAIN, PLAIN].concat(), "accounts for only 96"),
        (b"\x93NUMPY\x09\x00\0\0".to_vec(), "version 9.0"),
        (
            b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(),
            "a header of 4294967295 bytes",
        ),
        (
            npy("'>f4'", "True", "(1000000, 1000000)", &[]),
            "claims 4000000000000 bytes",
        ),
        (
            npy("'<f4'", "False", "(4294967296, 4294967296)", &[]),
            "overflows",
        ),
        (npy("'<f4'", "False", "(-1,)", &[]), "corrupt"),
        (
            npy("'<f4'", "False", &many_axes, &[0; 4]),
            "the limit is 64",
        ),
        (npy("'<f4'", "False", &nested, &[]), "only numbers"),
        (
            npy("'<f4'", "False", &" ".repeat(10_000), &[]),
            "the limit is 10000",
        ),
        (npy("'|O'", "False", "(1,)", &[0x80]), "pickle"),
        (
            npy("'<U3'", "False", "(0,)", &[]),
            "\"<U3\" is not supported",
        ),
        (npy("[('a', '<f4')]", "False", "(0,)", &[]), "records"),
    ] {
        sandbox.write("in", file);
        sandbox.refuses("pack in packed", cause);
    }
}
