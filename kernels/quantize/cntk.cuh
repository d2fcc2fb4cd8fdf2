// The arithmetic of CNTK's codecs, as in src/reference/cntk.rs.
#pragma once
#include "common.cuh"

// Must match `Matrix` in src/gpu/arguments.rs.
struct Matrix {
    u64 rows, columns;
    // Words of codes in a column.
    u64 words;
    u32 bits;
    u32 split_at_mean;

    INLINE u64 column_bytes() const { return (2 + words) * sizeof(Word); }
    INLINE bool lossless() const { return bits == WORD_BITS; }
    // Codes in a word.
    INLINE u32 fields() const { return WORD_BITS >> (31 - __clz(bits)); }
};

enum Measure : u32 { TOTAL, SPLIT, SQUARES };

template <class Float, class Count> struct Sums {
    Float below, rest;
    Count count_below;

    template <Measure MEASURE> INLINE void take(Wide value, Wide split) {
        if (MEASURE == SPLIT && value < split) {
            below += value;
            count_below++;
        } else {
            rest += MEASURE == SQUARES ? value * value : value;
        }
    }

    template <class Other> INLINE void merge(const Other& other) {
        below += other.below;
        rest += other.rest;
        count_below += other.count_below;
    }

    // Gives each lane the sums of its group of `lanes`, a power of two.
    template <Measure MEASURE> INLINE void share(u32 lanes) {
        for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
            rest += __shfl_xor_sync(ALL_LANES, rest, distance);
            if (MEASURE != SPLIT) continue;
            below += __shfl_xor_sync(ALL_LANES, below, distance);
            count_below += __shfl_xor_sync(ALL_LANES, count_below, distance);
        }
    }
};
using ShortSums = Sums<Wide, u32>;

struct Bounds { Wide lower, upper; };

// `mean` is used by cntk1-mean alone, whose sums were split at it.
template <class S> INLINE Bounds bounds_of(const Matrix& matrix, const S& sums, Wide mean) {
    const Wide n = matrix.rows, n0 = sums.count_below, n1 = matrix.rows - sums.count_below;
    const Wide s0 = sums.below, s1 = sums.rest;
    Wide centre = 0, radius;
    if (matrix.bits > 1) {
        radius = 4 * sqrt(s1 / n);
    } else if (matrix.split_at_mean) {
        centre = mean;
        radius = 2 * (((n0 * centre - s0) + (s1 - n1 * centre)) / n);
    } else {
        const Wide m0 = n0 > 0 ? s0 / n0 : 0, m1 = n1 > 0 ? s1 / n1 : 0;
        centre = Wide(0.5) * (m0 + m1);
        radius = 2 * (m1 - centre);
    }
    const Wide lower = centre - radius, upper = centre + radius;
    const Wide nan = wide_of(Word(sizeof(Word) == 4 ? 0x7fc00000 : 0x7ff8000000000000));
    return finite(upper - lower) ? Bounds{lower, upper} : Bounds{nan, nan};
}

INLINE Bounds load_bounds(const u8* column) {
    return {wide_of(load_word(column)), wide_of(load_word(column + sizeof(Word)))};
}

INLINE void store_bounds(u8* column, Bounds bounds) {
    store_word(column, word_of(bounds.lower));
    store_word(column + sizeof(Word), word_of(bounds.upper));
}

// The float WHOLE + n has the integer n in its low bits. Adding WHOLE converts a float to an integer faster
// than the GPU's conversion unit does.
constexpr Wide WHOLE = sizeof(Wide) == 4 ? 0x1p23 : 0x1p52;

INLINE float add_rounding_down(float a, float b) { return __fadd_rd(a, b); }
INLINE double add_rounding_down(double a, double b) { return __dadd_rd(a, b); }

enum Width { ONE_BIT, SEVERAL_BITS, LOSSLESS };

struct alignas(16) Levels {
    Wide lower, upper, step;
    // With 1-bit codes, the threshold between them. With wider codes, the reciprocal of `step`.
    Wide gauge;

    template <Width WIDTH> INLINE Word code(Wide v, Word top) const {
        if (WIDTH == LOSSLESS) return word_of(v);
        if (WIDTH == ONE_BIT) return v >= gauge;
        const Word between = word_of(add_rounding_down((v - lower) * gauge, WHOLE)) & top;
        return v > lower ? (v >= upper ? top : between) : 0;
    }

    template <Width WIDTH> INLINE Wide value(Word code) const {
        if (WIDTH == LOSSLESS) return wide_of(code);
        return (wide_of(code | word_of(WHOLE)) - (WHOLE - Wide(0.5))) * step + lower;
    }
};

INLINE Word top_code(const Matrix& matrix) { return ~Word(0) >> (WORD_BITS - matrix.bits); }

INLINE Levels levels_of(const Matrix& matrix, Bounds bounds) {
    const Wide span = bounds.upper - bounds.lower, steps = matrix.bits == 1 ? 2 : Wide(top_code(matrix));
    const bool flat = span < Wide(1e-36);
    const Wide threshold = matrix.split_at_mean ? Wide(0.5) * (bounds.upper + bounds.lower) : 0;
    return {bounds.lower, bounds.upper, flat ? 0 : span / steps, matrix.bits == 1 ? threshold : flat ? 0 : steps / span};
}
