//! The pipeline on the CPU, against the calls that block.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use quantize::pipeline::{
    Backend, Failure, InPlace, Input, Output, Pipeline, PipelineOptions, Separate,
};
use quantize::{Codec, Cpu, Decode, Element, Encode, Error, Layout, Residual, bf16, f16};
use rayon::prelude::*;

fn wave(len: usize, phase: f32) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.7 + phase).sin()).collect()
}

fn encoded<T: Element>(how: Encode<'_>, layout: &Layout, values: &[T]) -> Vec<u8> {
    let mut packed = vec![0; layout.packed_len()];
    Cpu::new()
        .encode(how, values, Residual::None, &mut packed)
        .unwrap();
    packed
}

fn matches_the_blocking_calls<T: Element>(convert: fn(f32) -> T) {
    let (cpu, pipeline) = (Cpu::new(), Pipeline::cpu(&Cpu::new()).unwrap());
    let values: Vec<T> = wave(3 * 700, 0.0).into_iter().map(convert).collect();
    let old: Vec<T::Wide> = wave(3 * 700, 1.0)
        .iter()
        .map(|r| convert(r / 8.0).widen())
        .collect();
    for &codec in Codec::ALL
        .iter()
        .filter(|&&codec| codec != Codec::Cntk64 || size_of::<T>() == 8)
    {
        let layout = Layout::new::<T>(codec, &[3, 700]).unwrap();
        let (how, blank) = (Encode::new(&layout).seed(5), vec![0; layout.packed_len()]);
        let (mut new, mut packed) = (old.clone(), blank.clone());
        cpu.encode(how, &values, Residual::InPlace(&mut new), &mut packed)
            .unwrap();

        let shared = Arc::new(values.clone());
        let apart = Separate(Arc::<[_]>::from(old.clone()), old.clone());
        let plain = pipeline.encode(how, shared.clone(), (), blank.clone());
        let in_place = pipeline.encode(how, shared.clone(), InPlace(old.clone()), blank.clone());
        let separate = pipeline.encode(how, shared, apart, blank.clone().into_boxed_slice());
        assert_eq!(
            plain.unwrap().wait().unwrap().2,
            encoded(how, &layout, &values)
        );
        let (_, InPlace(residual), bytes) = in_place.unwrap().wait().unwrap();
        assert_eq!((&residual, &bytes), (&new, &packed), "{codec}");
        let (_, Separate(kept, residual), bytes) = separate.unwrap().detach().unwrap();
        assert_eq!(
            (&*kept, &residual, &*bytes),
            (&*old, &new, &*packed),
            "{codec}"
        );

        let (two, sum) = (
            packed.repeat(2),
            Decode::new(&layout).seed(5).inputs(2).factor(0.5),
        );
        let mut expected = values.clone();
        cpu.decode(sum.accumulate(true), &two, &mut expected)
            .unwrap();
        let pending = pipeline.decode(sum.accumulate(true), two.clone(), values.clone());
        assert_eq!(pending.unwrap().wait().unwrap().1, expected, "{codec}");

        let (mut new, to) = (old.clone(), how.seed(9));
        cpu.recode(sum, &two, to, Residual::InPlace(&mut new), &mut packed)
            .unwrap();
        let pending = pipeline.recode(sum, two, to, InPlace(old.clone()), blank);
        let (_, InPlace(residual), bytes) = pending.unwrap().wait().unwrap();
        assert_eq!((residual, bytes), (new, packed), "{codec}");
    }
}

#[test]
fn every_codec_type_and_residual_matches_the_blocking_calls() {
    matches_the_blocking_calls(|value| value);
    matches_the_blocking_calls(f64::from);
    matches_the_blocking_calls(f16::from_f32);
    matches_the_blocking_calls(bf16::from_f32);
}

/// Written once for both back ends.
fn round_trip<D, V, P>(
    pipeline: &Pipeline<D>,
    layout: &Layout,
    values: V,
    packed: P,
) -> quantize::Result<V>
where
    D: Backend,
    V: Output<D, f32>,
    P: Output<D, u8> + Input<D, u8>,
{
    let (values, (), packed) = pipeline
        .encode(Encode::new(layout), values, (), packed)?
        .detach()?;
    let add = Decode::new(layout).accumulate(true);
    Ok(pipeline.decode(add, packed, values)?.wait()?.1)
}

#[test]
fn generic_code_runs_on_a_back_end_and_empty_tensors_pass() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    for (values, doubled) in [(vec![1.0, -3.0], vec![2.0, -6.0]), (vec![], vec![])] {
        let layout = Layout::new::<f32>(Codec::Exact, &[values.len()]).unwrap();
        let packed = vec![0; layout.packed_len()];
        assert_eq!(
            round_trip(&pipeline, &layout, values, packed).unwrap(),
            doubled
        );
    }
}

#[test]
fn a_smaller_matrix_after_a_large_one_writes_only_its_own_bytes() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    let [large, small] = [64, 2].map(|n| Layout::new::<f32>(Codec::Cntk4, &[n, 300]).unwrap());
    let packed = vec![0; large.packed_len()];
    let pending = pipeline.encode(Encode::new(&large), wave(large.len(), 0.0), (), packed);
    let mut packed = pending.unwrap().wait().unwrap().2;
    packed.fill(0xAB);

    let pending = pipeline.encode(Encode::new(&small), wave(small.len(), 1.0), (), packed);
    let (values, (), packed) = pending.unwrap().wait().unwrap();
    let (used, rest) = packed.split_at(small.packed_len());
    assert_eq!(used, encoded(Encode::new(&small), &small, &values));
    assert!(rest.iter().all(|&byte| byte == 0xAB));
}

