//! A softmax over the classes of each sample, for two batch sizes.

use cudnn_tensor::gpu_device::{Device, DevicePtr, DevicePtrMut};
use cudnn_tensor::sys::{
    cudnnSoftmaxAlgorithm_t as Algorithm, cudnnSoftmaxForward, cudnnSoftmaxMode_t as Mode,
};
use cudnn_tensor::{Descriptor, Element, Handle, Layout};

fn main() -> anyhow::Result<()> {
    let device = Device::open(0)?;
    let stream = device.stream()?;
    let cudnn = Handle::for_stream(&stream)?;
    println!("cuDNN {} on {}", cudnn.version(), device.info());

    let scores = [[1.0f32, 2.0, 3.0], [0.0, 0.0, 0.0]];
    let mut tensor = Descriptor::<f32>::new(&Layout::column_major_packed(&[3])?)?;
    for batch in [1, 2] {
        tensor.set_batch(batch)?;
        let input = device
            .allocator()
            .copy_of(&stream, scores[..batch].as_flattened())?;
        let mut output = device
            .allocator()
            .zeroed::<f32>(&stream, tensor.layout()?.span())?;
        let ((from, _read), (to, written)) =
            (input.device_ptr(&stream), output.device_ptr_mut(&stream));
        // SAFETY: both buffers hold the tensor, and are freed on the stream that does the work.
        cudnn.call("take a softmax", |handle| unsafe {
            cudnnSoftmaxForward(
                handle,
                Algorithm::CUDNN_SOFTMAX_ACCURATE,
                Mode::CUDNN_SOFTMAX_MODE_CHANNEL,
                f32::one_ptr(),
                tensor.as_raw(),
                from as _,
                f32::zero_ptr(),
                tensor.as_raw(),
                to as _,
            )
        })?;
        drop(written);

        for (row, shares) in scores.iter().zip(output.to_vec()?.chunks(3)) {
            let total: f32 = row.iter().map(|score| score.exp()).sum();
            println!(
                "{row:?} gives {shares:.4?}; the CPU has {:.4?}",
                row.map(|score| score.exp() / total)
            );
        }
    }
    Ok(())
}
