//! Picks several GPUs that are good and close to each other, as a pure function.

/// What the best links add to a group's mean score. It outweighs small differences between cards,
/// and not a card that is full and busy.
const LINK_WEIGHT: f64 = 0.2;

/// The `count` best of the `scored` GPUs, best first. `closeness` runs from 0 to 1 (NVLink).
///
/// A group is grown greedily from each GPU in turn, since trying every subset is exponential.
/// Ties go to the GPU that is listed first.
pub(crate) fn best(
    scored: &[(usize, f64)],
    count: usize,
    closeness: impl Fn(usize, usize) -> f64,
) -> Vec<usize> {
    let link_share = 2.0 * LINK_WEIGHT / (count.max(2) - 1) as f64;
    let grow = |seed: &(usize, f64)| {
        let (mut group, mut worth) = (vec![*seed], seed.1);
        while group.len() < count {
            let outside = scored.iter().filter(|gpu| !group.contains(gpu));
            let gains = outside.map(|gpu| {
                let links: f64 = group.iter().map(|member| closeness(member.0, gpu.0)).sum();
                (*gpu, gpu.1 + link_share * links)
            });
            let (gpu, gain) = first_highest(gains)?;
            group.push(gpu);
            worth += gain;
        }
        Some((group, worth))
    };
    let mut group = first_highest(scored.iter().filter_map(grow))
        .unwrap_or_default()
        .0;
    group.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    group.into_iter().map(|(position, _)| position).collect()
}

/// The first item with the highest worth. Sums that differ only by rounding count as equal.
fn first_highest<T>(items: impl Iterator<Item = (T, f64)>) -> Option<(T, f64)> {
    items.reduce(|best, item| if item.1 > best.1 + 1e-9 { item } else { best })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(scores: &[f64], count: usize, islands: &[u8]) -> Vec<usize> {
        let scored: Vec<_> = scores.iter().copied().enumerate().collect();
        best(&scored, count, |a, b| f64::from(islands[a] == islands[b]))
    }

    #[test]
    fn one_gpu_is_the_first_of_the_best() {
        assert_eq!(pick(&[0.5, 0.9, 0.9], 1, &[0, 1, 0]), [1]);
    }

    #[test]
    fn links_outweigh_a_small_difference_and_not_a_large_one() {
        assert_eq!(pick(&[1.0, 0.95, 0.9], 2, &[0, 1, 1]), [1, 2]);
        assert_eq!(pick(&[1.0, 0.95, 0.3], 2, &[0, 1, 1]), [0, 1]);
    }

    #[test]
    fn four_come_from_the_island_that_has_four() {
        assert_eq!(pick(&[1.0; 7], 4, &[0, 0, 1, 0, 1, 1, 1]), [2, 4, 5, 6]);
    }

    #[test]
    fn too_few_give_nothing() {
        assert_eq!(pick(&[1.0; 2], 3, &[0, 0]), [0; 0]);
    }
}
