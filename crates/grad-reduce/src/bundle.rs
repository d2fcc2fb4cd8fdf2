//! Lets many small matrices share blocks.

use crate::{Policy, Tensor, Travel};

/// A scale for this many values adds 3% to the bytes of `rot4`.
const ROW: usize = 64;
/// With fewer values, a matrix would leave most of its row empty.
const SMALLEST: usize = ROW / 2;
const FEWEST: usize = 8;
/// Sent exactly, one value in 32 makes a fifth of the bytes beside `rot4`.
const LEAST_SHARE: usize = 32;
/// Sets the key of a shared matrix apart from the keys of its members.
const SHARED_KEYS: u64 = 1 << 32;

/// One tensor of a bucket, and which of the caller's tensors lie in it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bundle {
    /// What travels: one of the caller's tensors, or a matrix that several share.
    pub tensor: Tensor,
    /// The [key](Tensor::key) of `tensor`.
    pub key: u64,
    /// Each member's index among the caller's tensors, and where its values start in the bucket.
    /// The values between members must be zeros.
    pub members: Vec<(usize, usize)>,
}

impl Policy {
    /// Lays tensors out in a bucket, so that many small matrices are packed and not sent exactly.
    ///
    /// A codec packs blocks of 1,024 values, so small tensors usually travel exactly. Where eight
    /// or more small matrices hold at least 1/32 of the values, as LoRA's do, they follow the other
    /// tensors as the rows of one matrix. Each row has a scale of its own and holds values of one
    /// member only, so no member takes another's noise.
    ///
    /// ```
    /// use grad_reduce::{Policy, Tensor};
    /// let mut tensors = vec![Tensor::new(&[4, 250]); 8];
    /// tensors.push(Tensor::new(&[100]));
    /// let bundles = Policy::default().bundle(&tensors);
    /// assert_eq!(bundles[0].members, [(8, 0)]);
    /// assert_eq!(bundles[1].tensor.shape(), [8 * 16, 64]);
    /// assert_eq!(bundles[1].members[..2], [(0, 100), (1, 1124)]);
    /// ```
    pub fn bundle(&self, tensors: &[Tensor]) -> Vec<Bundle> {
        let total = |lens: &mut dyn Iterator<Item = usize>| lens.fold(0, usize::saturating_add);
        let small = || tensors.iter().filter(|tensor| self.may_share(tensor));
        let repays = small().count() >= FEWEST
            && total(&mut small().map(Tensor::len))
                >= total(&mut tensors.iter().map(Tensor::len)).div_ceil(LEAST_SHARE);

        let (mut bundles, mut end) = (Vec::new(), 0_usize);
        let mut shared = Vec::<(Travel, Vec<usize>)>::new();
        let key_of = |index: usize| tensors[index].key.unwrap_or(index as u64);
        for (index, tensor) in tensors.iter().enumerate() {
            if repays && self.may_share(tensor) {
                let travel = self.travel_if_large(tensor);
                match shared.iter_mut().find(|(alike, _)| *alike == travel) {
                    Some((_, indices)) => indices.push(index),
                    None => shared.push((travel, vec![index])),
                }
                continue;
            }
            bundles.push(Bundle::new(
                tensor.clone(),
                key_of(index),
                vec![(index, end)],
            ));
            end = end.saturating_add(tensor.len());
        }
        for (_, indices) in shared {
            let (start, mut members) = (end, Vec::new());
            for &index in &indices {
                members.push((index, end));
                end = end.saturating_add(tensors[index].len().next_multiple_of(ROW));
            }
            let mut matrix = tensors[indices[0]].clone();
            matrix.shape = vec![(end - start) / ROW, ROW];
            let key = SHARED_KEYS.wrapping_add(key_of(indices[0]));
            bundles.push(Bundle::new(matrix, key, members));
        }
        bundles
    }

    fn may_share(&self, tensor: &Tensor) -> bool {
        let is_small_matrix =
            tensor.shape.len() > 1 && tensor.len() >= SMALLEST && self.is_small(tensor);
        self.may_share_blocks() && is_small_matrix && tensor.codec.is_none() && !tensor.is_table
    }
}

impl Bundle {
    fn new(tensor: Tensor, key: u64, members: Vec<(usize, usize)>) -> Self {
        Self {
            tensor: tensor.key(key),
            key,
            members,
        }
    }
}
