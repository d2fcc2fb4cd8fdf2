//! A language model over characters: an embedding, one hidden layer and a softmax, after
//! Bengio and others (2003).

use grad_reduce::Tensor;

/// Letters, and one symbol for whatever lies between words.
const SYMBOLS: usize = 27;
pub(crate) const CONTEXT: usize = 6;
const WIDTH: usize = 16;
const INPUTS: usize = CONTEXT * WIDTH;
const HIDDEN: usize = 192;

const SHAPES: [&[usize]; 5] = [
    &[SYMBOLS, WIDTH],
    &[HIDDEN, INPUTS],
    &[HIDDEN],
    &[SYMBOLS, HIDDEN],
    &[SYMBOLS],
];

pub(crate) fn tensors() -> [Tensor; 5] {
    SHAPES.map(Tensor::new)
}

pub(crate) fn symbols(text: &str) -> Vec<usize> {
    let symbol = |byte: u8| match byte.to_ascii_lowercase() {
        letter @ b'a'..=b'z' => usize::from(letter - b'a') + 1,
        _ => 0,
    };
    let mut symbols: Vec<_> = text.bytes().map(symbol).collect();
    symbols.dedup_by(|a, b| (*a, *b) == (0, 0));
    symbols
}

/// Parameters, or their gradient: the tensors back to back, as a reducer takes them.
pub(crate) struct Model(pub(crate) Vec<f32>);

impl Model {
    pub(crate) fn zeros() -> Self {
        Self(vec![
            0.0;
            SHAPES
                .iter()
                .map(|shape| shape.iter().product::<usize>())
                .sum()
        ])
    }

    pub(crate) fn new(mut uniform: impl FnMut() -> f32) -> Self {
        let mut model = Self::zeros();
        for (tensor, scale) in model.tensors().into_iter().zip([1.0, 0.2, 0.0, 0.1, 0.0]) {
            tensor.fill_with(|| scale * (2.0 * uniform() - 1.0));
        }
        model
    }

    fn tensors(&mut self) -> [&mut [f32]; 5] {
        let mut rest = &mut self.0[..];
        SHAPES.map(|shape| {
            rest.split_off_mut(..shape.iter().product())
                .unwrap_or_default()
        })
    }

    /// The loss on the last symbol of `sample`, given the others. Adds its gradient, if asked.
    pub(crate) fn loss(&mut self, sample: &[usize], gradient: Option<&mut Self>) -> f32 {
        let [embedding, first, first_bias, second, second_bias] = self.tensors();
        let (context, target) = (&sample[..CONTEXT], sample[CONTEXT]);
        let rows = context
            .iter()
            .map(|&symbol| &embedding[symbol * WIDTH..][..WIDTH]);
        let input = rows.collect::<Vec<_>>().concat();
        let mut hidden = layer(first, first_bias, &input);
        hidden.iter_mut().for_each(|value| *value = value.max(0.0));
        let scores = layer(second, second_bias, &hidden);
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let log_total = top + scores.iter().map(|s| (s - top).exp()).sum::<f32>().ln();

        if let Some(gradient) = gradient {
            let [d_embedding, d_first, d_first_bias, d_second, d_second_bias] = gradient.tensors();
            let mut d_scores: Vec<_> = scores.iter().map(|s| (s - log_total).exp()).collect();
            d_scores[target] -= 1.0;
            let mut d_hidden = back(second, &hidden, &d_scores, d_second, d_second_bias);
            for (d, &value) in d_hidden.iter_mut().zip(&hidden) {
                *d = if value > 0.0 { *d } else { 0.0 };
            }
            let d_input = back(first, &input, &d_hidden, d_first, d_first_bias);
            for (&symbol, d) in context.iter().zip(d_input.chunks(WIDTH)) {
                add(&mut d_embedding[symbol * WIDTH..], 1.0, d);
            }
        }
        log_total - scores[target]
    }
}

pub(crate) fn add(to: &mut [f32], factor: f32, from: &[f32]) {
    to.iter_mut()
        .zip(from)
        .for_each(|(to, from)| *to += factor * from);
}

fn layer(weights: &[f32], bias: &[f32], input: &[f32]) -> Vec<f32> {
    let output = |(row, bias): (&[f32], &f32)| {
        // Separate sums, which the compiler can keep in vectors.
        let mut sums = [0.0; WIDTH];
        for (w, x) in row
            .as_chunks::<WIDTH>()
            .0
            .iter()
            .zip(input.as_chunks::<WIDTH>().0)
        {
            sums = std::array::from_fn(|i| sums[i] + w[i] * x[i]);
        }
        bias + sums.iter().sum::<f32>()
    };
    weights.chunks(input.len()).zip(bias).map(output).collect()
}

/// Adds a layer's gradients, and gives that of its input.
fn back(
    weights: &[f32],
    input: &[f32],
    d_output: &[f32],
    d_weights: &mut [f32],
    d_bias: &mut [f32],
) -> Vec<f32> {
    let mut d_input = vec![0.0; input.len()];
    let rows = weights
        .chunks(input.len())
        .zip(d_weights.chunks_mut(input.len()));
    for ((row, d_row), &d) in rows.zip(d_output).filter(|&(_, &d)| d != 0.0) {
        add(d_row, d, input);
        add(&mut d_input, d, row);
    }
    add(d_bias, 1.0, d_output);
    d_input
}
