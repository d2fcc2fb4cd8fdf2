//! Many threads through shared pipelines, with every stream delayed at random.

use std::sync::Arc;

use ptx_jit::{LaunchConfig, Module, args};
use quantize::gpu_device::{CudaSlice, CudaStream, DeviceBuffer, PinnedBuffer};
use quantize::pipeline::{InPlace, Pending, Pipeline, PipelineOptions};
use quantize::{Codec, Decode, Encode, Gpu, Layout};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::pipeline_rig::{Kind, Rig, alone, decoded, wave};

const THREADS: usize = 8;
const OPERATIONS: usize = 10_000;
const MOST_IN_FLIGHT: usize = 6;

const SPIN: &str = "
.version 6.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 cycles) {
    .reg .u64 end, now;
    .reg .pred early;
    ld.param.u64 end, [cycles];
    mov.u64 now, %clock64;
    add.u64 end, end, now;
again:
    mov.u64 now, %clock64;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}";

/// Inputs on the GPU, and what each call must make of them.
struct Case {
    layout: Layout,
    values: CudaSlice<f32>,
    residual: CudaSlice<f32>,
    packed: CudaSlice<u8>,
    blank: CudaSlice<u8>,
    encoded: (Vec<f32>, Vec<u8>),
    added: Vec<f32>,
    recoded: Vec<u8>,
}

impl Case {
    fn new(rig: &Rig, codec: Codec, columns: usize) -> Self {
        let layout = Layout::new::<f32>(codec, &[columns, 500]).unwrap();
        let values = wave(layout.len(), columns as f32);
        let old: Vec<f32> = wave(layout.len(), 0.5).iter().map(|r| r / 8.0).collect();
        let (mut new, how) = (old.clone(), Decode::new(&layout));
        let packed = rig.encoded(&layout, 0, &values, Some(&mut new));
        Self {
            values: rig.upload(&values),
            residual: rig.upload(&old),
            packed: rig.upload(&packed),
            blank: rig.upload(&vec![0xAB; packed.len()]),
            added: decoded(how.accumulate(true), &packed, &values),
            recoded: rig.encoded(&layout, 1, &decoded(how, &packed, &values), None),
            encoded: (new, packed),
            layout,
        }
    }
}

/// Ends a call in one of four ways, and checks its result.
type Check<'a> = Box<dyn FnOnce(u8) + 'a>;

fn end<B>(call: Pending<B>, way: u8, stream: &CudaStream) -> B {
    match way {
        0 => return call.detach().unwrap(),
        1 => {
            call.order_before(stream).unwrap();
            stream.synchronize().unwrap();
            assert!(call.is_done().unwrap());
        }
        2 => while !call.is_done().unwrap() {},
        _ => {}
    }
    call.wait().unwrap()
}

fn start<'a, V: Kind<f32>, P: Kind<u8>>(
    rig: &'a Rig,
    pipeline: &Pipeline<Gpu>,
    case: &'a Case,
    operation: u8,
) -> Check<'a> {
    let (encode, decode) = (Encode::new(&case.layout), Decode::new(&case.layout));
    match operation {
        0 => {
            let (values, residual) = (V::load(rig, &case.values), V::load(rig, &case.residual));
            let call =
                pipeline.encode(encode, values, InPlace(residual), P::load(rig, &case.blank));
            Box::new(move |way| {
                let (_, InPlace(residual), packed) = end(call.unwrap(), way, &rig.stream);
                assert!(
                    (residual.unload(rig), packed.unload(rig)) == case.encoded,
                    "{encode:?}"
                );
            })
        }
        1 => {
            let (packed, values) = (P::load(rig, &case.packed), V::load(rig, &case.values));
            let call = pipeline.decode(decode.accumulate(true), packed, values);
            Box::new(move |way| {
                let (packed, values) = end(call.unwrap(), way, &rig.stream);
                assert!(
                    values.unload(rig) == case.added && packed.unload(rig) == case.encoded.1,
                    "{decode:?}"
                );
            })
        }
        _ => {
            let (inputs, packed) = (P::load(rig, &case.packed), P::load(rig, &case.blank));
            let call = pipeline.recode::<f32, _, _, _>(decode, inputs, encode.seed(1), (), packed);
            Box::new(move |way| {
                let (inputs, (), packed) = end(call.unwrap(), way, &rig.stream);
                assert!(
                    packed.unload(rig) == case.recoded && inputs.unload(rig) == case.encoded.1,
                    "recode {decode:?}"
                );
            })
        }
    }
}

