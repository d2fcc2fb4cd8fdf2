//! One DLL with the functions of several of NVIDIA's, for the tests to copy under their names.
#![cfg(windows)]
#![allow(non_snake_case, unexpected_cfgs)]

#[rustfmt::skip]
#[path = "../../crates/gpu-device/tests/support/fake_driver.rs"]
mod driver;

use std::path::Path;

/// Copies the DLL to `path`.
pub fn install(path: &Path) {
    let built = std::env::current_exe().unwrap();
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::copy(built.with_file_name("stand_in.dll"), path).unwrap();
}

macro_rules! export {
    ($($name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[no_mangle]
        unsafe extern "C" fn $name($($argument: $kind),*) -> i32 $body
    )*};
}

unsafe fn put<T>(out: *mut T, value: T) -> i32 {
    out.write_unaligned(value);
    0
}

const GIB: u64 = 1 << 30;

export! {
    // The functions by which `gpu-device` knows each library.
    nvrtcVersion() { 0 }
    cublasCreate_v2() { 15 }
    cusparseCreate() { 0 }
    curandCreateGenerator() { 0 }
    cusolverDnCreate() { 0 }
    cudnnGetVersion() { 0 }

    // NVML, with the driver's first two GPUs. They have 10 and 20 GiB free.
    nvmlInit_v2() { 0 }
    nvmlInitWithFlags() { 0 }
    nvmlShutdown() { 0 }
    nvmlDeviceGetCount_v2(out: *mut u32) { put(out, 2) }
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut u64) { put(out, 1 + u64::from(index)) }
    nvmlDeviceGetUUID(card: u64, out: *mut u8) {
        let uuid = "GPU-xxxx-xx-xx-xx-xxxxxx\0".replace('x', &format!("a{}", card - 1));
        out.copy_from(uuid.as_ptr(), uuid.len());
        0
    }
    nvmlDeviceGetMemoryInfo(card: u64, out: *mut [u64; 3]) {
        let (total, free) = (24 * GIB, card * 10 * GIB);
        put(out, [total, free, total - free])
    }
}
