//! Operations of the classic API, each at several batch sizes through the same descriptors.

use std::ptr::null_mut;

use cudnn_tensor::{Descriptor, Element, Handle, Layout, check, sys};
use gpu_device::Device;

use crate::tensor::{Real, Tensor, correlate, indices};

/// Calls `run` with the descriptors of the input and output, and tensors for them.
fn for_each_batch<T: Real>(
    device: &Device,
    layouts: [Layout; 2],
    run: impl Fn(&Handle, [sys::cudnnTensorDescriptor_t; 2], [Tensor<T>; 2]),
) {
    let handle = Handle::for_stream(&device.stream().unwrap()).unwrap();
    let mut descriptors = layouts.map(|layout| Descriptor::<T>::new(&layout).unwrap());
    for batch in [1, 5, 2] {
        descriptors
            .iter_mut()
            .for_each(|descriptor| descriptor.set_batch(batch).unwrap());
        let tensors =
            layouts.map(|layout| Tensor::sample(device, layout.with_batch(batch).unwrap()));
        run(
            &handle,
            descriptors.each_ref().map(Descriptor::as_raw),
            tensors,
        );
    }
}

pub(crate) fn softmax<T: Real>(device: &Device) {
    let padded_rows = Layout::column_major(&[3, 2, 7], &[1, 4, 8]).unwrap();
    let vector = Layout::column_major_packed(&[10]).unwrap();
    for layouts in [
        [padded_rows, Layout::nchw([1, 7, 2, 3]).unwrap()],
        [vector; 2],
    ] {
        for_each_batch::<T>(device, layouts, |handle, [from, to], [input, output]| {
            let (algorithm, mode) = (
                sys::cudnnSoftmaxAlgorithm_t::CUDNN_SOFTMAX_ACCURATE,
                sys::cudnnSoftmaxMode_t::CUDNN_SOFTMAX_MODE_CHANNEL,
            );
            // SAFETY: each buffer holds its tensor.
            let run = |raw| unsafe {
                sys::cudnnSoftmaxForward(
                    raw,
                    algorithm,
                    mode,
                    T::one_ptr(),
                    from,
                    input.ptr(),
                    T::zero_ptr(),
                    to,
                    output.ptr(),
                )
            };
            handle.call("take a softmax", run).unwrap();
            output.assert_is(0.0, |[n, c, h, w]| {
                let weight = |c| input.initial([n, c, h, w]).exp();
                weight(c) / (0..input.dims()[1]).map(weight).sum::<f64>()
            });
        });
    }
}

pub(crate) fn change_layout<T: Real>(device: &Device) {
    let layouts = [Layout::nchw, Layout::nhwc].map(|format| format([1, 3, 4, 5]).unwrap());
    for_each_batch::<T>(device, layouts, |handle, [from, to], [input, output]| {
        // SAFETY: each buffer holds its tensor.
        let run = |raw| unsafe {
            sys::cudnnTransformTensor(
                raw,
                T::one_ptr(),
                from,
                input.ptr(),
                T::zero_ptr(),
                to,
                output.ptr(),
            )
        };
        handle.call("change the layout", run).unwrap();
        let [n, c, h, w] = input.dims();
        let pixel_by_pixel: Vec<_> = indices([n, h, w, c])
            .map(|[n, h, w, c]| input.initial([n, c, h, w]))
            .collect();
        assert_eq!(output.download(), pixel_by_pixel);
    });
}

pub(crate) fn convolve<T: Real>(device: &Device) {
    let filter = Tensor::<T>::sample(device, Layout::nchw([4, 3, 3, 2]).unwrap());
    let (mut weights, mut convolution) = (null_mut(), null_mut());
    cudnn_tensor::version().unwrap();
    // SAFETY: the calls get fresh descriptors, and four sizes.
    let statuses = unsafe {
        let (format, mode) = (
            sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW,
            sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
        );
        [
            sys::cudnnCreateFilterDescriptor(&mut weights),
            sys::cudnnSetFilterNdDescriptor(
                weights,
                T::DATA_TYPE,
                format,
                4,
                [4, 3, 3, 2].as_ptr(),
            ),
            sys::cudnnCreateConvolutionDescriptor(&mut convolution),
            sys::cudnnSetConvolution2dDescriptor(
                convolution,
                0,
                0,
                1,
                1,
                1,
                1,
                mode,
                T::Scale::DATA_TYPE,
            ),
        ]
    };
    statuses
        .into_iter()
        .for_each(|status| check(status, "describe a convolution").unwrap());

    let layouts = [[7, 6, 3], [6, 4, 4]].map(|shape| Layout::column_major_packed(&shape).unwrap());
    for_each_batch::<T>(device, layouts, |handle, [from, to], [input, output]| {
        let (algorithm, mut bytes) = (
            sys::cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
            0,
        );
        // SAFETY: the call writes one size.
        let size = |raw| unsafe {
            sys::cudnnGetConvolutionForwardWorkspaceSize(
                raw,
                from,
                weights,
                convolution,
                to,
                algorithm,
                &mut bytes,
            )
        };
        handle.call("size a workspace", size).unwrap();
        let work = Tensor::<T>::sample(device, Layout::row_major_packed(&[bytes + 1]).unwrap());
        // SAFETY: each buffer holds its tensor, and the workspace is large enough.
        let run = |raw| unsafe {
            sys::cudnnConvolutionForward(
                raw,
                T::one_ptr(),
                from,
                input.ptr(),
                weights,
                filter.ptr(),
                convolution,
                algorithm,
                work.ptr(),
                bytes,
                T::zero_ptr(),
                to,
                output.ptr(),
            )
        };
        handle.call("convolve", run).unwrap();
        output.assert_is(1.0, |index| correlate(&input, &filter, index));
    });
    // SAFETY: nothing uses them any more.
    unsafe {
        sys::cudnnDestroyFilterDescriptor(weights);
        sys::cudnnDestroyConvolutionDescriptor(convolution);
    }
}
