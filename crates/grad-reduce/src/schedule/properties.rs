//! Runs all ranks' schedules in one process, for random topologies, and checks every step.

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::Pod;
use quantize::{Codec, Cpu, Element, bf16, f16};

use super::scratch::ALIGNMENT;
use super::*;
use crate::coding::{Buffer, Region};
use crate::seed::hash;
use crate::{Levels, Policy, Tensor};

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/support/data.rs"]
mod data;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = hash([self.0, 1]);
        self.0 as usize % limit
    }

    fn pick<X: Copy>(&mut self, choices: &[X]) -> X {
        choices[self.below(choices.len())]
    }

    /// Up to nine ranks: on hosts of any sizes, or on a grid in either order.
    fn topology(&mut self) -> Topology {
        let (hosts, seats) = (1 + self.below(3), 1 + self.below(3));
        match self.below(4) {
            0 => Topology::new((0..hosts * seats).map(|rank| rank / seats)),
            1 => Topology::new((0..hosts * seats).map(|rank| rank % hosts)),
            _ => Topology::new((0..1 + self.below(9)).map(|_| self.below(hosts + 1))),
        }
    }

    fn way_to_move(&mut self, recipe: Recipe, ranks: usize) -> Recipe {
        let root = self.below(ranks);
        recipe
            .collective(self.pick(&[Collective::AllGather, Collective::Broadcast { root }]))
            .levels(self.pick(&[Levels::Auto, Levels::Auto, Levels::Flat]))
            .pace(Pace::new(1 + self.below(4)).chunk_len(self.pick(&[1, 20_000, usize::MAX])))
    }
}

struct Rank<T> {
    schedule: Schedule,
    next_step: usize,
    input: Vec<T>,
    output: Vec<T>,
    residuals: [Vec<f32>; 2],
    scratch: Vec<u64>,
    /// The named buffer that each aligned stretch of scratch last belonged to.
    tenants: Vec<Option<Buffer>>,
    in_flight: VecDeque<Exchange>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl<T: Pod> Rank<T> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.scratch)
    }

    /// Sets every bit of the bytes that a buffer has not written, which every codec decodes as NaN. So
    /// a step spoils the result if it reads such bytes, or bytes that another buffer has overwritten.
    fn touch(&mut self, region: &Region, writes: bool) {
        if !matches!(region.buffer, Buffer::Scratch { .. }) {
            return;
        }
        for exchange in &self.in_flight {
            let busy = exchange
                .receives()
                .chain(exchange.sends().filter(|_| writes));
            for message in busy {
                assert!(
                    !overlap(&message.bytes(), &region.bytes),
                    "{region} is in flight"
                );
            }
        }
        for at in region.bytes.start / ALIGNMENT..region.bytes.end.div_ceil(ALIGNMENT) {
            if self.tenants[at].replace(region.buffer) != Some(region.buffer) {
                self.bytes()[at * ALIGNMENT..][..ALIGNMENT].fill(0xff);
            }
        }
    }

    /// Runs up to the next `Finish`, and tells whether there was one.
    fn advance(&mut self) -> bool {
        while let Some(step) = self.schedule.steps().get(self.next_step).cloned() {
            self.next_step += 1;
            match step {
                Step::Code(coding) => self.code(&coding),
                Step::Start(exchange) => {
                    exchange
                        .receives()
                        .for_each(|message| self.touch(&message.region, true));
                    self.in_flight.push_back(exchange.clone());
                    exchange
                        .sends()
                        .for_each(|message| self.touch(&message.region, false));
                }
                Step::Finish => return true,
            }
        }
        assert!(self.in_flight.is_empty());
        false
    }

    fn code(&mut self, coding: &Coding) {
        assert!(coding.from.buffer != coding.to.buffer);
        self.touch(&coding.from, false);
        self.touch(&coding.to, true);
        coding
            .columns
            .iter()
            .for_each(|table| self.touch(table, false));
        let buffers = Buffers {
            input: RawBytes::of(&self.input),
            output: RawBytes::of_mut(&mut self.output),
            residuals: self
                .residuals
                .each_mut()
                .map(|residual| RawBytes::of_mut(residual)),
            scratch: RawBytes::of_mut(&mut self.scratch),
            ..Buffers::default()
        };
        let cpu = Processor::Cpu(Cpu::new().with_threads(1).unwrap());
        // SAFETY: the buffers are separate vectors of this rank's.
        unsafe { self.schedule.code(coding, &cpu, Round::new(5, 7), &buffers) }.unwrap();
    }
}

