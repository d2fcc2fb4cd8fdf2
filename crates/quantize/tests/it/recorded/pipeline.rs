//! The pipeline on a GPU.

use std::sync::Arc;

use bytemuck::Pod;
use quantize::gpu_device::cudarc::driver::DeviceRepr;
use quantize::gpu_device::{CudaSlice, DeviceBuffer, DevicePtr, PinnedBuffer};
use quantize::pipeline::{InPlace, Output, Pending, Pipeline, PipelineOptions};
use quantize::{Codec, Decode, DeviceResidual, Encode, Gpu, Layout};

use super::recorder::{self, Call, calls_of};
use super::{Rig, filled, handle, recorded};

const LEN: usize = 3000;

fn layout() -> Layout {
    Layout::new::<f32>(Codec::Rot4, &[LEN]).unwrap()
}

impl Rig {
    fn pipeline(&self, options: PipelineOptions) -> Pipeline<Gpu> {
        options
            .gpu(&self.gpu, self.device.allocator(), &self.stream)
            .unwrap()
    }

    /// One that runs its kernels on the caller's stream, and one that has a stream for them.
    fn pipelines(&self) -> [Pipeline<Gpu>; 2] {
        [false, true]
            .map(|dedicated| self.pipeline(PipelineOptions::new().dedicated_stream(dedicated)))
    }

    fn pinned<T: Pod>(&self, len: usize, byte: u8) -> PinnedBuffer<T> {
        PinnedBuffer::from_slice(self.device.context(), &filled(len, byte)).unwrap()
    }

    /// The packed bytes, the residual and the decoded values that `Gpu` gives with no pipeline.
    fn direct(&self, byte: u8) -> [Vec<u8>; 3] {
        let (Self { gpu, stream, .. }, layout) = (self, layout());
        let (mut values, mut residual) =
            (self.buffer::<f32>(LEN, byte), self.buffer::<f32>(LEN, 0));
        let mut packed = self.buffer::<u8>(layout.packed_len(), 0);
        let feedback = DeviceResidual::InPlace(&mut residual);
        gpu.encode(stream, Encode::new(&layout), &values, feedback, &mut packed)
            .unwrap();
        gpu.decode(stream, Decode::new(&layout), &packed, &mut values)
            .unwrap();
        [
            self.bytes(&packed),
            self.bytes(&residual),
            self.bytes(&values),
        ]
    }

    /// Starts an encode from pinned memory to pinned memory, which uses all three streams.
    fn start(
        &self,
        pipeline: &Pipeline<Gpu>,
    ) -> Pending<(PinnedBuffer<f32>, (), PinnedBuffer<u8>)> {
        let (values, packed) = (self.pinned(LEN, 1), self.pinned(layout().packed_len(), 0));
        pipeline
            .encode(Encode::new(&layout()), values, (), packed)
            .unwrap()
    }
}

/// A kind of buffer. Device buffers are filled and read on streams that the pipeline does not know.
trait Kind<T: Pod>: Output<Gpu, T> {
    fn make(rig: &Rig, len: usize, byte: u8) -> Self;
    fn read(&self, rig: &Rig) -> Vec<u8>;
}

fn read_elsewhere<T: Value>(rig: &Rig, buffer: &impl DevicePtr<T>) -> Vec<u8> {
    bytemuck::cast_slice(&rig.new_stream().clone_dtoh(buffer).unwrap()).to_vec()
}

trait Value: Pod + Send + Sync + DeviceRepr {}
impl Value for u8 {}
impl Value for f32 {}

impl<T: Value> Kind<T> for CudaSlice<T> {
    fn make(rig: &Rig, len: usize, byte: u8) -> Self {
        rig.new_stream()
            .clone_htod(&filled::<T>(len, byte))
            .unwrap()
    }

    fn read(&self, rig: &Rig) -> Vec<u8> {
        read_elsewhere(rig, self)
    }
}

impl<T: Value> Kind<T> for DeviceBuffer<T> {
    fn make(rig: &Rig, len: usize, byte: u8) -> Self {
        let mut buffer = rig.device.allocator().zeroed(&rig.stream, len).unwrap();
        rig.new_stream()
            .memcpy_htod(&filled::<T>(len, byte), &mut buffer)
            .unwrap();
        buffer
    }

    fn read(&self, rig: &Rig) -> Vec<u8> {
        read_elsewhere(rig, self)
    }
}

impl<T: Value> Kind<T> for PinnedBuffer<T> {
    fn make(rig: &Rig, len: usize, byte: u8) -> Self {
        rig.pinned(len, byte)
    }

    fn read(&self, _: &Rig) -> Vec<u8> {
        bytemuck::cast_slice(self.as_slice().unwrap()).to_vec()
    }
}

