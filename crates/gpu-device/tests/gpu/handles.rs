//! Each handle does real work through cudarc's bindings.

use std::ptr::null_mut;

use cudarc::{
    cublas::sys as blas, curand::sys as rand, cusolver::sys as solver, cusparse::sys as sparse,
};
use gpu_device::{Capability, Device, DeviceBuffer, DevicePtr, Error};

use crate::open;

fn upload<T: bytemuck::Pod>(device: &Device, values: &[T]) -> DeviceBuffer<T> {
    device
        .allocator()
        .copy_of(&device.stream().unwrap(), values)
        .unwrap()
}

/// The address of a buffer, for work on its own stream.
fn at<T, U>(buffer: &DeviceBuffer<T>) -> *mut U {
    buffer.device_ptr(gpu_device::DeviceSlice::stream(buffer)).0 as *mut U
}

/// The largest error in the square of a matrix whose values need more than TF32's mantissa.
fn error_of_product(device: &Device) -> f64 {
    const N: usize = 256;
    let values: Vec<f32> = (0..N * N).map(|i| 1.0 + (i % 7) as f32 / 16384.0).collect();
    let (matrix, product) = (upload(device, &values), upload(device, &values));
    let (handle, n, plain) = (
        device.cublas().unwrap(),
        N as i32,
        blas::cublasOperation_t::CUBLAS_OP_N,
    );
    // SAFETY: all three matrices are N by N.
    let status = unsafe {
        blas::cublasSgemm_v2(
            handle.as_raw(),
            plain,
            plain,
            n,
            n,
            n,
            &1.0,
            at(&matrix),
            n,
            at(&matrix),
            n,
            &0.0,
            at(&product),
            n,
        )
    };
    handle.check(status as u32, "multiply").unwrap();
    let exact = |i: usize| {
        (0..N)
            .map(|k| f64::from(values[k * N + i % N] * values[i / N * N + k]))
            .sum::<f64>()
    };
    let product = product.to_vec().unwrap();
    (0..N * N)
        .step_by(61)
        .map(|i| (f64::from(product[i]) - exact(i)).abs())
        .max_by(f64::total_cmp)
        .unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn cublas_multiplies_and_uses_tensor_cores_only_on_request() {
    let exact = error_of_product(&open());
    assert!(exact < 0.005, "{exact}");
    let device = Device::options().tensor_cores(true).open(0).unwrap();
    let rounded = error_of_product(&device);
    assert!(rounded < 0.2, "{rounded}");
    assert_eq!(
        rounded > 0.05,
        device.info().capability() >= Capability::new(8, 0),
        "{rounded}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn each_thread_has_its_own_handle_on_its_own_stream() {
    let device = open();
    let handle_and_stream = || {
        let (handle, mut stream) = (device.cublas().unwrap(), null_mut());
        // SAFETY: the call writes one stream.
        unsafe { blas::cublasGetStream_v2(handle.as_raw(), &mut stream) }
            .result()
            .unwrap();
        assert_eq!(stream.addr(), device.stream().unwrap().cu_stream().addr());
        (handle.as_raw::<()>().addr(), stream.addr())
    };
    let mine = handle_and_stream();
    let theirs = std::thread::scope(|threads| threads.spawn(handle_and_stream).join().unwrap());
    assert!(mine.0 != theirs.0 && mine.1 != theirs.1);
    assert_eq!(handle_and_stream(), mine);
    assert!(matches!(
        device.cublas().unwrap().check(7, "multiply"),
        Err(Error::LibraryCall { name, .. }) if name == "invalid value"
    ));
}

#[test]
#[ignore = "needs a GPU"]
fn cusparse_compresses_row_indices() {
    let device = open();
    let rows = [0, 0, 1, 3, 3, 3];
    let (on_gpu, offsets) = (upload(&device, &rows), upload(&device, &[-1; 5]));
    let handle = device.cusparse().unwrap();
    let from_zero = sparse::cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO;
    // SAFETY: there are six indices, and room for the offsets of four rows.
    let status = unsafe {
        sparse::cusparseXcoo2csr(handle.as_raw(), at(&on_gpu), 6, 4, at(&offsets), from_zero)
    };
    handle.check(status as u32, "compress rows").unwrap();
    let expected: Vec<_> = (0..5)
        .map(|row| rows.partition_point(|&r| r < row) as i32)
        .collect();
    assert_eq!(offsets.to_vec().unwrap(), expected);
}

#[test]
#[ignore = "needs a GPU"]
fn cusolver_factorises() {
    let device = open();
    let (matrix, outcome) = (
        upload(&device, &[4.0f64, 2.0, 2.0, 3.0]),
        upload(&device, &[-1]),
    );
    let (handle, lower, mut len) = (
        device.cusolver().unwrap(),
        solver::cublasFillMode_t::CUBLAS_FILL_MODE_LOWER,
        0,
    );
    // SAFETY: the matrix is 2 by 2, and the workspace has the size that the library asks for.
    unsafe {
        let status = solver::cusolverDnDpotrf_bufferSize(
            handle.as_raw(),
            lower,
            2,
            at(&matrix),
            2,
            &mut len,
        );
        handle.check(status as u32, "size a workspace").unwrap();
        let work = upload(&device, &vec![0f64; len as usize + 1]);
        let status = solver::cusolverDnDpotrf(
            handle.as_raw(),
            lower,
            2,
            at(&matrix),
            2,
            at(&work),
            len,
            at(&outcome),
        );
        handle.check(status as u32, "factorise").unwrap();
    }
    assert_eq!(outcome.to_vec().unwrap(), [0]);
    let factor = matrix.to_vec().unwrap();
    for (i, expected) in [(0, 2.0), (1, 1.0), (3, 2f64.sqrt())] {
        assert!((factor[i] - expected).abs() < 1e-12, "{factor:?}");
    }
}

fn draw(device: &Device) -> Vec<u32> {
    let (handle, words) = (device.curand().unwrap(), upload(device, &[0u32; 100]));
    // SAFETY: the buffer holds 100 words.
    let status = unsafe { rand::curandGenerate(handle.as_raw(), at(&words), 100) };
    handle.check(status as u32, "draw").unwrap();
    words.to_vec().unwrap()
}

fn draw_on_cpu(seed: u64) -> Vec<u32> {
    let (mut generator, mut words) = (null_mut(), vec![0; 100]);
    // SAFETY: a host generator writes to host memory, which holds 100 words.
    unsafe {
        rand::curandCreateGeneratorHost(
            &mut generator,
            rand::curandRngType_t::CURAND_RNG_PSEUDO_DEFAULT,
        )
        .result()
        .unwrap();
        rand::curandSetPseudoRandomGeneratorSeed(generator, seed)
            .result()
            .unwrap();
        rand::curandGenerate(generator, words.as_mut_ptr(), 100)
            .result()
            .unwrap();
        rand::curandDestroyGenerator(generator).result().unwrap();
    }
    words
}

#[test]
#[ignore = "needs a GPU"]
fn curand_is_reproducible_and_differs_between_threads() {
    let two_threads = || {
        let device = Device::options().seed(7).open(0).unwrap();
        [
            draw(&device),
            std::thread::spawn(move || draw(&device)).join().unwrap(),
        ]
    };
    let draws = two_threads();
    assert_eq!(draws[0], draw_on_cpu(7));
    assert_ne!(draws[0], draws[1]);
    assert_eq!(draws, two_threads());

    let device = open();
    for seed in [7, 7, 8] {
        device.seed_curand(seed).unwrap();
        assert_eq!(draw(&device), draw_on_cpu(seed));
    }
}