/// Delivers the oldest exchange of every rank, in which each send must have its receive.
fn deliver<T: Pod>(ranks: &mut [Rank<T>], topology: &Topology) {
    let oldest = |rank: &mut Rank<T>| rank.in_flight.pop_front().unwrap();
    let exchanges: Vec<_> = ranks.iter_mut().map(oldest).collect();
    for (from, to) in
        (0..ranks.len()).flat_map(|from| (0..exchanges.len()).map(move |to| (from, to)))
    {
        let sends: Vec<_> = exchanges[from]
            .sends()
            .filter(|each| each.peer == to)
            .collect();
        let receives: Vec<_> = exchanges[to]
            .receives()
            .filter(|each| each.peer == from)
            .collect();
        assert_eq!(sends.len(), receives.len(), "from {from} to {to}");
        for (send, receive) in sends.into_iter().zip(receives) {
            let bytes = ranks[from].bytes()[send.bytes()].to_vec();
            ranks[to].bytes()[receive.bytes()].copy_from_slice(&bytes);
        }
    }
    for exchange in &exchanges {
        let received = exchange.receives().map(|each| each.bytes().len());
        let distinct = exchange.received_bytes().iter().map(Range::len).sum();
        assert_eq!(received.sum::<usize>(), distinct, "bytes arrive twice");
    }
    check_circles(&exchanges, topology);
}

/// On one level or on a grid, an engine may run each transfer as one call on a group: of all ranks,
/// of a host or of a seat. All members must then make the same call, and it must move just what the
/// messages would.
fn check_circles(exchanges: &[Exchange], topology: &Topology) {
    let grid = topology.grid();
    for (rank, exchange) in exchanges.iter().enumerate() {
        for (index, transfer) in exchange.transfers().iter().enumerate() {
            let own_host = grid.iter().flatten().find(|host| host.contains(&rank));
            let members: Vec<_> = match (transfer.among(), own_host) {
                (Among::AllRanks, _) => (0..exchanges.len()).collect(),
                (Among::ThisHost, Some(host)) => host.clone(),
                (Among::Hosts, Some(host)) => {
                    let seat = host.binary_search(&rank).unwrap();
                    grid.iter().flatten().map(|host| host[seat]).collect()
                }
                (_, None) => {
                    assert!(transfer.as_collective().is_none());
                    continue;
                }
            };
            let call = |each: &Transfer| {
                let collective = each.as_collective();
                (
                    each.among(),
                    collective.map(|(kind, _, to)| (kind, to.len())),
                )
            };
            for &member in &members {
                let other = &exchanges[member].transfers()[index];
                assert_eq!(call(other), call(transfer));
                let sent = transfer.sends().iter().filter(|each| each.peer == member);
                let received = other.receives().iter().filter(|each| each.peer == rank);
                let (sent, received) = (sent.count(), received.count());
                assert!(sent == received && sent <= 1);
            }
            assert!(
                transfer
                    .sends()
                    .iter()
                    .all(|each| members.contains(&each.peer))
            );
            check_pattern(transfer, rank, &members);
        }
    }
}

fn check_pattern(transfer: &Transfer, rank: usize, members: &[usize]) {
    let Some((pattern, from, to)) = transfer.as_collective() else {
        return;
    };
    let stride = to.len() / members.len();
    let slot = |all: &Range<usize>, member| {
        let start = all.start + members.binary_search(&member).unwrap() * stride;
        start..start + stride
    };
    let (peers, sent): (_, &dyn Fn(usize) -> Range<usize>) = match pattern {
        Pattern::AllToAll => (members.len(), &|peer| slot(&from, peer)),
        Pattern::AllGather => (members.len() - 1, &|_| slot(&to, rank)),
    };
    let (sends, receives) = (transfer.sends(), transfer.receives());
    assert!(pattern == Pattern::AllToAll || from == slot(&to, rank));
    assert_eq!((sends.len(), receives.len()), (peers, peers));
    assert!(sends.iter().all(|each| each.bytes() == sent(each.peer)));
    assert!(
        receives
            .iter()
            .all(|each| each.bytes() == slot(&to, each.peer))
    );
}

/// Each rank's output.
fn run<T: Pod>(recipe: &Recipe, topology: &Topology, inputs: &[Vec<T>], nan: T) -> Vec<Vec<T>> {
    let rank = |(rank, input): (usize, &Vec<T>)| {
        let schedule = Schedule::new(recipe, topology, rank).unwrap();
        Rank {
            next_step: 0,
            input: input.clone(),
            output: vec![nan; schedule.output.len()],
            residuals: schedule
                .residuals
                .each_ref()
                .map(|each| vec![0.0; each.len()]),
            scratch: vec![0; schedule.scratch_bytes().next_multiple_of(ALIGNMENT) / 8],
            tenants: vec![None; schedule.scratch_bytes().div_ceil(ALIGNMENT)],
            in_flight: VecDeque::new(),
            schedule,
        }
    };
    let mut ranks: Vec<_> = inputs.iter().enumerate().map(rank).collect();
    loop {
        let waiting: Vec<_> = ranks.iter_mut().map(Rank::advance).collect();
        if !waiting.contains(&true) {
            return ranks.into_iter().map(|rank| rank.output).collect();
        }
        assert!(!waiting.contains(&false));
        deliver(&mut ranks, topology);
    }
}

