//! How good a GPU is beside its rivals, as a pure function.

use std::fmt;

use crate::Gpu;

/// The merit of a figure that a card does not report, which is neither the best nor the worst.
const NEUTRAL: f64 = 0.5;

/// How GPUs are ranked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// CNTK's five terms, each bounded: GPU load, memory load, speed, free memory and other jobs.
    #[default]
    Balanced,
    /// Kaldi's: the share of its own memory that is free.
    FreeShare,
    /// OpenMVS's: peak FLOPS.
    PeakFlops,
}

/// Gives terms of [`Policy::Balanced`] more weight. Preferences combine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Preference {
    /// Triples the weight of having no other jobs.
    NoSharing,
    /// Doubles the weight of free memory.
    Memory,
    /// Doubles the weights of both loads.
    LowLoad,
    /// Doubles the weight of speed.
    Speed,
}

/// A number from 0 to 1, higher for a better GPU, and the terms that it is the weighted mean of.
#[derive(Debug, Clone, PartialEq)]
pub struct Score {
    terms: Vec<Term>,
}

/// One reason for a [`Score`].
#[derive(Debug, Clone, PartialEq)]
pub struct Term {
    name: &'static str,
    merit: Option<f64>,
    weight: f64,
}

impl Policy {
    /// Scores `gpu`. Speed and free memory count as shares of the best among it and its `rivals`.
    pub(crate) fn score(self, preferences: &[Preference], gpu: &Gpu, rivals: &[&Gpu]) -> Score {
        let share_of_best = |figure: fn(&Gpu) -> Option<f64>| {
            let own = figure(gpu)?;
            Some(share(
                own,
                rivals
                    .iter()
                    .filter_map(|rival| figure(rival))
                    .fold(own, f64::max),
            ))
        };
        let free = |gpu: &Gpu| gpu.free_bytes.map(|bytes| bytes as f64);
        let spare = |load: Option<f64>| load.map(|percent| 1.0 - percent / 100.0);
        let boost = |preference, factor| {
            if preferences.contains(&preference) {
                factor
            } else {
                1.0
            }
        };
        let term = |name, merit, weight| Term {
            name,
            merit,
            weight,
        };

        let speed = share_of_best(Gpu::peak_flops);
        let mut terms = match self {
            Self::Balanced => {
                let low_load = boost(Preference::LowLoad, 2.0);
                let alone = gpu.other_jobs().map(|jobs| 1.0 / (1.0 + f64::from(jobs)));
                vec![
                    term("gpu load", spare(gpu.load()), 0.15 * low_load),
                    term("memory load", spare(gpu.memory_load()), 0.1 * low_load),
                    term("speed", speed, 0.2 * boost(Preference::Speed, 2.0)),
                    term(
                        "free memory",
                        share_of_best(free),
                        0.2 * boost(Preference::Memory, 2.0),
                    ),
                    term("other jobs", alone, 0.2 * boost(Preference::NoSharing, 3.0)),
                ]
            }
            Self::FreeShare => {
                let merit = free(gpu)
                    .zip(gpu.total_bytes)
                    .map(|(f, all)| share(f, all as f64));
                vec![term("free share", merit, 1.0)]
            }
            Self::PeakFlops => vec![term("speed", speed, 1.0)],
        };
        let total: f64 = terms.iter().map(Term::weight).sum();
        terms.iter_mut().for_each(|term| term.weight /= total);
        Score { terms }
    }
}

fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 {
        (part / whole).min(1.0)
    } else {
        0.0
    }
}

impl Score {
    /// The score itself.
    pub fn value(&self) -> f64 {
        self.terms
            .iter()
            .map(|term| term.weight * term.merit.unwrap_or(NEUTRAL))
            .sum()
    }

    /// What it is made of.
    pub fn terms(&self) -> &[Term] {
        &self.terms
    }
}

impl Term {
    /// `gpu load`, `memory load`, `speed`, `free memory`, `other jobs` or `free share`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// From 0 (worst) to 1 (best). An unknown merit counts as one half.
    pub fn merit(&self) -> Option<f64> {
        self.merit
    }

    /// Its share of the score. The weights add up to 1.
    pub fn weight(&self) -> f64 {
        self.weight
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.merit {
            Some(merit) => write!(f, "{} {merit:.2}", self.name),
            None => write!(f, "{} unknown", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::gpu::Load;

    fn winner(preferences: &[Preference], pair: [&Gpu; 2]) -> usize {
        let [first, second] =
            pair.map(|gpu| Policy::Balanced.score(preferences, gpu, &pair).value());
        usize::from(second > first)
    }

    #[test]
    fn each_preference_turns_a_close_choice() {
        let plain = Gpu::idle(0, 40, 6000);
        let fast = Gpu::idle(1, 20, 10_000);
        assert_eq!(winner(&[], [&plain, &fast]), 0);
        assert_eq!(winner(&[Preference::Speed], [&plain, &fast]), 1);

        let large = Gpu::idle(1, 64, 3000);
        assert_eq!(winner(&[], [&plain, &large]), 0);
        assert_eq!(winner(&[Preference::Memory], [&plain, &large]), 1);

        let shared = Gpu {
            processes: Some(1),
            ..Gpu::idle(1, 80, 12_000)
        };
        assert_eq!(winner(&[], [&plain, &shared]), 1);
        assert_eq!(winner(&[Preference::NoSharing], [&plain, &shared]), 0);

        let loaded = Gpu {
            load: Some(Load::averaged(None, 30, 30)),
            ..shared
        };
        assert_eq!(winner(&[], [&plain, &loaded]), 1);
        assert_eq!(winner(&[Preference::LowLoad], [&plain, &loaded]), 0);
    }

    #[test]
    fn a_card_that_reports_nothing_scores_one_half() {
        let score = Policy::Balanced.score(&[], &Gpu::UNKNOWN, &[&Gpu::idle(0, 8, 100)]);
        assert!((score.value() - 0.5).abs() < 1e-12);
    }

    proptest! {
        #![proptest_config(crate::fuzzing::seeded())]

        #[test]
        fn scores_are_bounded(
            free_bytes: Option<u64>,
            total_bytes in proptest::option::of(prop_oneof![Just(0), any::<u64>()]),
            cores: Option<u32>,
            processes: Option<u32>,
            load: u32,
        ) {
            let load = Some(Load::averaged(None, load, load));
            let gpu = Gpu { free_bytes, total_bytes, cores, processes, load, ..Gpu::idle(0, 0, 0) };
            for policy in [Policy::Balanced, Policy::FreeShare, Policy::PeakFlops] {
                let value = policy.score(&[Preference::Speed], &gpu, &[&Gpu::idle(1, 0, 0)]).value();
                prop_assert!((0.0..=1.0 + 1e-12).contains(&value));
            }
        }
    }
}