#[test]
fn calls_in_flight_together_each_have_their_own_result() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    let layout = Layout::new::<f32>(Codec::Rot4, &[5000]).unwrap();
    let how = Encode::new(&layout);
    let start = |i| pipeline.encode(how, wave(5000, i as f32), (), vec![0; layout.packed_len()]);
    let calls: Vec<_> = (0..16).map(|i| start(i).unwrap()).collect();
    drop(pipeline);
    for (i, call) in calls.into_iter().enumerate().rev() {
        let expected = encoded(how, &layout, &wave(5000, i as f32));
        assert_eq!(call.wait().unwrap().2, expected);
    }
}

/// Runs `body` while every thread of rayon's pool is kept busy.
fn with_rayon_blocked<R>(body: impl FnOnce() -> R) -> R {
    let (entered, inside) = mpsc::channel();
    let (open, opened) = mpsc::channel::<()>();
    let opened = std::sync::Mutex::new(opened);
    rayon::spawn_broadcast(move |_| {
        entered.send(()).unwrap();
        // It gives way, so that a call that blocks wrongly fails its test rather than hanging.
        let _ = opened.lock().unwrap().recv_timeout(Duration::from_secs(20));
    });
    inside
        .iter()
        .take(rayon::current_num_threads())
        .for_each(drop);
    let result = body();
    drop(open);
    result
}

/// Large enough to be shared among threads.
const LARGE: usize = 1 << 19;

#[test]
fn a_call_returns_before_its_work_and_a_leaked_one_keeps_its_buffers() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    let layout = Layout::new::<f32>(Codec::Rot1, &[LARGE]).unwrap();
    let (how, mut values) = (Encode::new(&layout), Arc::new(wave(LARGE, 0.0)));
    let start = || pipeline.encode(how, values.clone(), (), vec![0; layout.packed_len()]);
    let pending = with_rayon_blocked(|| {
        std::mem::forget(start().unwrap());
        let pending = start().unwrap();
        std::thread::sleep(Duration::from_millis(50));
        assert!(!pending.is_done().unwrap());
        pending
    });
    while !pending.is_done().unwrap() {
        std::thread::yield_now();
    }
    assert_eq!(pending.wait().unwrap().2, encoded(how, &layout, &values));
    assert!(Arc::get_mut(&mut values).is_none());
}

#[test]
fn a_synchronous_call_has_ended_when_it_returns_and_so_has_a_dropped_one() {
    let layout = Layout::new::<f32>(Codec::Rot1, &[LARGE]).unwrap();
    let mut values = Arc::new(wave(LARGE, 0.0));
    for synchronous in [true, false] {
        let pipeline = PipelineOptions::new()
            .synchronous(synchronous)
            .cpu(&Cpu::new())
            .unwrap();
        let packed = vec![0; layout.packed_len()];
        let pending = pipeline
            .encode(Encode::new(&layout), values.clone(), (), packed)
            .unwrap();
        assert!(!synchronous || pending.is_done().unwrap());
        drop(pending);
        assert!(Arc::get_mut(&mut values).is_some());
    }
}

#[test]
fn all_of_rayons_threads_can_wait_for_calls_that_need_them() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    let layout = Layout::new::<f32>(Codec::Rot1, &[LARGE]).unwrap();
    let (how, values) = (Encode::new(&layout), Arc::new(wave(LARGE, 0.0)));
    let expected = encoded(how, &layout, &values);
    (0..2 * rayon::current_num_threads())
        .into_par_iter()
        .for_each(|_| {
            let pending = pipeline.encode(how, values.clone(), (), vec![0; expected.len()]);
            assert_eq!(pending.unwrap().wait().unwrap().2, expected);
        });
}

fn refused<B>(failure: Failure<B>, message: &str) -> B {
    assert!(failure.to_string().contains(message), "{failure}");
    failure.into_parts().1
}

#[test]
fn a_refused_call_gives_its_buffers_back_unchanged() {
    let pipeline = Pipeline::cpu(&Cpu::new()).unwrap();
    let layout = Layout::new::<f32>(Codec::Exact, &[2]).unwrap();
    let (encode, decode) = (Encode::new(&layout), Decode::new(&layout));
    let (values, short) = (vec![1.0_f32, 2.0], vec![7_u8; 7]);

    let failure = pipeline
        .encode(encode, values.clone(), (), short.clone())
        .unwrap_err();
    assert!(matches!(
        failure.error(),
        Error::Length {
            expected: 8,
            actual: 7,
            ..
        }
    ));
    assert_eq!(
        refused(failure, "the packed buffer"),
        (values.clone(), (), short.clone())
    );

    let failure = pipeline.encode(encode, values.clone(), InPlace(vec![3.0]), vec![0; 8]);
    assert_eq!(refused(failure.unwrap_err(), "the residual").1.0, [3.0]);
    let failure = pipeline.encode(encode, vec![1.0_f32; 3], (), vec![0; 8]);
    refused(failure.unwrap_err(), "the input has length 3");
    let failure = pipeline.decode(decode.inputs(2), vec![0; 15], values.clone());
    assert_eq!(refused(failure.unwrap_err(), "needs 16").1, values);
    let failure = pipeline.decode(decode, vec![0; 8], vec![0.0_f64; 2]);
    refused(failure.unwrap_err(), "f64 values");
    let add = decode.accumulate(true);
    let failure = pipeline.recode::<f32, _, _, _>(add, vec![0; 8], encode, (), vec![5; 8]);
    assert_eq!(refused(failure.unwrap_err(), "accumulate").2, [5; 8]);
}