/// What each rank gives, so that an all-gather or a broadcast ends with `whole`.
fn inputs_to_move<T: Pod>(recipe: &Recipe, ranks: usize, whole: &[T]) -> Vec<Vec<T>> {
    let input = |rank| match recipe.root() {
        None => whole[recipe.stripe(rank, ranks).unwrap()].to_vec(),
        Some(root) if root == rank => whole.to_vec(),
        Some(_) => vec![T::zeroed(); whole.len()],
    };
    (0..ranks).map(input).collect()
}

fn check_a_random_case<T: Element>(
    seed: u64,
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
    rounding: f64,
) {
    let random = &mut Random(seed);
    let topology = random.topology();
    let (ranks, root) = (topology.ranks(), random.below(topology.ranks()));
    let (codec, once) = random.pick(&[
        (Codec::Rot4, 0.0116),
        (Codec::Rot2, 0.135),
        (Codec::Exact, 0.0),
    ]);
    let policy = Policy::new(codec)
        .error_feedback(random.below(2) == 0)
        .row_scales(random.below(2) == 0);
    let shapes = [
        [1, 9000 + random.below(30_000)],
        [1, random.below(50)],
        [90, 100 + random.below(100)],
    ];
    let (tensors, len) = (
        shapes.map(|shape| Tensor::new(&shape)),
        shapes.iter().map(|[a, b]| a * b).sum(),
    );
    let levels = random.pick(&[Levels::Auto, Levels::Auto, Levels::Flat]);
    let (op, collective) = (
        random.pick(&[Op::Mean, Op::Sum]),
        random.pick(&[
            Collective::AllReduce,
            Collective::AllReduce,
            Collective::ReduceScatter,
            Collective::AllGather,
            Collective::Broadcast { root },
        ]),
    );
    let whole = Recipe::new::<T>(&policy, &tensors)
        .unwrap()
        .levels(levels)
        .op(op)
        .collective(collective);
    let pace = Pace::new(1 + random.below(4)).chunk_len(random.pick(&[1, 20_000]));
    let case = format!("seed {seed}: {collective:?}, {levels:?}, {codec}, {topology:?}");

    let widened = |values: &Vec<T>| values.iter().map(|&value| widen(value)).collect::<Vec<_>>();
    let gradient = |rank| {
        data::noise(seed * 16 + rank as u64, len)
            .into_iter()
            .map(narrow)
            .collect()
    };
    let mut inputs: Vec<Vec<T>> = (0..ranks).map(gradient).collect();
    let mut exact = data::mean(&inputs.iter().map(widened).collect::<Vec<_>>());
    if !whole.reduces() {
        exact = widened(&inputs[0]);
        inputs = inputs_to_move(&whole, ranks, &inputs[0]);
    } else if op == Op::Sum {
        exact.iter_mut().for_each(|mean| *mean *= ranks as f32);
    }

    let [outputs, in_one_chunk] = [whole.clone().pace(pace), whole].map(|recipe| {
        let outputs = run(&recipe, &topology, &inputs, narrow(f32::NAN));
        outputs.iter().map(widened).collect::<Vec<_>>()
    });
    assert!(outputs == in_one_chunk, "{case}");
    let result = match collective {
        Collective::ReduceScatter => outputs.concat(),
        _ => {
            assert!(outputs.iter().all(|output| *output == outputs[0]), "{case}");
            outputs[0].clone()
        }
    };

    let hosts = topology.hosts_of_ranks().iter().max().unwrap() + 1;
    let swaps = levels == Levels::Auto && (hosts == 2 || ranks == 2);
    let predicted = match collective == Collective::AllReduce && !swaps {
        true => 2.0 * once + once * once,
        false => once,
    };
    let error = data::error(&result, &exact);
    assert!(
        (error - predicted).abs() < 0.07 * predicted + rounding,
        "{case}: {error}"
    );
}

#[test]
fn on_random_topologies_messages_match_ranks_agree_and_the_error_is_as_predicted() {
    for seed in 0..150 {
        check_a_random_case::<f32>(seed, |value| value, |value| value, 1e-13);
    }
    for seed in 150..200 {
        check_a_random_case(seed, bf16::from_f32, bf16::to_f32, 4e-6);
    }
}

