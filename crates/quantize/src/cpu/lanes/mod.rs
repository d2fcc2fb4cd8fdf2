//! Sixteen f32 lanes, on each instruction set, and the choice between those at run time.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;

use bytemuck::Pod;

pub(super) const LANES: usize = 16;

/// Operations on a vector of [`LANES`] 32-bit values, as floats or as bits. A value of an
/// implementing type proves that the processor has its instructions.
pub(super) trait Lanes: Copy {
    type Vector: Pod;
    /// 2 if a group of vectors would fill all registers, so that it is best worked on in halves.
    const PARTS: usize = 1;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, a: Self::Vector, by: Self::Vector) -> Self::Vector;
    fn shift_right(self, a: Self::Vector, by: Self::Vector) -> Self::Vector;

    /// Exchanges the lanes whose indices differ by `DISTANCE`: 1, 2, 4 or 8.
    fn swap<const DISTANCE: usize>(self, a: Self::Vector) -> Self::Vector;

    /// The sum of each such pair in its first lane, and the difference in its second.
    #[cfg_attr(optimized, inline(always))]
    fn butterfly<const DISTANCE: usize>(self, a: Self::Vector) -> Self::Vector {
        self.mul_add(
            a,
            bytemuck::cast(const { butterfly_signs(DISTANCE) }),
            self.swap::<DISTANCE>(a),
        )
    }

    /// The vector at `at` after a butterfly at distance 4.
    #[cfg_attr(optimized, inline(always))]
    fn load_butterfly(self, values: &[f32], at: usize) -> Self::Vector {
        self.butterfly::<4>(self.load(values, at))
    }

    /// Splits the lanes of `a` and `b` into such pairs. One result has the first of every pair,
    /// and the other the second. A pair of `a` goes to its first lane, and one of `b` to its second.
    fn unzip<const DISTANCE: usize>(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    #[cfg_attr(optimized, inline(always))]
    fn splat<T: Pod>(self, value: T) -> Self::Vector {
        bytemuck::cast([value; LANES])
    }

    #[cfg_attr(optimized, inline(always))]
    fn load<T: Pod>(self, values: &[T], at: usize) -> Self::Vector {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[at..at + LANES]))
    }

    #[cfg_attr(optimized, inline(always))]
    fn store<T: Pod>(self, values: &mut [T], at: usize, vector: Self::Vector) {
        values[at..at + LANES].copy_from_slice(&bytemuck::cast::<_, [T; LANES]>(vector));
    }
}

/// What working in narrow integers needs besides. Only vector instructions gain from that, so the
/// portable code has none of this.
pub(super) trait Integers: Lanes {
    fn sub_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Rounds floats to the nearest integers.
    fn to_integers(self, a: Self::Vector) -> Self::Vector;

    // These take each lane as two signed halves of 16 bits, which wrap around.
    fn add_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The products over 2^16, rounded down.
    fn high_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The products over 2^15, rounded to nearest.
    fn scale_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// In each quad, the lanes of `a` and then those of `b`, as halves.
    fn pack_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// In each quad, the first four halves of `a` and `b` in turns.
    fn zip_low_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The same with the last four halves.
    fn zip_high_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Negates the halves of `a` whose half in `signs` is negative. No half of `signs` may be zero.
    fn negate_halves(self, a: Self::Vector, signs: Self::Vector) -> Self::Vector;
    /// Gives each half the sum of its two unsigned bytes in `a`, each times its weight of 1 or -1.
    fn weigh_bytes(self, a: Self::Vector, weights: Self::Vector) -> Self::Vector;
    /// Gives each lane the sum of its two halves in `a`, each times its half of `weights`.
    fn weigh_halves(self, a: Self::Vector, weights: Self::Vector) -> Self::Vector;

    /// In each quad, the first two lanes of `a` and `b` in turns.
    fn zip_low(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The same with the last two lanes.
    fn zip_high(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The bits of `a` where `mask` has ones, and those of `b` elsewhere.
    #[cfg_attr(optimized, inline(always))]
    fn select(self, mask: u32, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.xor(b, self.and(self.xor(a, b), self.splat(mask)))
    }
}

const fn butterfly_signs(distance: usize) -> [f32; LANES] {
    let (mut signs, mut lane) = ([1.0; LANES], 0);
    while lane < LANES {
        if lane & distance != 0 {
            signs[lane] = -1.0;
        }
        lane += 1;
    }
    signs
}

/// Work that is written once, and compiled for each instruction set. `run` and all that it calls
/// must be `#[cfg_attr(optimized, inline(always))]`, or they are compiled for none. `build.rs` says
/// why a build without optimisation must not inline them.
pub(super) trait Kernel: Sized {
    type Output;
    fn run(self, lanes: impl Lanes) -> Self::Output;

    /// Runs instead of `run` on the instruction sets that have these operations.
    #[cfg_attr(optimized, inline(always))]
    fn run_with_integers(self, lanes: impl Integers) -> Self::Output {
        self.run(lanes)
    }
}

/// A plain loop, which the compiler vectorises by itself. Not `FnOnce`, whose shim is not inlined.
impl<R, F: FnMut() -> R> Kernel for F {
    type Output = R;

    #[cfg_attr(optimized, inline(always))]
    fn run(mut self, _: impl Lanes) -> R {
        self()
    }
}

/// The vector instructions that a [`Cpu`](crate::Cpu) uses. All decode to the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// What every processor of the build's target has.
    Portable,
}

impl InstructionSet {
    /// Those that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];
        all.into_iter().filter(|&set| Simd::new(set).is_some())
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable code",
        })
    }
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Simd {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable,
}

impl Simd {
    pub(super) fn new(set: InstructionSet) -> Option<Self> {
        match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => neon::Neon::detect().map(Self::Neon),
            InstructionSet::Portable => Some(Self::Portable),
            _ => None,
        }
    }

    pub(super) fn best() -> Self {
        InstructionSet::available()
            .find_map(Self::new)
            .unwrap_or(Self::Portable)
    }

    pub(super) fn set(self) -> InstructionSet {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => InstructionSet::Avx512,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => InstructionSet::Avx2,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => InstructionSet::Neon,
            Self::Portable => InstructionSet::Portable,
        }
    }

    #[inline]
    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(lanes) => lanes.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(lanes) => lanes.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(lanes) => kernel.run_with_integers(lanes),
            Self::Portable => portable::run(kernel),
        }
    }
}

/// Implements methods of [`Lanes`] as one intrinsic on each register of the vector.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! per_register {
    ($registers:tt $($name:ident($($arg:ident),+) = $intrinsic:path;)+) => {$(
        #[cfg_attr(optimized, inline(always))]
        fn $name(self, $($arg: Self::Vector),+) -> Self::Vector {
            let mut result: Self::Vector = bytemuck::Zeroable::zeroed();
            for register in 0..$registers {
                // SAFETY: `self` proves that the processor has the instruction.
                let value = unsafe { $intrinsic($(bytemuck::cast($arg[register])),+) };
                result[register] = bytemuck::cast(value);
            }
            result
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use per_register;
