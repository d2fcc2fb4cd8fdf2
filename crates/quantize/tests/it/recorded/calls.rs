//! The calls of [`quantize::Gpu`].

use std::sync::{Arc, Barrier};

use quantize::gpu_device::{CudaSlice, CudaStream};
use quantize::{Codec, Decode, DeviceResidual, Element, Encode, Layout, bf16, f16};

use super::recorder::{Call, calls_of};
use super::{Rig, recorded};

/// A column of more rows than this fits no tile.
const TALL: usize = 60_001;

fn layout<T: Element>(tensors: &[(Codec, &[usize])]) -> Layout {
    let mut builder = Layout::builder::<T>();
    for (codec, shape) in tensors {
        builder.tensor(*codec, shape).unwrap();
    }
    builder.build()
}

/// Encodes, recodes and decodes in buffers of just the layout's sizes, and gives all the outputs.
/// The outputs start as `byte`, and the packed ones lie `shift` bytes into their allocations.
fn outputs<T: Element>(rig: &Rig, layout: &Layout, byte: u8, shift: usize) -> Vec<Vec<u8>> {
    let (Rig { gpu, stream, .. }, len, packed_len) = (rig, layout.len(), layout.packed_len());
    let (to, from) = (Encode::new(layout), Decode::new(layout));
    let (values, old) = (rig.buffer::<T>(len, 1), rig.buffer::<T::Wide>(len, 2));
    let (mut new, mut decoded) = (rig.buffer::<T::Wide>(len, byte), rig.buffer::<T>(len, byte));
    let [mut both, mut sum] =
        [2, 1].map(|count| rig.buffer::<u8>(shift + count * packed_len, byte));
    let (mut both, mut sum) = (both.slice_mut(shift..), sum.slice_mut(shift..));

    let (mut first, mut second) = both.split_at_mut(packed_len);
    gpu.encode(stream, to, &values, DeviceResidual::None, &mut first)
        .unwrap();
    gpu.encode(
        stream,
        to,
        &values,
        DeviceResidual::Separate(&old, &mut new),
        &mut second,
    )
    .unwrap();
    let residual = DeviceResidual::InPlace(&mut new);
    gpu.recode(stream, from.inputs(2), &both, to, residual, &mut sum)
        .unwrap();
    gpu.decode(stream, from, &sum, &mut decoded).unwrap();
    gpu.decode(stream, from.accumulate(true), &sum, &mut decoded)
        .unwrap();
    gpu.decode(stream, from.inputs(2).accumulate(true), &both, &mut decoded)
        .unwrap();
    vec![
        rig.bytes(&both),
        rig.bytes(&sum),
        rig.bytes(&new),
        rig.bytes(&decoded),
    ]
}

fn check_extents<T: Element>(rig: &Rig) {
    let shapes: [&[usize]; 6] = [
        &[1],
        &[5, 1025],
        &[300, 7],
        &[2, 13_000],
        &[20_000],
        &[2, TALL],
    ];
    let mut layouts = Vec::new();
    for &codec in Codec::ALL {
        layouts.extend(
            shapes
                .iter()
                .filter_map(|shape| Layout::new::<T>(codec, shape).ok()),
        );
    }
    let mut mixed = layout::<T>(&[
        (Codec::Rot3, &[5000]),
        (Codec::Cntk2, &[3, 65]),
        (Codec::Exact, &[1027]),
        (Codec::Cntk1, &[9, 3000]),
        (Codec::Cntk4, &[9000]),
    ]);
    let mut builder = Layout::builder::<T>();
    builder
        .append(&mixed)
        .unwrap()
        .tensor_by_rows(Codec::Rot4, &[40, 100])
        .unwrap();
    mixed = builder.tensor(Codec::Cntk1Mean, &[TALL]).unwrap().build();
    for layout in layouts.iter().chain([&mixed]) {
        let same = outputs::<T>(rig, layout, 0, 0) == outputs::<T>(rig, layout, 0xff, 1);
        assert!(same, "an output kept some of its old bytes: {layout:?}");
    }
}

