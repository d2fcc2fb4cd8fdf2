//! What waits for what, shown by holding streams up. The sanitizer would run them in turn.

use std::sync::Arc;

use quantize::gpu_device::{CudaSlice, DeviceBuffer, ForeignSlice, PinnedBuffer};
use quantize::pipeline::{InPlace, Pending, Pipeline, PipelineOptions};
use quantize::{Codec, Decode, Encode, Error, Gpu, Layout};

use crate::pipeline_rig::gate::{Gate, is_busy, is_held};
use crate::pipeline_rig::{Kind, Rig, alone, decoded, wave};

const LEN: usize = 8192;

type Buffers = (DeviceBuffer<f32>, PinnedBuffer<u8>);

/// A layout whose kernels are loaded, since loading waits for the whole GPU.
struct Sample {
    layout: Layout,
    values: Vec<f32>,
    packed: Vec<u8>,
    decoded: Vec<f32>,
}

impl Sample {
    fn new(rig: &Rig, phase: f32) -> Self {
        let (layout, values) = (
            Layout::new::<f32>(Codec::Rot4, &[LEN]).unwrap(),
            wave(LEN, phase),
        );
        let (packed, how) = (rig.encoded(&layout, 0, &values, None), Decode::new(&layout));
        rig.gpu
            .decode(
                &rig.stream,
                how,
                &rig.upload(&packed),
                &mut rig.upload(&values),
            )
            .unwrap();
        Self {
            decoded: decoded(how, &packed, &values),
            layout,
            values,
            packed,
        }
    }

    fn to_encode(&self, rig: &Rig) -> Buffers {
        settled(
            rig,
            (
                rig.make(&self.values),
                rig.make(&vec![0; self.packed.len()]),
            ),
        )
    }

    fn to_decode(&self, rig: &Rig) -> Buffers {
        settled(rig, (rig.make(&[0.0; LEN]), rig.make(&self.packed)))
    }

    fn encode(
        &self,
        pipeline: &Pipeline<Gpu>,
        (values, packed): Buffers,
    ) -> Pending<(DeviceBuffer<f32>, (), PinnedBuffer<u8>)> {
        pipeline
            .encode(Encode::new(&self.layout), values, (), packed)
            .unwrap()
    }
}

fn settled<B>(rig: &Rig, buffers: B) -> B {
    rig.device.synchronize().unwrap();
    buffers
}

fn both_streams(rig: &Rig) -> [Pipeline<Gpu>; 2] {
    [false, true].map(|dedicated| rig.pipeline(PipelineOptions::new().dedicated_stream(dedicated)))
}