/// One thread's share. Gives the number of results that it checked.
fn work(
    rig: &Rig,
    shared: &[Pipeline<Gpu>; 2],
    cases: &[Case],
    delay: impl Fn(&Arc<CudaStream>, u64),
    seed: u64,
) -> usize {
    let pipelines = shared
        .each_ref()
        .map(|pipeline| pipeline.with_stream(&rig.stream).unwrap());
    let mut random = SmallRng::seed_from_u64(seed);
    let (mut in_flight, mut checked) = (Vec::new(), 0);
    for left in (0..OPERATIONS / THREADS).rev() {
        let pipeline = &pipelines[random.random_range(0..2)];
        for stream in [
            &rig.stream,
            pipeline.assign_stream(),
            pipeline.compute_stream(),
            pipeline.fetch_stream(),
        ] {
            if random.random_bool(0.25) {
                delay(stream, random.random_range(0..400_000));
            }
        }
        let start = match random.random_range(0..4) {
            0 => start::<CudaSlice<_>, PinnedBuffer<_>>,
            1 => start::<DeviceBuffer<_>, PinnedBuffer<_>>,
            2 => start::<DeviceBuffer<_>, CudaSlice<_>>,
            _ => start::<PinnedBuffer<_>, DeviceBuffer<_>>,
        };
        let case = &cases[random.random_range(0..cases.len())];
        in_flight.push(start(rig, pipeline, case, random.random_range(0..3)));
        let keep = random.random_range(0..=MOST_IN_FLIGHT).min(left);
        while in_flight.len() > keep {
            in_flight.swap_remove(random.random_range(0..in_flight.len()))(
                random.random_range(0..4),
            );
            checked += 1;
        }
    }
    checked
}

#[test]
#[ignore = "needs a GPU"]
fn eight_threads_of_delayed_calls_are_all_right_and_leave_no_memory_unsanitized() {
    alone(|rig| {
        let device = rig.device.clone();
        let before = (rig.in_use(), rig.default_pool_use()[0]);
        {
            // Its own `Gpu`, so that the codecs' scratch is counted too.
            let rig = Rig::on(&device, &Gpu::new(device.context()).unwrap());
            let spin = Module::from_ptx(device.context(), SPIN)
                .unwrap()
                .kernel("spin")
                .unwrap();
            let delay = |stream: &Arc<CudaStream>, cycles: u64| {
                let one_thread = LaunchConfig {
                    grid_dim: (1, 1, 1),
                    block_dim: (1, 1, 1),
                    shared_mem_bytes: 0,
                };
                // SAFETY: the kernel touches no memory.
                unsafe { spin.launch(stream, one_thread, args![cycles]) }.unwrap();
            };
            let codecs = Codec::ALL.iter().filter(|&&codec| codec != Codec::Cntk64);
            let cases: Vec<_> = codecs
                .flat_map(|&codec| [3, 40].map(|columns| Case::new(&rig, codec, columns)))
                .collect();
            let shared = [false, true]
                .map(|dedicated| rig.pipeline(PipelineOptions::new().dedicated_stream(dedicated)));
            let (device, gpu, shared, cases) = (&device, &rig.gpu, &shared, &cases);
            let checked: usize = std::thread::scope(|scope| {
                let threads: [_; THREADS] = std::array::from_fn(|seed| {
                    scope.spawn(move || {
                        work(&Rig::on(device, gpu), shared, cases, delay, seed as u64)
                    })
                });
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap())
                    .sum()
            });
            assert_eq!(checked, OPERATIONS);
        }
        device.allocator().trim().unwrap();
        assert_eq!((rig.in_use(), rig.default_pool_use()[0]), before);
        assert_eq!(device.allocator().usage().unwrap().cached_bytes(), 0);
    });
}
