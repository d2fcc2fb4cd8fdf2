//! One codec on one shape: its results are checked, and then it is timed.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use gradwire::quantize::{Codec, ColumnScales, Element, ElementType, Layout};
use rayon::prelude::*;

use crate::files::allocate;

/// The rotated cases: each width with row and column scales, as a collective packs it, and then `rot4`
/// without scales, on rows that are no whole vectors, and on narrow ones. The number is a row's length.
pub(super) const ROTATED: [(Codec, Option<usize>); 10] = [
    (Codec::Rot1, Some(768)),
    (Codec::Rot2, Some(768)),
    (Codec::Rot3, Some(768)),
    (Codec::Rot4, Some(768)),
    (Codec::Rot5, Some(768)),
    (Codec::Rot6, Some(768)),
    (Codec::Rot8, Some(768)),
    (Codec::Rot4, None),
    (Codec::Rot4, Some(1100)),
    (Codec::Rot4, Some(16)),
];
/// Room for the levels, and for the factors, of any of those cases.
pub(super) const COLUMNS_ROOM: usize = 8192;
pub(super) const CNTK: [Codec; 5] = [
    Codec::Cntk1,
    Codec::Cntk1Mean,
    Codec::Cntk2,
    Codec::Cntk4,
    Codec::Cntk8,
];

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    EncodeWithResidual,
    Encode,
    Decode,
    DecodeAndAdd,
}

impl Operation {
    pub(super) const ALL: [Self; 4] = [
        Self::EncodeWithResidual,
        Self::Encode,
        Self::Decode,
        Self::DecodeAndAdd,
    ];

    pub(super) fn encodes(self) -> bool {
        matches!(self, Self::Encode | Self::EncodeWithResidual)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::EncodeWithResidual => "encode with residual",
            Self::Encode => "encode",
            Self::Decode => "decode",
            Self::DecodeAndAdd => "decode and add",
        }
    }
}

/// One matrix. Each encode measures its columns anew, and a decode uses the last encode's factors.
pub(super) struct Case {
    pub(super) layout: Layout,
    pub(super) scales: ColumnScales,
}

/// Buffers on a device, which hold [`input`] and have room for any case.
pub(super) trait Rig {
    type Element: Element<Wide = f32>;

    fn clear_residual(&mut self) -> Result<()>;
    fn run(&mut self, operation: Operation, case: &Case) -> Result<()>;
    fn time(&mut self, operation: Operation, case: &Case) -> Result<Time>;
    /// A range of the decoded values and of the residual.
    fn read(&self, range: Range<usize>) -> Result<(Vec<Self::Element>, Vec<f32>)>;
}

#[derive(Clone, Copy)]
pub(super) struct Time {
    pub(super) taken: Duration,
    pub(super) ceiling: Duration,
}

impl Time {
    pub(super) fn milliseconds(self) -> f64 {
        1e3 * self.taken.as_secs_f64()
    }

    pub(super) fn share(self) -> f64 {
        self.ceiling.div_duration_f64(self.taken)
    }
}

pub(super) struct Measured {
    pub(super) codec: Codec,
    pub(super) element: ElementType,
    /// The length of the last axis, or `None` for a case that ignores the shape.
    pub(super) rows: Option<usize>,
    pub(super) len: usize,
    /// In the order of [`Operation::ALL`].
    pub(super) times: Vec<Time>,
}

/// Value `i` of every input: bell-shaped noise, as the sum of a hash's four quarters.
pub(super) fn input<T: Element<Wide = f32>>(i: usize) -> T {
    let hash = xxhash_rust::xxh3::xxh3_64(&i.to_le_bytes());
    T::narrow(
        bytemuck::cast::<_, [i16; 4]>(hash)
            .map(f32::from)
            .iter()
            .sum::<f32>()
            / 32_768.0,
    )
}

/// The first `len` values of [`input`].
pub(super) fn inputs<T: Element<Wide = f32>>(len: usize) -> Result<Vec<T>> {
    let mut values = allocate::<T>(len)?;
    values
        .par_iter_mut()
        .enumerate()
        .for_each(|(i, value)| *value = input(i));
    Ok(values)
}

pub(super) fn measure<R: Rig>(
    rig: &mut R,
    codec: Codec,
    len: usize,
    rows: Option<usize>,
) -> Result<Measured> {
    let shape = rows.map_or([1, len], |rows| [len / rows, rows]);
    let mut scales = ColumnScales::default();
    let columns = codec
        .is_rotated()
        .then(|| scales.add(shape, &[0]))
        .flatten();
    let layout = Layout::builder::<R::Element>()
        .tensor_by_rows_and_columns(codec, &shape, columns)?
        .build();
    let case = Case { layout, scales };
    check(rig, codec, &case)?;
    let times = Operation::ALL
        .iter()
        .map(|&operation| rig.time(operation, &case))
        .collect::<Result<_>>()?;
    Ok(Measured {
        codec,
        element: R::Element::TYPE,
        rows,
        len: case.layout.len(),
        times,
    })
}

/// The most error that a working codec of this width has on [`input`]. It is below the error of an
/// output of zeros, so a kernel that writes nothing fails the check.
pub(super) fn error_limit(codec: Codec) -> f32 {
    match codec.bits() {
        Some(1) => 0.85,
        Some(2) => 0.8,
        Some(3) => 0.045,
        Some(4) => 0.04,
        Some(5) => 0.004,
        Some(6) => 0.001_2,
        _ => 0.000_2,
    }
}

/// Squared error over squared norm, against the input from `start` on.
pub(super) fn error<T: Element<Wide = f32>>(
    start: usize,
    values: impl Iterator<Item = f32>,
) -> f32 {
    let pairs = (start..).map(|i| input::<T>(i).widen()).zip(values);
    let (lost, norm) = pairs.fold((0.0, 0.0), |(lost, norm), (a, b)| {
        (lost + (a - b).powi(2), norm + a * a)
    });
    lost / norm
}

/// Checks all four operations at both ends of the buffers.
fn check<R: Rig>(rig: &mut R, codec: Codec, case: &Case) -> Result<()> {
    const WINDOW: usize = 1 << 14;
    rig.clear_residual()?;
    let steps = [
        ([Operation::EncodeWithResidual, Operation::Decode], 1.0),
        ([Operation::Encode, Operation::DecodeAndAdd], 0.5),
    ];
    for (operations, factor) in steps {
        operations
            .iter()
            .try_for_each(|&operation| rig.run(operation, case))?;
        for start in [0, case.layout.len() - WINDOW] {
            let (decoded, residual) = rig.read(start..start + WINDOW)?;
            let decoded = decoded.iter().map(|value| factor * value.widen());
            let lost = error::<R::Element>(start, decoded.clone());
            let unaccounted = error::<R::Element>(start, decoded.zip(residual).map(|(a, b)| a + b));
            ensure!(
                lost < error_limit(codec) && unaccounted < 2e-5,
                "{codec} gave wrong results: an error of {lost}, and {unaccounted} with its residual"
            );
        }
    }
    Ok(())
}