#[test]
#[ignore = "needs a GPU"]
fn calls_return_at_once_follow_the_caller_and_keep_their_own_results_unsanitized() {
    alone(|rig| {
        let samples = [0.0, 1.0, 2.0].map(|phase| Sample::new(&rig, phase));
        for pipeline in both_streams(&rig) {
            let sources = samples.each_ref().map(|sample| rig.upload(&sample.values));
            let buffers = samples.each_ref().map(|sample| sample.to_decode(&rig));
            let gate = Gate::close(&rig.stream);
            let mut calls = Vec::new();
            for (source, (mut values, packed)) in sources.iter().zip(buffers) {
                rig.stream.memcpy_dtod(source, &mut values).unwrap();
                calls.push(samples[0].encode(&pipeline, (values, packed)));
            }
            assert!(is_held(pipeline.compute_stream()) && is_busy(pipeline.fetch_stream()));
            assert!(calls.iter().all(|call| !call.is_done().unwrap()));
            drop(gate);
            for (call, sample) in calls.into_iter().zip(&samples).rev() {
                assert_eq!(call.wait().unwrap().2.unload(&rig), sample.packed);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn each_stage_has_its_own_stream_and_other_streams_can_wait_unsanitized() {
    alone(|rig| {
        let (sample, other) = (Sample::new(&rig, 0.0), rig.stream.fork().unwrap());
        let [plain, dedicated] = both_streams(&rig);
        let how = Decode::new(&sample.layout);

        let buffers = sample.to_encode(&rig);
        let gate = Gate::close(plain.fetch_stream());
        let call = sample.encode(&plain, buffers);
        call.order_before(&other).unwrap();
        rig.stream.synchronize().unwrap();
        assert!(
            is_held(&other) && !call.is_done().unwrap(),
            "only the copy is left"
        );
        drop(gate);
        other.synchronize().unwrap();
        assert!(call.is_done().unwrap());
        assert_eq!(call.wait().unwrap().2.unload(&rig), sample.packed);

        let (values, packed) = sample.to_decode(&rig);
        let gate = Gate::close(&rig.stream);
        let call = plain.decode(how, packed, values).unwrap();
        plain.assign_stream().synchronize().unwrap();
        assert!(
            !call.is_done().unwrap(),
            "the copy did not wait for the caller"
        );
        drop(gate);
        assert_eq!(call.wait().unwrap().1.unload(&rig), sample.decoded);

        let (values, packed) = sample.to_decode(&rig);
        let gate = Gate::close(dedicated.assign_stream());
        let call = dedicated.decode(how, packed, values).unwrap();
        rig.stream.synchronize().unwrap();
        assert!(
            is_held(dedicated.compute_stream()),
            "the caller's stream ran on"
        );
        drop(gate);
        assert_eq!(call.wait().unwrap().1.unload(&rig), sample.decoded);
    });
}

fn check_detach<V: Kind<f32> + quantize::gpu_device::DevicePtr<f32>>(
    rig: &Rig,
    pipeline: &Pipeline<Gpu>,
    sample: &Sample,
) {
    let other = rig.stream.fork().unwrap();
    let buffers: (PinnedBuffer<u8>, V) = (rig.make(&sample.packed), rig.make(&[0.0; LEN]));
    let mut copy = rig.upload(&[0.0_f32; LEN]);
    let (packed, values) = settled(rig, buffers);
    let gate = Gate::close(pipeline.assign_stream());
    let call = pipeline.decode(Decode::new(&sample.layout), packed, values);
    let (packed, values) = call.unwrap().detach().unwrap();
    other.memcpy_dtod(&values, &mut copy).unwrap();
    drop(values);
    assert!(is_held(&other) && !packed.is_ready().unwrap());
    drop(gate);
    assert_eq!(copy.unload(rig), sample.decoded);
}

#[test]
#[ignore = "needs a GPU"]
fn detached_buffers_order_their_later_uses_on_any_stream_unsanitized() {
    alone(|rig| {
        let sample = Sample::new(&rig, 0.0);
        for pipeline in both_streams(&rig) {
            check_detach::<CudaSlice<f32>>(&rig, &pipeline, &sample);
            check_detach::<DeviceBuffer<f32>>(&rig, &pipeline, &sample);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_follows_earlier_writes_on_other_streams_unsanitized() {
    alone(|rig| {
        let (sample, other) = (Sample::new(&rig, 0.0), rig.stream.fork().unwrap());
        let (pipeline, source) = (
            rig.pipeline(PipelineOptions::new()),
            rig.upload(&sample.values),
        );
        for home in [&rig.stream, &other] {
            let mut values = rig.device.allocator().zeroed(home, LEN).unwrap();
            let (_, packed) = sample.to_encode(&rig);
            let gate = Gate::close(&other);
            other.memcpy_dtod(&source, &mut values).unwrap();
            let call = sample.encode(&pipeline, (values, packed));
            assert!(is_held(&rig.stream));
            drop(gate);
            assert_eq!(call.wait().unwrap().2.unload(&rig), sample.packed);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_leaked_call_keeps_its_buffers_and_a_dropped_one_waits_unsanitized() {
    alone(|rig| {
        let sample = Sample::new(&rig, 0.0);
        let pipeline = rig.pipeline(PipelineOptions::new().dedicated_stream(true));
        let (values, packed) = sample.to_encode(&rig);
        let (mut values, address) = (Arc::new(values), packed.as_ptr());
        let (_, second) = sample.to_encode(&rig);
        let how = Encode::new(&sample.layout);

        let gate = Gate::close(pipeline.fetch_stream());
        std::mem::forget(pipeline.encode(how, values.clone(), (), packed).unwrap());
        let dropped = pipeline.encode(how, values.clone(), (), second).unwrap();
        drop(pipeline);
        std::thread::scope(|scope| {
            let dropping = scope.spawn(|| drop(dropped));
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert!(!dropping.is_finished() && Arc::strong_count(&values) == 3);
            drop(gate);
        });
        assert!(Arc::get_mut(&mut values).is_none());
        // SAFETY: the buffer was leaked, and its copy came before the one that was waited for.
        let leaked = unsafe { std::slice::from_raw_parts(address, sample.packed.len()) };
        assert_eq!(leaked, sample.packed);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_synchronous_call_waits_for_the_whole_gpu_and_for_itself_unsanitized() {
    alone(|rig| {
        let (sample, other) = (Sample::new(&rig, 0.0), rig.stream.fork().unwrap());
        let pipeline = rig.pipeline(PipelineOptions::new().synchronous(true));
        let buffers = sample.to_encode(&rig);
        let gate = Gate::close(&other);
        let call = std::thread::scope(|scope| {
            let calling = scope.spawn(|| {
                let call = sample.encode(&pipeline, buffers);
                assert!(call.is_done().unwrap());
                call
            });
            assert!(is_held(&other) && !calling.is_finished());
            drop(gate);
            calling.join().unwrap()
        });
        assert_eq!(call.wait().unwrap().2.unload(&rig), sample.packed);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_fault_is_reported_with_the_buffers_unsanitized() {
    alone(|rig| {
        let sample = Sample::new(&rig, 0.0);
        let pipeline = rig.pipeline(PipelineOptions::new());
        // SAFETY: no memory is mapped there, so the kernel faults without touching any.
        let unmapped = unsafe { ForeignSlice::<f32>::new(&rig.stream, 1 << 12, LEN) };
        let packed = sample.to_encode(&rig).1;
        let ended = pipeline
            .encode(Encode::new(&sample.layout), unmapped, (), packed)
            .and_then(Pending::wait);
        let (error, (_, (), packed)) = ended.unwrap_err().into_parts();
        assert!(
            matches!(
                error,
                Error::Device(quantize::gpu_device::Error::ContextLost { .. })
            ),
            "{error}"
        );
        assert_eq!(packed.len(), sample.packed.len());
    });
}

/// Bytes in this process's shared mappings, which is how the driver maps pinned memory.
fn shared_mappings() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let (start, end) = line.split_once(" rw-s ")?.0.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    maps.lines().filter_map(size).sum()
}

#[test]
#[ignore = "needs a GPU"]
fn the_steady_state_allocates_no_device_or_pinned_memory_unsanitized() {
    alone(|rig| {
        let pipeline = rig.pipeline(PipelineOptions::new().dedicated_stream(true));
        let allocator = rig.device.allocator();
        let shapes = [
            (Codec::Rot8, [2048, 2048]),
            (Codec::Cntk1, [2, 1 << 20]),
            (Codec::Cntk8, [4096, 1024]),
        ];
        let layouts = shapes.map(|(codec, shape)| Layout::new::<f32>(codec, &shape).unwrap());
        let mut buffers = Some(layouts.each_ref().map(|layout| {
            let zeros = || allocator.zeroed::<f32>(&rig.stream, layout.len()).unwrap();
            let packed = PinnedBuffer::<u8>::zeroed(rig.device.context(), layout.packed_len());
            (layout, zeros(), InPlace(zeros()), packed.unwrap())
        }));
        let mut step = |gated: bool| {
            // Pinned memory that came and went within a call would wait for this.
            let gate = gated.then(|| Gate::close(&rig.stream));
            let encodes = buffers
                .take()
                .unwrap()
                .map(|(layout, values, residual, packed)| {
                    (
                        layout,
                        pipeline
                            .encode(Encode::new(layout), values, residual, packed)
                            .unwrap(),
                    )
                });
            assert!(!gated || is_busy(&rig.stream));
            drop(gate);
            buffers = Some(encodes.map(|(layout, call)| {
                let (values, residual, packed) = call.wait().unwrap();
                let call = pipeline
                    .decode(Decode::new(layout), packed, values)
                    .unwrap();
                let (packed, values) = call.wait().unwrap();
                (layout, values, residual, packed)
            }));
        };
        step(false);
        step(true);

        allocator.reset_peak();
        let before = (rig.in_use(), rig.default_pool_use()[0], shared_mappings());
        (0..50).for_each(|_| step(true));
        let [now, most] = rig.default_pool_use();
        assert_eq!((rig.in_use(), now, shared_mappings()), before);
        assert!(allocator.usage().unwrap().peak_bytes() == before.0 && most <= now);

        let _seen = (
            PinnedBuffer::<u8>::zeroed(rig.device.context(), 4 << 20),
            rig.upload(&[0_u8]),
        );
        assert!(
            shared_mappings() > before.2 && rig.default_pool_use()[1] > now,
            "the probes work"
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_host_that_runs_far_ahead_holds_few_staging_buffers_unsanitized() {
    alone(|rig| {
        let samples: Vec<_> = (0..12).map(|i| Sample::new(&rig, i as f32)).collect();
        let pipeline = rig.pipeline(PipelineOptions::new());
        let buffers: Vec<_> = samples
            .iter()
            .map(|sample| sample.to_encode(&rig))
            .collect();
        let (before, gate) = (rig.in_use(), Gate::close(pipeline.fetch_stream()));
        let calls = samples
            .iter()
            .zip(buffers)
            .map(|(sample, buffers)| sample.encode(&pipeline, buffers));
        let detached: Vec<_> = calls.map(|call| call.detach().unwrap()).collect();
        assert_eq!(rig.in_use() - before, 4 * samples[0].packed.len() as u64);
        pipeline.trim();
        assert!(rig.in_use() == before && is_held(&rig.stream));
        drop(gate);
        for ((_, (), packed), sample) in detached.into_iter().zip(&samples) {
            assert_eq!(packed.unload(&rig), sample.packed);
        }
    });
}
