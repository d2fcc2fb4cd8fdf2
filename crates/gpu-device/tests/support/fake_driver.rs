//! A stand-in for `libcuda` with three GPUs, whose memory is the host's. The tests build it with rustc.
//!
//! `--cfg stub` makes it the toolkit's stub, and `--cfg old` leaves out the memory pools.
//! `FAKE_DRIVER` in the environment names a way to misbehave. With `FAKE_GPUS` the three are alike,
//! and that file has a word for each: `sound`, `taken` or `miscalculates`.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

const MEMORY: usize = 64 << 20;
static CONTEXTS: AtomicI32 = AtomicI32::new(0);
static STREAMS: AtomicI32 = AtomicI32::new(0);
static FAULT: AtomicI32 = AtomicI32::new(0);
static SHORTAGES: AtomicI32 = AtomicI32::new(0);
static RESERVED: AtomicUsize = AtomicUsize::new(0);
static LAST_OPENED: AtomicUsize = AtomicUsize::new(0);
static HANDLES: AtomicUsize = AtomicUsize::new(0x100);

extern "C" {
    fn malloc(bytes: usize) -> *mut u8;
    fn free(memory: *mut u8);
}

fn told(behaviour: &str) -> bool {
    std::env::var("FAKE_DRIVER").as_deref() == Ok(behaviour)
}

fn role(device: usize) -> Option<String> {
    let roles = std::fs::read_to_string(std::env::var_os("FAKE_GPUS")?).ok()?;
    roles.split_whitespace().nth(device).map(String::from)
}

fn plays(device: usize, behaviour: &str) -> bool {
    role(device).as_deref() == Some(behaviour)
}

/// Reports a fault once as an illegal address, and afterwards as a failed launch.
fn fault() -> i32 {
    FAULT.fetch_update(SeqCst, SeqCst, |code| (code != 0).then_some(719)).unwrap_or(0)
}

unsafe fn put<T>(out: *mut T, value: T) -> i32 {
    out.write(value);
    0
}

unsafe fn allocate(out: *mut *mut u8, bytes: usize) -> i32 {
    if bytes > MEMORY { 2 } else { put(out, malloc(bytes)) }
}

unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
    to.copy_from(from, bytes);
    0
}

