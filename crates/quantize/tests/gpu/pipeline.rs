//! The pipeline's results, against the codecs' own calls.

use std::sync::Arc;

use quantize::gpu_device::{
    CudaContext, CudaSlice, Device, DeviceBuffer, DevicePtr, ForeignSlice, PinnedBuffer,
    borrow_stream,
};
use quantize::pipeline::{InPlace, Pipeline, PipelineOptions, Separate};
use quantize::{Codec, Decode, Element, Encode, Error, Gpu, Layout, bf16, f16};

use crate::pipeline_rig::{Kind, Rig, decoded, wave};

/// Runs every call and kind of residual, with values in `V`, residuals in `R` and bytes in `P`.
fn check_calls<T: Element, V: Kind<T>, R: Kind<T::Wide>, P: Kind<u8>>(
    rig: &Rig,
    pipeline: &Pipeline<Gpu>,
    layout: &Layout,
    convert: fn(f32) -> T,
) {
    let values: Vec<T> = wave(layout.len(), 0.0).into_iter().map(convert).collect();
    let old: Vec<T::Wide> = wave(layout.len(), 1.0)
        .iter()
        .map(|r| convert(r / 8.0).widen())
        .collect();
    let mut new = old.clone();
    let plain = rig.encoded(layout, 5, &values, None);
    let fed = rig.encoded(layout, 6, &values, Some(&mut new));
    let input = || rig.make::<T, V>(&values);
    let residual = || rig.make::<T::Wide, R>(&old);
    let blank = || rig.make::<u8, P>(&vec![0xAB; plain.len()]);

    let how = Encode::new(layout).seed(6);
    let none = pipeline.encode(how.seed(5), input(), (), blank()).unwrap();
    let in_place = pipeline
        .encode(how, input(), InPlace(residual()), blank())
        .unwrap();
    let separate = pipeline
        .encode(how, input(), Separate(residual(), residual()), blank())
        .unwrap();
    let (kept, (), packed) = none.wait().unwrap();
    assert!(
        kept.unload(rig) == values && packed.unload(rig) == plain,
        "{layout:?}"
    );
    let (_, InPlace(both), packed) = in_place.detach().unwrap();
    assert!(
        both.unload(rig) == new && packed.unload(rig) == fed,
        "{layout:?}"
    );
    let (_, Separate(kept, next), packed) = separate.wait().unwrap();
    assert!(
        kept.unload(rig) == old && next.unload(rig) == new && packed.unload(rig) == fed,
        "{layout:?}"
    );

    let two = [&plain[..], &fed].concat();
    let one = Decode::new(layout).seed(5);
    let mean = one.inputs(2).factor(0.5);
    for (how, packed) in [(one, &plain), (mean.accumulate(true), &two)] {
        let pending = pipeline
            .decode(how, rig.make::<u8, P>(packed), input())
            .unwrap();
        assert!(
            pending.wait().unwrap().1.unload(rig) == decoded(how, packed, &values),
            "{how:?}"
        );
    }

    let mut new = old.clone();
    let recoded = rig.encoded(layout, 9, &decoded(mean, &two, &old), Some(&mut new));
    let pending = pipeline.recode(
        mean,
        rig.make::<u8, P>(&two),
        how.seed(9),
        InPlace(residual()),
        blank(),
    );
    let (_, InPlace(both), packed) = pending.unwrap().wait().unwrap();
    assert!(
        both.unload(rig) == new && packed.unload(rig) == recoded,
        "{layout:?}"
    );
}

