//! Calls each library from a spawned thread, in a build without optimisation, where stack frames
//! are largest and arithmetic is checked for overflow.

use std::thread;

use gradwire::grad_reduce::{CpuReducer, Group, Setup, Tensor};
use gradwire::quantize::pipeline::Pipeline;
use gradwire::quantize::{
    Codec, Cpu, Decode, Element, Encode, InstructionSet, Layout, Residual, bf16, f16, reference,
};
use gradwire::{DeviceChoice, cudnn_tensor, gpu_select, ptx_jit};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result {
    let everything = || {
        for set in InstructionSet::available() {
            let cpu = Cpu::new().with_instruction_set(set)?;
            for &codec in Codec::ALL.iter().filter(|&&codec| codec != Codec::Cntk64) {
                round_trip(&cpu, codec, |x| x)?;
            }
            for codec in [Codec::Rot4, Codec::Cntk1] {
                round_trip(&cpu, codec, f16::from_f32)?;
                round_trip(&cpu, codec, bf16::from_f32)?;
                round_trip(&cpu, codec, f64::from)?;
            }
            pipeline_on_several_threads(&cpu)?;
            all_reduce(&cpu)?;
            println!("{set} works");
        }
        the_other_libraries()
    };
    thread::spawn(everything).join().expect("a check failed")
}

fn wave(len: usize) -> impl Iterator<Item = f32> {
    (0..len).map(|i| (i as f32).sin())
}

/// Encodes, recodes and decodes short columns, a tall one, and rows with scales.
fn round_trip<T: Element>(cpu: &Cpu, codec: Codec, element: fn(f32) -> T) -> Result {
    let mut layout = Layout::builder::<T>();
    layout.tensor(codec, &[3, 100])?.tensor(codec, &[2100])?;
    let layout = layout.tensor_by_rows(codec, &[4, 256])?.build();
    let (encode, decode) = (Encode::new(&layout), Decode::new(&layout));
    let (encode, decode) = (encode.seed(u64::MAX), decode.seed(u64::MAX));

    let values: Vec<T> = wave(layout.len()).map(element).collect();
    let mut residual = vec![T::Wide::default(); layout.len()];
    let mut packed = vec![0; layout.packed_len()];
    cpu.encode(
        encode,
        &values,
        Residual::InPlace(&mut residual),
        &mut packed,
    )?;
    let inputs = packed.repeat(2);
    cpu.recode::<T::Wide>(
        decode.inputs(2),
        &inputs,
        encode,
        Residual::None,
        &mut packed,
    )?;

    let (mut decoded, mut expected) = (values.clone(), values);
    cpu.decode(decode.accumulate(true), &packed, &mut decoded)?;
    reference::decode(decode.accumulate(true), &packed, &mut expected)?;
    assert!(decoded == expected, "{codec} on {}", cpu.instruction_set());
    Ok(())
}

/// The tensor is long enough to be split between rayon's threads.
fn pipeline_on_several_threads(cpu: &Cpu) -> Result {
    let layout = Layout::new::<f32>(Codec::Rot4, &[129, 1024])?;
    let pipeline = Pipeline::cpu(&cpu.clone().with_threads(2)?)?;
    let values: Vec<f32> = wave(layout.len()).collect();
    let packed = vec![0; layout.packed_len()];
    let encoding = pipeline.encode(Encode::new(&layout), values, (), packed)?;
    let (values, (), packed) = encoding.wait()?;
    let decoded = vec![0.0_f32; layout.len()];
    let decoding = pipeline.decode(Decode::new(&layout), packed, decoded)?;
    assert_close(&decoding.wait()?.1, &values);
    Ok(())
}

fn all_reduce(cpu: &Cpu) -> Result {
    let setup = Setup::new([Tensor::new(&[64, 256])]);
    let gradient: Vec<f32> = wave(64 * 256).collect();
    let rank = |group: Group| -> Result {
        let mut reducer = CpuReducer::new(&setup, group, cpu)?;
        let mut mean = gradient.clone();
        reducer.all_reduce(&mut mean)?;
        assert_close(&mean, &gradient);
        assert_close(&reducer.start_all_reduce(mean)?.wait()?, &gradient);
        Ok(reducer.restore(&reducer.save()?)?)
    };
    let [first, second] = Group::threads(2).try_into().expect("two ranks");
    thread::scope(|scope| {
        let other = scope.spawn(|| rank(second));
        rank(first).and(other.join().expect("a check failed"))
    })
}

fn assert_close(found: &[f32], expected: &[f32]) {
    let error: f32 = (found.iter().zip(expected).map(|(a, b)| (a - b).powi(2))).sum();
    let norm: f32 = expected.iter().map(|value| value * value).sum();
    assert!(error < 0.1 * norm, "the error is {error} of {norm}");
}

fn the_other_libraries() -> Result {
    assert!(DeviceChoice::Cpu.open()?.gpu().is_none());
    if let Err(error) = gpu_select::Selector::new().survey() {
        assert_eq!(error.kind(), gpu_select::ErrorKind::NoGpu, "{error}");
    }
    let ptx = ".version 8.0 .target sm_70 .visible .entry scale(.param .f32 factor) { ret; }";
    assert!(ptx_jit::PtxInfo::parse(ptx)?.kernel("scale").is_some());
    assert_eq!(cudnn_tensor::Layout::nchw([2, 3, 4, 5])?.span(), 120);
    Ok(())
}
