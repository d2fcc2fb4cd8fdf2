//! The driver's functions, for one GPU of compute capability 9.0.

use std::ffi::CStr;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::log::{Call, note};
use super::memory::Access;
use super::modules::{Function, HANDLE_OFFSET, Launch, cubin, linker};
use super::shim::{exports, put};
use super::timeline::{gpu, wait, wait_for_everything};

const CONTEXT: usize = 0x10;
const MEMORY: usize = 1 << 30;
const NOT_READY: usize = 600;
const OUT_OF_RESOURCES: usize = 701;

fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x100);
    NEXT.fetch_add(1, Relaxed)
}

fn queue(
    stream: usize,
    name: &str,
    mut work: impl FnMut(&mut Access<'_>) + Send + 'static,
) -> usize {
    gpu().queue(stream, name, move |memory| {
        work(memory);
        true
    });
    0
}

fn allocate(bytes: usize) -> usize {
    note(Call::Allocate);
    gpu().allocations.allocate(bytes)
}

/// Other streams may use the memory only once they are ordered after this point of `stream`.
fn allocate_on(stream: usize, bytes: usize) -> usize {
    let address = allocate(bytes);
    queue(stream, "an allocation", move |memory| memory.claim(address));
    address
}

fn copy(name: &str, to: usize, from: usize, len: usize, stream: usize) -> usize {
    queue(stream, name, move |memory| {
        let bytes = memory.read(from, len);
        memory.write(to, &bytes);
    })
}

fn is_pinned(address: usize) -> bool {
    gpu().allocations.hold(address)
}

exports! {
    cuInit() { 0 }
    cuDriverGetVersion(out: *mut i32) { put(out, 12000) }
    cuGetErrorName(_: i32, out: *mut *const u8) { put(out, c"CUDA_ERROR_OTHER".as_ptr().cast()) }
    cuGetErrorString(_: i32, out: *mut *const u8) { put(out, c"the test refused it".as_ptr().cast()) }

    cuDeviceGetCount(out: *mut i32) { put(out, 1) }
    cuDeviceGet(out: *mut i32) { put(out, 0) }
    cuDeviceGetName(out: *mut [u8; 9]) { put(out, *b"Recorder\0") }
    cuDeviceTotalMem_v2(out: *mut usize) { put(out, MEMORY) }
    cuDeviceGetUuid(out: *mut [u8; 16]) { put(out, [0xa0; 16]) }
    cuDeviceGetUuid_v2(out: *mut [u8; 16]) { put(out, [0xa0; 16]) }
    cuDeviceGetAttribute(out: *mut i32, attribute: i32) {
        put(out, match attribute {
            75 => 9, // The major compute capability.
            97 => 227 << 10, // The most shared memory of a thread block.
            115 => 1, // Whether there are memory pools.
            _ => 0,
        })
    }

    cuDevicePrimaryCtxRetain(out: *mut usize) { put(out, CONTEXT) }
    cuDevicePrimaryCtxRelease_v2() { 0 }
    cuCtxGetCurrent(out: *mut usize) { put(out, CONTEXT) }
    cuCtxSetCurrent() { 0 }
    cuCtxPushCurrent_v2() { 0 }
    cuCtxPopCurrent_v2() { 0 }
    cuCtxSynchronize() { wait_for_everything(); 0 }

    cuStreamCreate(out: *mut usize) { put(out, new_handle()) }
    cuStreamDestroy_v2() { 0 }
    cuStreamIsCapturing(_: usize, out: *mut i32) { put(out, 0) }
    cuStreamQuery() { panic!("the recorder does not model polls of a stream") }
    cuStreamSynchronize(stream: usize) { wait(|gpu| gpu.end_of_stream(stream)); 0 }
    cuStreamWaitEvent(stream: usize, event: usize) { note(Call::UseEvent); gpu().hold(stream, event); 0 }
    cuEventCreate(out: *mut usize) { note(Call::NewEvent); put(out, new_handle()) }
    cuEventDestroy_v2() { 0 }
    cuEventRecord(event: usize, stream: usize) { note(Call::UseEvent); gpu().record(event, stream); 0 }
    cuEventQuery(event: usize) { if gpu().poll(event) { 0 } else { NOT_READY } }
    cuEventSynchronize(event: usize) { wait(|gpu| gpu.recording(event)); 0 }
    cuEventElapsedTime() { panic!("the recorder has no time") }

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { put(free, MEMORY) + put(total, MEMORY) }
    cuMemPoolCreate(out: *mut usize) { put(out, new_handle()) }
    cuMemPoolDestroy() { 0 }
    cuMemPoolTrimTo() { 0 }
    cuMemPoolSetAttribute() { 0 }
    cuMemPoolGetAttribute(_: usize, _: i32, out: *mut usize) { put(out, 0) }
    cuMemAlloc_v2(out: *mut usize, bytes: usize) { put(out, allocate(bytes)) }
    cuMemHostAlloc(out: *mut usize, bytes: usize) { put(out, allocate(bytes)) }
    cuMemAllocAsync(out: *mut usize, bytes: usize, stream: usize) { put(out, allocate_on(stream, bytes)) }
    cuMemAllocFromPoolAsync(out: *mut usize, bytes: usize, _: usize, stream: usize) {
        put(out, allocate_on(stream, bytes))
    }
    cuMemFree_v2(address: usize) { gpu().free_now(address); 0 }
    cuMemFreeHost(address: usize) { gpu().free_now(address); 0 }
    cuMemFreeAsync(address: usize, stream: usize) { queue(stream, "a free", move |memory| memory.free(address)) }

    cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) {
        queue(stream, "a fill", move |memory| memory.write(to, &vec![value; len]))
    }
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        copy("a copy on the GPU", to, from, len, stream)
    }
    cuMemcpy2DAsync_v2(how: *const [usize; 16], stream: usize) {
        let [_, _, _, _, from, _, from_pitch, _, _, _, _, to, _, to_pitch, len, rows] = *how;
        (0..rows).map(|row| copy("a copy of rows", to + row * to_pitch, from + row * from_pitch, len, stream)).sum()
    }
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        const NAME: &str = "a copy to the GPU";
        note(Call::ToDevice { stream, bytes: len });
        if is_pinned(from) {
            return copy(NAME, to, from, len, stream);
        }
        // The driver takes its own copy of ordinary memory before it returns.
        let bytes = slice::from_raw_parts(from as *const u8, len).to_vec();
        queue(stream, NAME, move |memory| memory.write(to, &bytes))
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        const NAME: &str = "a copy to the host";
        note(Call::ToHost { stream, bytes: len });
        if is_pinned(to) {
            return copy(NAME, to, from, len, stream);
        }
        // A copy to ordinary memory has ended when the driver returns.
        queue(stream, NAME, move |memory| (to as *mut u8).copy_from(memory.read(from, len).as_ptr(), len));
        wait(|gpu| gpu.end_of_stream(stream));
        0
    }

    cuLinkCreate_v2(_: u32, _: usize, _: usize, out: *mut usize) {
        note(Call::Link);
        // A real link is slow, so other threads get to run during it.
        std::thread::sleep(std::time::Duration::from_millis(2));
        let links = &mut linker().links;
        links.push(Default::default());
        put(out, links.len())
    }
    cuLinkAddData_v2(link: usize, _: i32, text: *const u8) {
        let ptx = CStr::from_ptr(text.cast()).to_str().unwrap();
        linker().links[link - 1] = (ptx.into(), cubin(ptx, link));
        0
    }
    cuLinkComplete(link: usize, out: *mut *const u8, len: *mut usize) {
        let (_, cubin) = &linker().links[link - 1];
        put(out, cubin.as_ptr()) + put(len, cubin.len())
    }
    cuLinkDestroy() { 0 }
    cuModuleLoadData(out: *mut usize, cubin: *const u8) {
        put(out, cubin.add(HANDLE_OFFSET).cast::<usize>().read_unaligned())
    }
    cuModuleUnload() { 0 }
    cuModuleGetFunction(out: *mut usize, module: usize, name: *const u8) {
        let (mut linker, name) = (linker(), CStr::from_ptr(name.cast()).to_str().unwrap());
        let function = Function::find(&linker.links[module - 1].0, name);
        linker.functions.push(function);
        put(out, linker.functions.len())
    }
    cuFuncGetAttribute(out: *mut i32, attribute: i32, function: usize) {
        put(out, match attribute {
            0 => linker().functions[function - 1].most_threads,
            8 => 48 << 10, // The dynamic shared memory that a launch may have without asking.
            _ => 0,
        })
    }
    cuFuncSetAttribute() { 0 }
    cuLaunchKernel(
        function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        shared_bytes: u32, stream: usize, arguments: *const *const u8
    ) {
        let mut linker = linker();
        let accepted = linker.launches_before_refusal.take();
        if accepted == Some(0) {
            return OUT_OF_RESOURCES;
        }
        linker.launches_before_refusal = accepted.map(|accepted| accepted - 1);
        let (function, kernels) = (linker.functions[function - 1].clone(), linker.kernels.unwrap());
        let argument = |(index, &len)| slice::from_raw_parts(*arguments.add(index), len).to_vec();
        let launch = Launch {
            ptx: function.ptx,
            kernel: function.name.clone(),
            thread_blocks: (gx * gy * gz) as usize,
            threads: (bx * by * bz) as usize,
            shared_bytes: shared_bytes as usize,
            arguments: function.parameter_bytes.iter().enumerate().map(argument).collect(),
        };
        note(Call::Launch { stream, kernel: function.name.clone() });
        queue(stream, &function.name, move |memory| kernels(&launch, memory))
    }
}