#[test]
fn on_random_topologies_a_strong_column_of_one_rank_drowns_no_other() {
    const ROW: usize = 200;
    for seed in 0..60 {
        let random = &mut Random(seed);
        let (topology, policy) = (random.topology(), Policy::default().exact_below(0));
        let (ranks, odd_one) = (topology.ranks(), random.below(topology.ranks()));
        // Each shard alone has too few rows to be measured.
        let shards = [0, 1, 2, 3].map(|key| Tensor::new(&[10, ROW]).key(key).matrix(0));
        let recipe = Recipe::new::<f32>(&policy, &shards).unwrap();
        let collective = random.pick(&[Collective::AllReduce, Collective::ReduceScatter]);
        let recipe = recipe
            .collective(collective)
            .levels(random.pick(&[Levels::Auto, Levels::Flat]));
        let mut inputs =
            Vec::from_iter((0..ranks).map(|rank| data::noise(seed * 16 + rank as u64, 40 * ROW)));
        let column = random.below(ROW);
        inputs[odd_one][column..]
            .iter_mut()
            .step_by(ROW)
            .for_each(|value| *value *= 1000.0);

        let outputs = run(
            &recipe.pace(Pace::new(2).chunk_len(1)),
            &topology,
            &inputs,
            f32::NAN,
        );
        let result = match collective {
            Collective::AllReduce => outputs[ranks - 1].clone(),
            _ => outputs.concat(),
        };
        assert!(collective != Collective::AllReduce || outputs.iter().all(|each| *each == result));
        let [mut result, mut exact] = [result, data::mean(&inputs)];
        for values in [&mut result, &mut exact] {
            values[column..]
                .iter_mut()
                .step_by(ROW)
                .for_each(|value| *value = 0.0);
        }
        let error = data::error(&result, &exact);
        assert!(error < 0.05, "seed {seed}: {error} on {topology:?}");
    }
}

#[test]
fn plain_bytes_of_any_lengths_arrive_as_they_are() {
    for seed in 0..200 {
        let random = &mut Random(seed);
        let topology = random.topology();
        let (ranks, usual) = (topology.ranks(), random.below(40_000));
        let longest = random.pick(&[0, 3, 40_000]);
        let length = |_| match longest {
            0 => usual,
            _ => random.below(longest) * random.below(2),
        };
        let lengths: Vec<_> = (0..ranks).map(length).collect();
        let recipe = random.way_to_move(Recipe::bytes(&lengths).unwrap(), ranks);
        let whole: Vec<_> = (0..recipe.len()).map(|_| random.below(255) as u8).collect();
        let inputs = inputs_to_move(&recipe, ranks, &whole);
        let outputs = run(&recipe, &topology, &inputs, 255);
        assert!(outputs.iter().all(|each| *each == whole), "seed {seed}");
    }
}

fn check_that_exact_tensors_keep_their_bits<T: Element>(seed: u64) {
    let random = &mut Random(seed);
    let topology = random.topology();
    let (ranks, coded) = (topology.ranks(), random.pick(&[0, 1, 5000]));
    let (mut tensors, mut whole, mut exact) = (Vec::new(), Vec::<T>::new(), Vec::new());
    // The first tensor has every pattern of 16 bits, also as the high half of a wider value.
    for len in [1 << 16, random.below(9), 1 + random.below(3000)] {
        let words = (0..len * size_of::<T>() / 2).map(|at| (at / (size_of::<T>() / 2)) as u16);
        exact.push(whole.len()..whole.len() + len);
        whole.extend(bytemuck::pod_collect_to_vec::<_, T>(
            &words.rev().collect::<Vec<_>>(),
        ));
        whole.resize(whole.len() + coded, T::default());
        tensors.push(Tensor::new(&[len]).codec(Codec::Exact));
        tensors.push(Tensor::new(&[coded]).codec(Codec::Rot4));
    }
    let recipe = Recipe::new::<T>(&Policy::default(), &tensors).unwrap();
    let recipe = random.way_to_move(recipe, ranks);
    let inputs = inputs_to_move(&recipe, ranks, &whole);
    for output in run(&recipe, &topology, &inputs, whole[1]) {
        for values in &exact {
            let [got, sent]: [&[u8]; 2] =
                [&output, &whole].map(|each| bytemuck::cast_slice(&each[values.clone()]));
            assert!(got == sent, "seed {seed}");
        }
    }
}

#[test]
fn exact_tensors_that_are_only_moved_keep_every_bit_alone_and_beside_coded_ones() {
    for seed in (0..60).step_by(4) {
        check_that_exact_tensors_keep_their_bits::<bf16>(seed);
        check_that_exact_tensors_keep_their_bits::<f16>(seed + 1);
        check_that_exact_tensors_keep_their_bits::<f32>(seed + 2);
        check_that_exact_tensors_keep_their_bits::<f64>(seed + 3);
    }
}