fn end<B>(call: Pending<B>, detach: bool) -> B {
    if detach { call.detach() } else { call.wait() }.unwrap()
}

/// Queues more round trips than there are staging buffers before it reads any result.
fn check_round_trips<V: Kind<f32>, P: Kind<u8>>(rig: &Rig) {
    let (layout, bytes) = (layout(), [1, 2, 3, 4, 5, 6]);
    let expected = bytes.map(|byte| rig.direct(byte));
    for pipeline in rig.pipelines() {
        for detach in [false, true] {
            let (results, log) = calls_of(|| {
                bytes.map(|byte| {
                    let (values, residual) =
                        (V::make(rig, LEN, byte), InPlace(V::make(rig, LEN, 0)));
                    let packed = P::make(rig, layout.packed_len(), 0);
                    let call = pipeline.encode(Encode::new(&layout), values, residual, packed);
                    let (values, InPlace(residual), packed) = end(call.unwrap(), detach);
                    let call = pipeline.decode(Decode::new(&layout), packed, values);
                    (end(call.unwrap(), detach), residual)
                })
            });
            assert_eq!(log.count(Call::Block), if detach { 0 } else { 12 });
            pipeline.trim();
            for (((packed, values), residual), expected) in results.iter().zip(&expected) {
                assert!([packed.read(rig), residual.read(rig), values.read(rig)] == *expected);
            }
        }
    }
}

#[test]
fn every_kind_of_buffer_gets_the_bytes_of_a_direct_call_and_only_wait_blocks() {
    recorded(|rig| {
        check_round_trips::<CudaSlice<f32>, PinnedBuffer<u8>>(rig);
        check_round_trips::<DeviceBuffer<f32>, CudaSlice<u8>>(rig);
        check_round_trips::<PinnedBuffer<f32>, DeviceBuffer<u8>>(rig);
        check_round_trips::<PinnedBuffer<f32>, PinnedBuffer<u8>>(rig);
    });
}

#[test]
fn a_shared_input_of_detached_calls_is_freed_only_after_their_kernels() {
    recorded(|rig| {
        let ([_, pipeline], layout, [expected, ..]) = (rig.pipelines(), layout(), rig.direct(1));
        let packed = Arc::new(rig.stream.clone_htod(&expected).unwrap());
        let outputs = [(); 2].map(|()| {
            let call = pipeline.decode(
                Decode::new(&layout),
                packed.clone(),
                rig.pinned::<f32>(LEN, 0),
            );
            call.unwrap().detach().unwrap().1
        });
        drop(packed);
        let [.., decoded] = rig.direct(1);
        assert!(outputs.iter().all(|output| output.read(rig) == decoded));
    });
}

#[test]
fn each_copy_has_its_own_stream_and_moves_only_the_bytes_of_the_call() {
    recorded(|rig| {
        for pipeline in rig.pipelines() {
            let (layout, packed_len) = (layout(), layout().packed_len());
            let [inputs, output] = [(); 2].map(|()| rig.pinned::<u8>(5 * packed_len, 1));
            let (from, to) = (Decode::new(&layout).inputs(2), Encode::new(&layout));
            let (_call, log) = calls_of(|| {
                pipeline
                    .recode::<f32, _, _, _>(from, inputs, to, (), output)
                    .unwrap()
            });
            let expected = [
                Call::ToDevice {
                    stream: handle(pipeline.assign_stream()),
                    bytes: 2 * packed_len,
                },
                Call::Launch {
                    stream: handle(pipeline.compute_stream()),
                    kernel: "recode_blocks".into(),
                },
                Call::ToHost {
                    stream: handle(pipeline.fetch_stream()),
                    bytes: packed_len,
                },
            ];
            assert_eq!(log.work(), expected);
        }
    });
}

#[test]
fn streams_wait_for_each_other_only_where_they_must() {
    recorded(|rig| {
        let pipeline = rig.pipeline(PipelineOptions::new().dedicated_stream(true));
        let streams = [
            &rig.stream,
            pipeline.assign_stream(),
            pipeline.compute_stream(),
            pipeline.fetch_stream(),
        ];
        let [caller, assign, compute, fetch] = streams.map(|stream| handle(stream));
        let _callers_work = rig.buffer::<u8>(1, 0);
        let call = rig.start(&pipeline);
        assert!(recorder::follows(compute, caller));
        for (later, earlier) in [
            (assign, caller),
            (assign, compute),
            (caller, compute),
            (compute, fetch),
        ] {
            assert!(!recorder::follows(later, earlier));
        }
        call.order_before(&rig.stream).unwrap();
        assert!(recorder::follows(caller, fetch));
    });
}

