//! All ranks' flat schedules in one loop, with the bytes moved by hand: what every engine must agree
//! with.

use std::collections::{HashMap, VecDeque};

use grad_reduce::quantize::Cpu;
use grad_reduce::schedule::{Buffers, Processor, RawBytes, Recipe, Schedule, Step, Topology};
use grad_reduce::{Levels, Policy, Round, Tensor};

pub(crate) struct ByHand {
    pub(crate) schedules: Vec<Schedule>,
    pub(crate) senders: Vec<Vec<f32>>,
    pub(crate) owners: Vec<Vec<f32>>,
}

pub(crate) fn raw<T>(values: &mut [T]) -> RawBytes {
    let address = values.as_mut_ptr().expose_provenance();
    RawBytes::new(address as u64, size_of_val(values))
}

impl ByHand {
    pub(crate) fn new(policy: &Policy, tensors: &[Tensor], ranks: usize) -> Self {
        let recipe = Recipe::new::<f32>(policy, tensors).unwrap();
        let (recipe, topology) = (recipe.levels(Levels::Flat), Topology::new(0..ranks));
        let schedule = |rank| Schedule::new(&recipe, &topology, rank).unwrap();
        let schedules: Vec<_> = (0..ranks).map(schedule).collect();
        let [senders, owners] = [0, 1].map(|kind| {
            let len = |each: &Schedule| each.residuals()[kind].iter().map(|r| r.len()).sum();
            schedules.iter().map(|each| vec![0.0; len(each)]).collect()
        });
        Self {
            schedules,
            senders,
            owners,
        }
    }

    pub(crate) fn all_reduce(&mut self, round: Round, inputs: &[Vec<f32>]) -> Vec<f32> {
        let (cpu, mut values) = (Processor::Cpu(Cpu::new()), inputs.to_vec());
        // Ones everywhere decode as NaN, so reading the padding would show.
        let ones = |each: &Schedule| vec![u64::MAX; each.scratch_bytes().div_ceil(8)];
        let mut scratches: Vec<_> = self.schedules.iter().map(ones).collect();
        let mut steps: Vec<_> = (self.schedules.iter().map(|each| each.steps().iter())).collect();
        loop {
            let mut mail = HashMap::<_, VecDeque<Vec<u8>>>::new();
            let mut started = Vec::new();
            for (rank, schedule) in self.schedules.iter().enumerate() {
                let mut buffers = Buffers::default();
                buffers.input = raw(&mut values[rank]);
                buffers.output = buffers.input;
                buffers.residuals = [raw(&mut self.senders[rank]), raw(&mut self.owners[rank])];
                buffers.scratch = raw(&mut scratches[rank]);
                let next_exchange = steps[rank].find_map(|step| match step {
                    Step::Code(coding) => {
                        // SAFETY: the buffers are this rank's own vectors.
                        unsafe { schedule.code(coding, &cpu, round, &buffers) }.unwrap();
                        None
                    }
                    Step::Start(exchange) => Some(exchange),
                    Step::Finish => None,
                });
                let scratch: &[u8] = bytemuck::cast_slice(&scratches[rank]);
                for transfer in next_exchange.iter().flat_map(|each| each.transfers()) {
                    for message in transfer.sends() {
                        let letters = mail.entry((rank, message.peer())).or_default();
                        letters.push_back(scratch[message.bytes()].to_vec());
                    }
                }
                started.extend(next_exchange);
            }
            if started.is_empty() {
                return values.swap_remove(0);
            }
            for (rank, exchange) in started.into_iter().enumerate() {
                let scratch: &mut [u8] = bytemuck::cast_slice_mut(&mut scratches[rank]);
                for message in exchange.transfers().iter().flat_map(|each| each.receives()) {
                    let letters = mail.get_mut(&(message.peer(), rank)).unwrap();
                    scratch[message.bytes()].copy_from_slice(&letters.pop_front().unwrap());
                }
            }
        }
    }
}
