//! How buffers order their uses, as the recording driver sees it, and the recorder's own checks.

use std::sync::Arc;

use gpu_device::{CudaStream, Device, DevicePtr, ForeignSlice, PinnedBuffer};

use crate::recorder::{self, Access, Call, Launch, calls_of};

fn no_kernels(launch: &Launch, _: &mut Access<'_>) {
    panic!("{} was launched", launch.kernel);
}

fn open() -> (Device, [Arc<CudaStream>; 3]) {
    let device = Device::open(0).unwrap();
    let streams = [(); 3].map(|()| device.context().new_stream().unwrap());
    (device, streams)
}

/// The first `len` bytes at `buffer`, with nothing to order or bound their uses.
fn untracked(buffer: &impl DevicePtr<u8>, len: usize) -> ForeignSlice<u8> {
    let stream = buffer.stream();
    // SAFETY: the recorder checks each use, and ends the test before a wrong one happens.
    unsafe { ForeignSlice::new(stream, buffer.device_ptr(stream).0, len) }
}

#[test]
fn the_recorder_finds_two_streams_that_nothing_orders() {
    recorder::run_to_complaint("a fill races with a fill", no_kernels, || {
        let (device, [first, second, _]) = open();
        let buffer = device.allocator().zeroed::<u8>(&first, 8).unwrap();
        second.memset_zeros(&mut untracked(&buffer, 8)).unwrap();
    });
}

#[test]
fn the_recorder_finds_work_that_leaves_its_allocation() {
    recorder::run_to_complaint("uses bytes 0..9 of 8", no_kernels, || {
        let (device, [stream, ..]) = open();
        let buffer = device.allocator().zeroed::<u8>(&stream, 8).unwrap();
        stream.memset_zeros(&mut untracked(&buffer, 9)).unwrap();
    });
}

#[test]
fn the_recorder_finds_a_use_of_freed_memory() {
    recorder::run_to_complaint("a fill uses memory that was freed", no_kernels, || {
        let (device, [stream, ..]) = open();
        let mut stale = untracked(&device.allocator().zeroed::<u8>(&stream, 8).unwrap(), 8);
        stream.memset_zeros(&mut stale).unwrap();
    });
}

#[test]
fn the_recorder_runs_a_copy_only_when_the_host_waits_for_it() {
    recorder::run(no_kernels, || {
        let (device, [stream, ..]) = open();
        let source = stream.clone_htod(&[7_u8]).unwrap();
        let mut pinned = PinnedBuffer::zeroed(device.context(), 1).unwrap();
        pinned.copy_from_device(&stream, &source).unwrap();
        // SAFETY: the buffer holds one byte, and the recorder has no thread that could write it.
        assert_eq!(unsafe { pinned.as_ptr().read() }, 0);
        assert!(!pinned.is_ready().unwrap());
        let (byte, log) = calls_of(|| pinned.as_slice().unwrap()[0]);
        assert_eq!((byte, log.count(Call::Block)), (7, 1));
    });
}

#[test]
fn a_device_buffer_orders_its_write_and_its_drop_after_every_reader_without_blocking() {
    recorder::run(no_kernels, || {
        let (device, [home, first, second]) = open();
        let mut buffer = device.allocator().copy_of(&home, &[7_u8; 8]).unwrap();
        let (copies, log) = calls_of(|| {
            let before = [&first, &second].map(|stream| stream.clone_dtod(&buffer).unwrap());
            home.memset_zeros(&mut buffer).unwrap();
            let after = [&first, &second].map(|stream| stream.clone_dtod(&buffer).unwrap());
            drop(buffer);
            [before, after]
        });
        assert_eq!(log.count(Call::Block), 0);
        for (copies, expected) in copies.iter().zip([7, 0]) {
            for copy in copies {
                assert_eq!(home.clone_dtoh(copy).unwrap(), [expected; 8]);
            }
        }
    });
}

#[test]
fn a_pinned_buffer_orders_its_copies_on_any_streams_and_outlives_them() {
    recorder::run(no_kernels, || {
        let (device, [first, second, _]) = open();
        let source = first.clone_htod(&[7_u8; 8]).unwrap();
        let mut target = second.alloc_zeros::<u8>(8).unwrap();
        let mut pinned = PinnedBuffer::zeroed(device.context(), 8).unwrap();
        let ((), log) = calls_of(|| {
            pinned.copy_from_device(&first, &source).unwrap();
            pinned.copy_to_device(&second, &mut target).unwrap();
        });
        assert_eq!(log.count(Call::Block), 0);
        drop(pinned);
        assert_eq!(second.clone_dtoh(&target).unwrap(), [7; 8]);
    });
}
