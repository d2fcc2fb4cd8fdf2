//! All ranks in one loop, with the bytes moved by hand: what every engine must agree with.

use grad_reduce::{Plan, Policy, Round, Tensor, quantize::Cpu};

pub(crate) struct ByHand {
    pub(crate) plans: Vec<Plan>,
    pub(crate) senders: Vec<Vec<f32>>,
    pub(crate) owners: Vec<Vec<f32>>,
}

impl ByHand {
    pub(crate) fn new(policy: &Policy, tensors: &[Tensor], ranks: usize) -> Self {
        let plan = |rank| Plan::new::<f32>(policy, tensors, rank, ranks).unwrap();
        let plans: Vec<_> = (0..ranks).map(plan).collect();
        Self {
            senders: vec![vec![0.0; plans[0].len()]; ranks],
            owners: plans.iter().map(|p| vec![0.0; p.stripe().len()]).collect(),
            plans,
        }
    }

    pub(crate) fn all_reduce(&mut self, round: Round, inputs: &[Vec<f32>]) -> Vec<f32> {
        let (cpu, ranks) = (Cpu::new(), self.plans.len());
        let stride = self.plans[0].scatter_bytes();
        // Ones everywhere decode as NaN, so reading the padding would show.
        let mut sent = vec![vec![0xff; ranks * stride]; ranks];
        for (rank, plan) in self.plans.iter().enumerate() {
            let (steps, residual) = (plan.on_cpu(&cpu, round), &mut self.senders[rank][..]);
            steps
                .encode(&inputs[rank], Some(residual), &mut sent[rank])
                .unwrap();
        }
        let mut gathered = Vec::new();
        for (rank, plan) in self.plans.iter().enumerate() {
            let pieces: Vec<_> = sent.iter().map(|s| &s[rank * stride..][..stride]).collect();
            let (steps, residual) = (plan.on_cpu(&cpu, round), &mut self.owners[rank][..]);
            let mut mean = vec![0xff; plan.gather_bytes()];
            steps
                .recode(&pieces.concat(), Some(residual), &mut mean)
                .unwrap();
            gathered.extend(mean);
        }
        let mut values = vec![f32::NAN; inputs[0].len()];
        let steps = self.plans[0].on_cpu(&cpu, round);
        steps.decode(&gathered, &mut values).unwrap();
        values
    }
}