#[test]
fn launches_stay_inside_their_buffers_and_fill_their_outputs_at_any_alignment() {
    recorded(|rig| {
        check_extents::<f32>(rig);
        check_extents::<f64>(rig);
        check_extents::<f16>(rig);
        check_extents::<bf16>(rig);
    });
}

/// Buffers for calls with one layout.
struct Case {
    layout: Layout,
    values: CudaSlice<f32>,
    packed: CudaSlice<u8>,
}

impl Case {
    fn new(rig: &Rig, layout: &Layout) -> Self {
        Self {
            layout: layout.clone(),
            values: rig.buffer(layout.len(), 1),
            packed: rig.buffer(layout.packed_len(), 0),
        }
    }

    fn round_trip(&mut self, rig: &Rig, stream: &Arc<CudaStream>) {
        let (to, from) = (Encode::new(&self.layout), Decode::new(&self.layout));
        rig.gpu
            .encode(
                stream,
                to,
                &self.values,
                DeviceResidual::None,
                &mut self.packed,
            )
            .unwrap();
        rig.gpu
            .decode(stream, from, &self.packed, &mut self.values)
            .unwrap();
    }
}

/// A layout that needs both a table of tensors and scratch.
fn with_table_and_scratch() -> Layout {
    layout::<f32>(&[
        (Codec::Rot4, &[3000]),
        (Codec::Exact, &[9]),
        (Codec::Cntk1, &[TALL]),
    ])
}

#[test]
fn tensors_share_launches_unless_their_columns_are_tall() {
    recorded(|rig| {
        let check = |tensors: &[(Codec, &[usize])], expected: &str| {
            let mut case = Case::new(rig, &layout::<f32>(tensors));
            let ((), log) = calls_of(|| case.round_trip(rig, &rig.stream));
            assert_eq!(log.kernels().join(" "), expected);
        };
        let many = [Codec::Rot1, Codec::Exact, Codec::Rot8].map(|codec| (codec, &[2000][..]));
        check(&many.repeat(20), "encode_blocks decode_blocks");
        let short = [(Codec::Cntk1, &[4, 100][..]), (Codec::Cntk4, &[2, 8192])];
        check(&short.repeat(20), "encode_tiles decode_tiles");
        check(
            &[short[0], (Codec::Cntk1, &[8193]), (Codec::Cntk2, &[16_000])],
            "encode_tiles encode_tiles decode_tiles decode_tiles",
        );
        check(&[(Codec::Cntk1, &[20_000])], "encode_tiles decode_spans");
        check(
            &[(Codec::Cntk4, &[TALL])],
            "measure_spans bound_columns encode_spans decode_spans",
        );
        check(
            &[(Codec::Cntk1Mean, &[TALL])],
            "measure_spans bound_columns measure_spans bound_columns encode_spans decode_spans",
        );
    });
}

#[test]
fn many_inputs_of_few_blocks_are_summed_in_teams() {
    recorded(|rig| {
        let layout = layout::<f32>(&[(Codec::Rot4, &[3000]), (Codec::Exact, &[9])]);
        let (to, from) = (Encode::new(&layout), Decode::new(&layout).inputs(16));
        let inputs = rig.buffer::<u8>(16 * layout.packed_len(), 1);
        let [first, second] = [0, 0xff].map(|byte| {
            let mut sum = rig.buffer::<u8>(layout.packed_len(), byte);
            let residual = DeviceResidual::<f32>::None;
            let (result, log) = calls_of(|| {
                rig.gpu
                    .recode(&rig.stream, from, &inputs, to, residual, &mut sum)
            });
            result.unwrap();
            assert_eq!(log.kernels().join(" "), "sum_blocks_in_teams encode_blocks");
            rig.bytes(&sum)
        });
        assert_eq!(first, second);
    });
}

