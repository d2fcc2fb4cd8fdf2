//! Real operations through the descriptors, against the CPU.

mod classic;
mod graph;
mod tensor;

use cudnn_tensor::{Descriptor, Element, Error, Handle, Layout, sys};
use gpu_device::Device;

fn open() -> Device {
    Device::open(0).unwrap()
}

macro_rules! for_each_type {
    ($($test:ident: $run:ident),*) => {$(
        mod $test {
            for_each_type!(@ $run, f32 f32, f64 f64, f16 half::f16, bf16 half::bf16);
        }
    )*};
    (@ $run:ident, $($name:ident $element:ty),*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            crate::classic::$run::<$element>(&crate::open());
        }
    )*};
}

for_each_type!(softmax: softmax, nchw_to_nhwc: change_layout, convolution: convolve);

#[test]
#[ignore = "needs a GPU"]
fn two_threads_work_at_once_with_handles_of_their_own() {
    let (device, both_started) = (open(), std::sync::Barrier::new(2));
    let work = || {
        let raw = Handle::for_stream(&device.stream().unwrap()).and_then(|handle| handle.bind());
        both_started.wait();
        for _ in 0..5 {
            classic::convolve::<f32>(&device);
            classic::softmax::<half::f16>(&device);
            classic::change_layout::<f64>(&device);
        }
        raw.unwrap().addr()
    };
    let [first, second] = std::thread::scope(|threads| {
        [threads.spawn(work), threads.spawn(work)].map(|thread| thread.join().unwrap())
    });
    assert_ne!(first, second);
}

#[test]
#[ignore = "needs a GPU"]
fn one_handle_follows_each_callers_stream() {
    let [first, second] =
        [open(), open()].map(|device| Handle::for_stream(&device.stream().unwrap()).unwrap());
    assert_eq!(first.bind(), second.bind());
    assert_eq!(first.version().major(), 9);
    for handle in [&first, &second, &first] {
        let mut bound = std::ptr::null_mut();
        // SAFETY: the call writes one stream.
        handle
            .call("read the stream", |raw| unsafe {
                sys::cudnnGetStream(raw, &mut bound)
            })
            .unwrap();
        assert_eq!(bound.addr(), handle.stream().cu_stream().addr());
    }
    Handle::release(first.stream().context());
    assert_ne!(
        Handle::for_stream(first.stream()).unwrap().bind(),
        first.bind()
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_operation_is_explained_and_harmless() {
    let device = open();
    let layouts = [3, 4].map(|channels| Layout::nchw([1, channels, 2, 2]).unwrap());
    let [from, to] = layouts.map(|layout| Descriptor::<f32>::new(&layout).unwrap());
    let [input, output] = layouts.map(|layout| tensor::Tensor::<f32>::sample(&device, layout));
    // SAFETY: each buffer holds its tensor.
    let refused =
        Handle::for_stream(&device.stream().unwrap())
            .unwrap()
            .call("copy", |raw| unsafe {
                sys::cudnnTransformTensor(
                    raw,
                    f32::one_ptr(),
                    from.as_raw(),
                    input.ptr(),
                    f32::zero_ptr(),
                    to.as_raw(),
                    output.ptr(),
                )
            });
    assert!(
        matches!(&refused, Err(Error::Cudnn { explanation, .. }) if !explanation.is_empty()),
        "{refused:?}"
    );
    classic::softmax::<f32>(&device);
}
