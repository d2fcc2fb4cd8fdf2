//! A small transformer that predicts the next character. Nothing here knows about other ranks.

use candle_core::{D, Device, Module, Result, Tensor, Var};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::{Embedding, Linear};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The letters, and one symbol for whatever lies between words.
const SYMBOLS: usize = 27;
pub const CONTEXT: usize = 16;
const WIDTH: usize = 64;
const HEADS: usize = 4;
const LAYERS: usize = 2;

pub struct Transformer {
    symbols: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Tensor,
    output: Linear,
    /// Minus infinity where a position would attend to a later one.
    mask: Tensor,
}

impl Transformer {
    /// The model and its parameters, which start from the same values in every call.
    pub fn new(device: &Device) -> Result<(Self, Vec<Var>)> {
        let mut parameters = Parameters {
            all: Vec::new(),
            random: StdRng::seed_from_u64(0),
            device,
        };
        let mask = (0..CONTEXT * CONTEXT).map(|at| match at % CONTEXT > at / CONTEXT {
            true => f32::NEG_INFINITY,
            false => 0.0,
        });
        let model = Self {
            symbols: Embedding::new(parameters.matrix(SYMBOLS, WIDTH)?, WIDTH),
            positions: parameters.matrix(CONTEXT, WIDTH)?,
            blocks: (0..LAYERS)
                .map(|_| Block::new(&mut parameters))
                .collect::<Result<_>>()?,
            norm: parameters.gains()?,
            output: parameters.linear(WIDTH, SYMBOLS)?,
            mask: Tensor::from_iter(mask, device)?.reshape((CONTEXT, CONTEXT))?,
        };
        Ok((model, parameters.all))
    }

    /// The mean loss over samples of `CONTEXT + 1` symbols each.
    pub fn loss(&self, samples: &[&[u32]]) -> Result<Tensor> {
        let symbols_from = |first: usize| {
            let symbols = samples.iter().flat_map(|text| &text[first..][..CONTEXT]);
            Tensor::from_iter(symbols.copied(), self.mask.device())
        };
        let inputs = symbols_from(0)?.reshape(((), CONTEXT))?;
        let x = self.symbols.forward(&inputs)?;
        let mut x = x.broadcast_add(&self.positions)?.reshape(((), WIDTH))?;
        for block in &self.blocks {
            x = block.forward(&x, &self.mask)?;
        }
        let scores = self.output.forward(&normalise(&x, &self.norm)?)?;
        candle_nn::loss::cross_entropy(&scores, &symbols_from(1)?)
    }
}

struct Block {
    norms: [Tensor; 2],
    query: Linear,
    key: Linear,
    value: Linear,
    mix: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(parameters: &mut Parameters) -> Result<Self> {
        Ok(Self {
            norms: [parameters.gains()?, parameters.gains()?],
            query: parameters.linear(WIDTH, WIDTH)?,
            key: parameters.linear(WIDTH, WIDTH)?,
            value: parameters.linear(WIDTH, WIDTH)?,
            mix: parameters.linear(WIDTH, WIDTH)?,
            up: parameters.linear(WIDTH, 4 * WIDTH)?,
            down: parameters.linear(4 * WIDTH, WIDTH)?,
        })
    }

    /// `x` has a row for each position of each sample.
    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&normalise(x, &self.norms[0])?, mask)?)?;
        let hidden = self.up.forward(&normalise(&x, &self.norms[1])?)?;
        x + self.down.forward(&hidden.relu()?)?
    }

    fn attend(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let by_head = |linear: &Linear| {
            let shape = ((), CONTEXT, HEADS, WIDTH / HEADS);
            let heads = linear.forward(x)?.reshape(shape)?;
            heads.transpose(1, 2)?.contiguous()
        };
        let scores = by_head(&self.query)?.matmul(&by_head(&self.key)?.t()?)?;
        let scores = (scores / ((WIDTH / HEADS) as f64).sqrt())?.broadcast_add(mask)?;
        let mixed = softmax(&scores, D::Minus1)?.matmul(&by_head(&self.value)?)?;
        self.mix
            .forward(&mixed.transpose(1, 2)?.reshape(((), WIDTH))?)
    }
}

/// candle's fused norms have no gradient.
fn normalise(x: &Tensor, gains: &Tensor) -> Result<Tensor> {
    rms_norm_slow(x, gains, 1e-5)
}

/// Makes parameters from a seed, which candle's own initialisers cannot do on a CPU.
struct Parameters<'a> {
    all: Vec<Var>,
    random: StdRng,
    device: &'a Device,
}

impl Parameters<'_> {
    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let bound = (columns as f32).powf(-0.5);
        let values = (0..rows * columns).map(|_| self.random.random_range(-bound..bound));
        let matrix = Var::from_vec(values.collect(), (rows, columns), self.device)?;
        Ok(self.keep(matrix))
    }

    fn linear(&mut self, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear::new(self.matrix(outputs, inputs)?, None))
    }

    fn gains(&mut self) -> Result<Tensor> {
        let gains = Var::from_vec(vec![1.0_f32; WIDTH], WIDTH, self.device)?;
        Ok(self.keep(gains))
    }

    fn keep(&mut self, parameter: Var) -> Tensor {
        self.all.push(parameter.clone());
        parameter.into_inner()
    }
}