macro_rules! export {
    ($($(#[$when:meta])? $name:ident($($argument:tt: $kind:ty),*) $body:block)*) => {$(
        $(#[$when])?
        #[no_mangle]
        unsafe extern "C" fn $name($($argument: $kind),*) -> i32 {
            if cfg!(stub) { 34 } else { $body }
        }
    )*};
}

export! {
    liveContexts() { CONTEXTS.load(SeqCst) }
    poolShortages() { SHORTAGES.load(SeqCst) }
    liveStreams() { STREAMS.load(SeqCst) }

    cuInit() { if told("empty") { 100 } else if told("uninitialised") { 3 } else { 0 } }
    cuDriverGetVersion(out: *mut i32) { put(out, 12040) }
    cuGetErrorName(code: i32, out: *mut *const c_char) {
        put(out, if code == 700 { c"CUDA_ERROR_ILLEGAL_ADDRESS" } else { c"CUDA_ERROR_OTHER" }.as_ptr())
    }
    cuGetErrorString(_: i32, out: *mut *const c_char) { put(out, c"the driver's words".as_ptr()) }

    cuDeviceGetCount(out: *mut i32) { put(out, 3) }
    cuDeviceGet(out: *mut i32, ordinal: i32) { put(out, ordinal) }
    cuDeviceGetName(out: *mut u8) { copy(out, c"Fake GPU".as_ptr().cast(), 9) }
    cuDeviceTotalMem_v2(out: *mut usize) { put(out, MEMORY) }
    cuDeviceGetUuid(out: *mut [u8; 16], device: u8) { put(out, [0xa0 + device; 16]) }
    cuDeviceGetUuid_v2(out: *mut [u8; 16], device: u8) { put(out, [if device == 2 && role(2).is_none() { 0xee } else { 0xa0 + device }; 16]) }
    cuDeviceGetAttribute(out: *mut i32, attribute: i32, device: i32) {
        put(out, match attribute {
            13 => 1_980_000,
            16 => 132,
            20 if device == 1 => 3,
            33 => 0x3b + device,
            75 if role(0).is_some() => 9,
            75 => [9, 6, 99][device as usize],
            87 => 2,
            115 => 1,
            _ => 0,
        })
    }

    cuDevicePrimaryCtxRetain(out: *mut usize, device: u8) {
        if device == 1 && told("taken") || plays(device.into(), "taken") { return 46; }
        LAST_OPENED.store(device.into(), SeqCst);
        CONTEXTS.fetch_add(1, SeqCst);
        put(out, 0x10 + device as usize)
    }
    cuDevicePrimaryCtxRelease_v2() { CONTEXTS.fetch_sub(1, SeqCst); 0 }
    cuCtxGetCurrent(out: *mut usize) { put(out, 0) }
    cuCtxSetCurrent() { 0 }
    cuCtxDestroy_v2() { 0 }
    cuCtxGetDevice(out: *mut i32) { put(out, 0) }
    cuCtxSynchronize() { fault() }

    cuStreamCreate(out: *mut usize) { STREAMS.fetch_add(1, SeqCst); put(out, HANDLES.fetch_add(1, SeqCst)) }
    cuStreamDestroy_v2() { STREAMS.fetch_sub(1, SeqCst); 0 }
    cuStreamQuery() { fault() }
    cuStreamSynchronize() { fault() }
    cuStreamWaitEvent() { 0 }
    cuEventCreate(out: *mut usize) { put(out, HANDLES.fetch_add(1, SeqCst)) }
    cuEventDestroy_v2() { 0 }
    cuEventRecord() { 0 }
    cuEventQuery() { 0 }
    cuEventSynchronize() { 0 }
    cuEventElapsedTime(out: *mut f32) { put(out, 2.0) }
    cuEventElapsedTime_v2(out: *mut f32) { put(out, 2.0) }

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { put(free, MEMORY / 2) + put(total, MEMORY) }
    cuMemAlloc_v2(out: *mut *mut u8, bytes: usize) { allocate(out, bytes) }
    cuMemAllocAsync(out: *mut *mut u8, bytes: usize) { allocate(out, bytes) }
    cuMemAllocFromPoolAsync(out: *mut *mut u8, bytes: usize) {
        // As with the real one, a request that fails leaves the pool holding all that was free.
        if bytes > MEMORY / 2 || told("fragmented") {
            RESERVED.store(MEMORY / 2, SeqCst);
            SHORTAGES.fetch_add(1, SeqCst);
            return 2;
        }
        allocate(out, bytes)
    }
    cuMemHostAlloc(out: *mut *mut u8, bytes: usize) { allocate(out, bytes) }
    cuMemFree_v2(memory: *mut u8) { free(memory); 0 }
    cuMemFreeAsync(memory: *mut u8) { free(memory); 0 }
    cuMemFreeHost(memory: *mut u8) { free(memory); 0 }
    #[cfg(not(old))]
    cuMemPoolCreate() { 0 }
    cuMemPoolDestroy() { 0 }
    cuMemPoolTrimTo(_: usize, keep: usize) { RESERVED.fetch_min(keep, SeqCst); 0 }
    cuMemPoolSetAttribute() { 0 }
    cuMemPoolGetAttribute(_: usize, _: i32, out: *mut usize) { put(out, RESERVED.load(SeqCst)) }
    cuMemsetD8Async(to: *mut u8, value: u8, bytes: usize) { to.write_bytes(value, bytes); 0 }
    cuMemsetD32Async(to: *mut u32, value: u32, len: usize) { std::slice::from_raw_parts_mut(to, len).fill(value); 0 }
    cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { copy(to, from, bytes) }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { copy(to, from, bytes) }
    cuMemcpyDtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize) { copy(to, from, bytes) }

    cuModuleLoadData() { 0 }
    cuModuleUnload() { 0 }
    cuModuleGetFunction() { 0 }
    cuLaunchKernel(_: usize, rows: u32, _: u32, _: u32, columns: u32, _: u32, _: u32, _: u32, _: usize, arguments: *const *const c_void) {
        let [left, right, product] = [0, 1, 2].map(|at| *(*arguments.add(at)).cast::<*mut f32>());
        let depth = *(*arguments.add(3)).cast::<u32>();
        let term = |at: u32, k: u32| *left.add((at / columns * depth + k) as usize) * *right.add((k * columns + at % columns) as usize);
        for at in 0..rows * columns {
            *product.add(at as usize) = (0..depth).map(|k| term(at, k)).sum();
        }
        if told("miscalculates") || plays(LAST_OPENED.load(SeqCst), "miscalculates") {
            *product.add((rows * columns - 1) as usize) += 0.25;
        }
        FAULT.store(if told("faults") { 700 } else { 0 }, SeqCst);
        0
    }
}