#[test]
fn no_call_blocks_and_a_repeated_one_links_allocates_and_uploads_nothing() {
    recorded(|rig| {
        let mut case = Case::new(rig, &with_table_and_scratch());
        let counts = [(); 2].map(|()| {
            let ((), log) = calls_of(|| case.round_trip(rig, &rig.stream));
            assert_eq!(log.count(Call::Block), 0);
            [
                log.count(Call::Link),
                log.count(Call::Allocate),
                log.copied()[0].min(1),
            ]
        });
        assert_eq!(counts, [[4, 2, 1], [0, 0, 0]]);
    });
}

#[test]
fn threads_that_make_their_first_calls_together_link_each_module_once_and_do_not_block() {
    recorded(|rig| {
        let (layout, together) = (layout::<f32>(&[(Codec::Rot4, &[9])]), Barrier::new(4));
        let first_call = || {
            let (mut case, stream) = (Case::new(rig, &layout), rig.new_stream());
            together.wait();
            let ((), log) = calls_of(|| case.round_trip(rig, &stream));
            assert_eq!(log.count(Call::Block), 0);
            log.count(Call::Link)
        };
        let links = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(first_call))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(links.iter().sum::<usize>(), 2);
    });
}

#[test]
fn calls_on_different_streams_share_no_table_and_no_scratch() {
    recorded(|rig| {
        let layout = with_table_and_scratch();
        let mut cases = [(); 3].map(|()| (Case::new(rig, &layout), rig.new_stream()));
        for _ in 0..2 {
            cases
                .iter_mut()
                .for_each(|(case, stream)| case.round_trip(rig, stream));
        }
        let [first, others @ ..] = cases.map(|(case, _)| rig.bytes(&case.values));
        assert!(others.iter().all(|other| *other == first));
    });
}

#[test]
fn a_call_follows_its_buffers_uses_on_other_streams_and_they_follow_it() {
    recorded(|rig| {
        let layout = layout::<f32>(&[(Codec::Rot4, &[3000])]);
        let results = [
            [(); 3].map(|()| rig.stream.clone()),
            [(); 3].map(|()| rig.new_stream()),
        ]
        .map(|streams| {
            let (mut case, mut residual) = (Case::new(rig, &layout), rig.buffer::<f32>(3000, 2));
            for stream in streams.iter().cycle().take(6) {
                // Each buffer is used alone too, so that the order of another cannot cover for it.
                let fresh = Case::new(rig, &layout);
                let (values, mut packed) = (fresh.values, fresh.packed);
                let feedback = DeviceResidual::InPlace(&mut residual);
                rig.gpu
                    .encode(stream, Encode::new(&layout), &values, feedback, &mut packed)
                    .unwrap();
                case.round_trip(rig, stream);
            }
            [rig.bytes(&case.values), rig.bytes(&residual)]
        });
        assert!(results[0] == results[1]);
    });
}

#[test]
fn a_list_is_uploaded_when_its_addresses_change_and_gives_the_bytes_of_one_buffer() {
    recorded(|rig| {
        let layout = layout::<f32>(&[
            (Codec::Rot4, &[3000]),
            (Codec::Exact, &[9]),
            (Codec::Cntk1, &[70]),
        ]);
        let (Rig { gpu, stream, .. }, mut flat) = (rig, Case::new(rig, &layout));
        flat.round_trip(rig, stream);
        // These are more lists than a layout keeps tables for, so some tables are freed while in use.
        let lists = (0..20).map(|_| {
            let mut list = [3000, 9, 70].map(|len| rig.buffer::<f32>(len, 1));
            let mut packed = rig.buffer::<u8>(layout.packed_len(), 0);
            let ((), log) = calls_of(|| {
                gpu.encode_list(
                    stream,
                    Encode::new(&layout),
                    &list,
                    DeviceResidual::None,
                    &mut packed,
                )
                .unwrap();
                gpu.decode_list(stream, Decode::new(&layout), &packed, &mut list)
                    .unwrap();
            });
            assert_eq!(log.work().len() - log.kernels().len(), 1, "{log:?}");
            list
        });
        for list in lists.collect::<Vec<_>>() {
            assert!(list.map(|tensor| rig.bytes(&tensor)).concat() == rig.bytes(&flat.values));
        }
    });
}