#[test]
fn a_call_is_done_once_its_last_copy_is_and_dropping_it_waits_for_that() {
    recorded(|rig| {
        for pipeline in rig.pipelines() {
            let call = rig.start(&pipeline);
            pipeline.compute_stream().synchronize().unwrap();
            assert!(!call.is_done().unwrap());
            pipeline.fetch_stream().synchronize().unwrap();
            assert!(call.is_done().unwrap());

            let layout = layout();
            let (values, packed) = (
                rig.buffer::<f32>(LEN, 1),
                rig.buffer::<u8>(layout.packed_len(), 0),
            );
            drop(
                pipeline
                    .encode(Encode::new(&layout), values, (), packed)
                    .unwrap(),
            );
        }
    });
}

#[test]
fn a_synchronous_call_leaves_the_whole_gpu_idle() {
    recorded(|rig| {
        let pipeline = rig.pipeline(PipelineOptions::new().synchronous(true));
        let _other_work = rig.new_stream().alloc_zeros::<u8>(1).unwrap();
        let call = rig.start(&pipeline);
        assert!(recorder::is_idle() && call.is_done().unwrap());
    });
}

#[test]
fn the_steady_state_makes_five_event_calls_and_allocates_nothing() {
    recorded(|rig| {
        for (pipeline, event_calls) in rig.pipelines().into_iter().zip([5, 7]) {
            let layout = layout();
            let values = rig
                .device
                .allocator()
                .zeroed::<f32>(&rig.stream, LEN)
                .unwrap();
            let step = |(values, (), packed)| {
                let call = pipeline.encode(Encode::new(&layout), values, (), packed);
                call.unwrap().wait().unwrap()
            };
            let warm = step((values, (), rig.pinned::<u8>(layout.packed_len(), 0)));
            let (_buffers, log) = calls_of(|| step(warm));
            let counts =
                [Call::UseEvent, Call::NewEvent, Call::Allocate].map(|call| log.count(call));
            assert_eq!(counts, [event_calls, 0, 0]);
        }
    });
}

#[test]
fn detached_calls_share_four_staging_buffers_however_far_ahead_the_host_runs() {
    recorded(|rig| {
        for pipeline in rig.pipelines() {
            let (layout, mut allocations) = (layout(), 0);
            let results = [(); 20].map(|()| {
                let (values, packed) = (
                    rig.buffer::<f32>(LEN, 1),
                    rig.pinned::<u8>(layout.packed_len(), 0),
                );
                let (call, log) =
                    calls_of(|| pipeline.encode(Encode::new(&layout), values, (), packed));
                allocations += log.count(Call::Allocate);
                call.unwrap().detach().unwrap()
            });
            assert_eq!(allocations, 4);
            drop((pipeline, results));
        }
    });
}

#[test]
fn padding_reaches_the_host_as_zeros_from_a_used_staging_buffer() {
    recorded(|rig| {
        let [pipeline, _] = rig.pipelines();
        rig.start(&pipeline).wait().unwrap();
        let mut builder = Layout::builder::<f32>();
        let padded = builder
            .tensor(Codec::Exact, &[2])
            .unwrap()
            .pad(64)
            .unwrap()
            .build();
        let (values, packed) = (rig.buffer::<f32>(2, 1), rig.pinned::<u8>(72, 9));
        let call = pipeline.encode(Encode::new(&padded), values, (), packed);
        assert_eq!(
            call.unwrap().wait().unwrap().2.as_slice().unwrap()[8..],
            [0; 64]
        );
    });
}

#[test]
fn a_call_that_fails_halfway_leaves_nothing_running_and_the_next_one_works() {
    recorded(|rig| {
        let mut builder = Layout::builder::<f32>();
        builder
            .append(&layout())
            .unwrap()
            .tensor(Codec::Cntk1, &[64])
            .unwrap();
        let two_launches = builder.build();
        for (pipeline, accepted) in rig.pipelines().into_iter().zip([0, 1]) {
            let values = rig.pinned::<f32>(two_launches.len(), 1);
            let packed = rig.buffer::<u8>(two_launches.packed_len(), 0);
            // Dropping the previous pipeline has queued frees, which are no part of this call.
            rig.device.synchronize().unwrap();
            recorder::refuse_a_launch_after(accepted);
            let failure = pipeline
                .encode(Encode::new(&two_launches), values, (), packed)
                .unwrap_err();
            assert!(recorder::is_idle(), "{failure}");
            let (values, (), packed) = failure.into_parts().1;
            let call = pipeline.encode(Encode::new(&two_launches), values, (), packed);
            call.unwrap().wait().unwrap();
        }
    });
}