fn check_every_codec<T: Element>(convert: fn(f32) -> T) {
    let rig = Rig::new();
    let options = PipelineOptions::new();
    let [plain, dedicated, synchronous] = [
        options,
        options.dedicated_stream(true),
        options.synchronous(true),
    ]
    .map(|options| rig.pipeline(options));
    for &codec in Codec::ALL
        .iter()
        .filter(|&&codec| codec != Codec::Cntk64 || size_of::<T>() == 8)
    {
        let layout = Layout::new::<T>(codec, &[3, 700]).unwrap();
        check_calls::<T, CudaSlice<_>, DeviceBuffer<_>, PinnedBuffer<_>>(
            &rig, &plain, &layout, convert,
        );
        check_calls::<T, DeviceBuffer<_>, CudaSlice<_>, CudaSlice<_>>(
            &rig, &dedicated, &layout, convert,
        );
        for pipeline in [&dedicated, &synchronous] {
            check_calls::<T, PinnedBuffer<_>, PinnedBuffer<_>, PinnedBuffer<_>>(
                &rig, pipeline, &layout, convert,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_codec_and_residual_matches_the_direct_calls_for_f32() {
    check_every_codec(|value| value);
}

#[test]
#[ignore = "needs a GPU"]
fn every_codec_and_residual_matches_the_direct_calls_for_f64() {
    check_every_codec(f64::from);
}

#[test]
#[ignore = "needs a GPU"]
fn every_codec_and_residual_matches_the_direct_calls_for_f16() {
    check_every_codec(f16::from_f32);
}

#[test]
#[ignore = "needs a GPU"]
fn every_codec_and_residual_matches_the_direct_calls_for_bf16() {
    check_every_codec(bf16::from_f32);
}

fn to_host(rig: &Rig, pipeline: &Pipeline<Gpu>, layout: &Layout, room: usize) -> Vec<u8> {
    let packed = PinnedBuffer::from_slice(rig.device.context(), &vec![0xAB; room]).unwrap();
    let pending = pipeline.encode(
        Encode::new(layout),
        rig.upload(&wave(layout.len(), 0.0)),
        (),
        packed,
    );
    pending.unwrap().wait().unwrap().2.unload(rig)
}

#[test]
#[ignore = "needs a GPU"]
fn a_smaller_matrix_after_a_large_one_copies_only_its_own_bytes() {
    let rig = Rig::new();
    let pipeline = rig.pipeline(PipelineOptions::new());
    let [large, small] = [640, 2].map(|n| Layout::new::<f32>(Codec::Cntk4, &[n, 300]).unwrap());
    to_host(&rig, &pipeline, &large, large.packed_len());
    let packed = to_host(&rig, &pipeline, &small, large.packed_len());
    let (used, rest) = packed.split_at(small.packed_len());
    assert_eq!(used, rig.encoded(&small, 0, &wave(small.len(), 0.0), None));
    assert!(rest.iter().all(|&byte| byte == 0xAB));

    let (how, zeros) = (Decode::new(&small), vec![0.0_f32; small.len()]);
    let pending = pipeline.decode(
        how,
        rig.make::<u8, PinnedBuffer<_>>(&packed),
        rig.upload(&zeros),
    );
    assert_eq!(
        pending.unwrap().wait().unwrap().1.unload(&rig),
        decoded(how, used, &zeros)
    );
    assert_eq!(
        rig.in_use(),
        large.packed_len() as u64,
        "one staging buffer served all three"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn padding_reaches_the_host_as_zeros_and_empty_tensors_pass() {
    let rig = Rig::new();
    let pipeline = rig.pipeline(PipelineOptions::new());
    let earlier = Layout::new::<f32>(Codec::Exact, &[9000]).unwrap();
    to_host(&rig, &pipeline, &earlier, earlier.packed_len());

    let mut builder = Layout::builder::<f32>();
    for codec in [Codec::Rot4, Codec::Cntk2, Codec::Exact] {
        builder.tensor(codec, &[2, 600]).unwrap().pad(64).unwrap();
    }
    let padded = builder.build();
    let expected = rig.encoded(&padded, 0, &wave(padded.len(), 0.0), None);
    assert_eq!(
        to_host(&rig, &pipeline, &padded, padded.packed_len()),
        expected
    );

    let empty = Layout::new::<f32>(Codec::Rot4, &[0, 10]).unwrap();
    let values = rig
        .device
        .allocator()
        .zeroed::<f32>(&rig.stream, 0)
        .unwrap();
    let packed = PinnedBuffer::from_slice(rig.device.context(), &[7]).unwrap();
    let (values, (), packed) = pipeline
        .encode(Encode::new(&empty), values, (), packed)
        .unwrap()
        .wait()
        .unwrap();
    let (packed, _) = pipeline
        .decode(Decode::new(&empty), packed, values)
        .unwrap()
        .wait()
        .unwrap();
    assert_eq!(packed.unload(&rig), [7]);
}

#[test]
#[ignore = "needs a GPU"]
fn foreign_memory_on_a_borrowed_stream_can_be_shared_by_calls() {
    let rig = Rig::new();
    let layout = Layout::new::<f32>(Codec::Rot2, &[4096]).unwrap();
    let values = wave(4097, 0.0);
    let owner = rig.upload(&values);
    // SAFETY: the rig and `owner` outlive the calls, and all other uses are on that stream.
    let (stream, foreign) = unsafe {
        let stream = borrow_stream(rig.device.context(), rig.stream.cu_stream().addr());
        let address = owner.device_ptr(&rig.stream).0 + 4;
        (
            stream.clone(),
            Arc::new(ForeignSlice::<f32>::new(&stream, address, 4096)),
        )
    };
    let pipeline = rig.pipeline(PipelineOptions::new().dedicated_stream(true));
    let pipeline = pipeline.with_stream(&stream).unwrap();
    let calls = [1, 2].map(|seed| {
        let packed = PinnedBuffer::zeroed(rig.device.context(), layout.packed_len()).unwrap();
        (
            seed,
            pipeline
                .encode(Encode::new(&layout).seed(seed), foreign.clone(), (), packed)
                .unwrap(),
        )
    });
    for (seed, call) in calls {
        assert_eq!(
            call.wait().unwrap().2.unload(&rig),
            rig.encoded(&layout, seed, &values[1..], None)
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_with_no_room_for_staging_gives_its_buffers_back() {
    let device = Device::options().memory_cap(6000).open(0).unwrap();
    let rig = Rig::on(&device, &Gpu::new(device.context()).unwrap());
    let pipeline = rig.pipeline(PipelineOptions::new());
    let exact = |len| Layout::new::<f32>(Codec::Exact, &[len]).unwrap();
    let start = |len| {
        let packed = PinnedBuffer::from_slice(device.context(), &vec![7; 4 * len]).unwrap();
        pipeline.encode(
            Encode::new(&exact(len)),
            rig.upload(&wave(len, 0.0)),
            (),
            packed,
        )
    };
    let held = [start(500).unwrap(), start(500).unwrap()];
    let (error, (values, (), packed)) = start(1400).unwrap_err().into_parts();
    assert!(
        matches!(
            error,
            Error::Device(quantize::gpu_device::Error::OutOfMemory { .. })
        ),
        "{error}"
    );
    assert_eq!(
        (values.unload(&rig), packed.unload(&rig)),
        (wave(1400, 0.0), vec![7; 5600])
    );

    drop(held);
    let packed = start(1400).unwrap().wait().unwrap().2.unload(&rig);
    assert_eq!(
        packed,
        bytemuck::cast_slice::<_, u8>(&wave(1400, 0.0)),
        "spare buffers made room"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn streams_and_buffers_that_cannot_be_ordered_are_refused() {
    let rig = Rig::new();
    let pipeline = rig.pipeline(PipelineOptions::new());
    let per_thread = pipeline.with_stream(&rig.device.context().per_thread_stream());
    assert!(matches!(per_thread, Err(Error::InvalidOption { .. })));

    let other = CudaContext::new_non_primary(0, 0).unwrap().default_stream();
    assert!(matches!(
        pipeline.with_stream(&other),
        Err(Error::OtherContext { .. })
    ));
    let layout = Layout::new::<f32>(Codec::Exact, &[2]).unwrap();
    let values = other.clone_htod(&[1.0_f32, 2.0]).unwrap();
    let failure = pipeline
        .decode(Decode::new(&layout), rig.upload(&[0_u8; 8]), values)
        .unwrap_err();
    let (error, (_, values)) = failure.into_parts();
    assert!(
        matches!(
            error,
            Error::OtherContext {
                what: "the output",
                ..
            }
        ),
        "{error}"
    );
    assert_eq!(other.clone_dtoh(&values).unwrap(), [1.0, 2.0]);
}
