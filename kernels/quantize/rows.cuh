// Row scales, for a block in the registers of one warp. A block without them counts as one row that has no code.
#pragma once
#include "rot.cuh"

// The next two functions err by at most two units in the last place, for normal numbers.
INLINE float rough_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float rough_reciprocal_root(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Where a matrix's rows fall in one block: the first row ends at `first_end`, and each later one has `len`
// values. Both numbers are capped at the block's length, which moves no boundary inside the block.
struct Rows {
    u32 first_end, len;
    // Bytes of row codes, or 0 if the tensor has no row scales.
    u32 bytes;
    // Whether the block has at most two rows, whose boundary is a multiple of 4. Nearly all blocks of usual
    // models are simple, and their row scales need no shared memory.
    bool are_simple;

    INLINE bool are_whole_quads() const { return (first_end | len) % 4 == 0; }
    INLINE bool are_at_most_two() const { return first_end + len >= BLOCK; }
    INLINE int start_of(u32 row) const { return max(int(first_end + row * len - len), 0); }
    INLINE int end_of(u32 row) const { return min(first_end + row * len, BLOCK); }
    // A row's number of values in this block. It is 0 or less for a row beyond the block's end.
    INLINE int values_of(u32 row) const { return end_of(row) - start_of(row); }

    // The row of value `start + offset`. Adding 0.5 keeps the rough reciprocal's error from reaching the next row.
    INLINE u32 row_of(u32 start, int offset) const {
        const float middle = float(start + len - first_end) + (offset + 0.5f);
        return __float_as_uint(__fmaf_rz(middle, rough_reciprocal(len), 0x1p23f)) - __float_as_uint(0x1p23f);
    }

    // How many rows the warp measures at a time, a power of two. Lane i helps with row i modulo that number.
    INLINE u32 at_a_time() const { return are_at_most_two() ? 2 : min(WARP, 2u << 31 - __clz(bytes - 1)); }
};

// The tile as an array with one float for each row of the block. It is free for that between transposes.
INLINE float* of_each_row(Tile& tile) { return reinterpret_cast<float*>(&tile); }

// Calls `work` with this lane's share of the rows beyond the first 32, which only narrow rows have.
template <class Work> INLINE void for_further_rows(Rows rows, Work work) {
    _Pragma("unroll 1") for (u32 first = WARP; first < rows.bytes; first += WARP) work(first + lane());
}

INLINE float squares_of_quad(const float* x) { return fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0]))); }

// For simple rows: gives even lanes the first row's sum of squares, and odd lanes the second row's.
INLINE float measure_two_rows(const float (&v)[HELD], Rows rows) {
    float first = 0, second = 0;
    UNROLL for (int i = 0; i < HELD; i += 4) {
        const float quad = squares_of_quad(v + i);
        asm("{ .reg .pred p; setp.lt.s32 p, %3, %4; @p add.rn.f32 %0, %0, %2; @!p add.rn.f32 %1, %1, %2; }"
            : "+f"(first), "+f"(second) : "f"(quad), "r"(held(i)), "r"(int(rows.first_end) - lane_start()));
    }
    const bool odd = lane() % 2;
    float sum = (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
    UNROLL for (int distance = 2; distance < WARP; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// For any rows: returns the sum of squares of this lane's row. The sums of rows 32 and up are left in the
// tile, where they overwrite squares that were already read.
INLINE float measure_any_rows(const float (&v)[HELD], Rows rows, Tile& tile) {
    float* squares = of_each_row(tile);
    const u32 shift = rows.are_whole_quads() ? 2 : 0;
    if (shift > 0) {
        UNROLL for (int line = 0; line < LINES; line++) squares[line * WARP + lane()] = squares_of_quad(v + 4 * line);
    } else {
        UNROLL for (int i = 0; i < HELD; i += 4) {
            const float4 quad = {v[i] * v[i], v[i + 1] * v[i + 1], v[i + 2] * v[i + 2], v[i + 3] * v[i + 3]};
            *reinterpret_cast<float4*>(squares + lane_start() + held(i)) = quad;
        }
    }
    __syncwarp();
    const u32 count = rows.at_a_time(), log_count = 31 - __clz(count), helpers = WARP >> log_count;
    const auto sum_of = [&](u32 row) {
        float sum = 0;
        const int end = rows.end_of(row) >> shift;
        _Pragma("unroll 1") for (int at = (rows.start_of(row) >> shift) + (lane() >> log_count); at < end; at += 4 * helpers) {
            UNROLL for (int k = 0; k < 4; k++) {
                if (k == 0 || at + k * int(helpers) < end) sum += squares[at + k * helpers];
            }
        }
        __syncwarp();
        return sum;
    };
    float sum = sum_of(lane() & count - 1);
    _Pragma("unroll 1") for (u32 distance = count; distance < WARP; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    for_further_rows(rows, [&](u32 row) { squares[row] = sum_of(row); });
    return sum;
}

// `value * factor`, with -0 turned into +0. It is assembly so that the compiler leaves it in its branch.
// Otherwise the compiler would join the branches first, and keep each value's factor in a register.
INLINE float times(float value, float factor) {
    asm volatile("fma.rn.f32 %0, %0, %1, 0f00000000;" : "+f"(value) : "f"(factor));
    return value;
}

// For simple rows: multiplies each value by its row's factor. Lane i passes row i's factor as `of_lane`.
INLINE void multiply_two_rows(float (&v)[HELD], Rows rows, float of_lane) {
    const float first = __shfl_sync(ALL_LANES, of_lane, 0), second = __shfl_sync(ALL_LANES, of_lane, 1);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], is_among(rows.first_end, i / 4 * 4) ? first : second);
}

// As `multiply_two_rows`, for any rows. The factors of rows 32 and up must be in the tile already.
INLINE void multiply_any_rows(float (&v)[HELD], Rows rows, float of_lane, Tile& tile) {
    float* numbers = of_each_row(tile);
    numbers[lane()] = of_lane;
    __syncwarp();
    if (rows.are_whole_quads()) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], numbers[rows.row_of(lane_start(), held(i / 4 * 4))]);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], numbers[rows.row_of(lane_start(), held(i))]);
    }
    __syncwarp();
}

INLINE int largest_in_warp(int number) {
    if (is_ampere()) {
        asm volatile(ON_AMPERE "redux.sync.max.s32 %0, %0, -1;\n" : "+r"(number));
    } else {
        UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) number = max(number, __shfl_xor_sync(ALL_LANES, number, distance));
    }
    return number;
}

// A row's level is about the logarithm of its mean square, read from the floats' bits in units of DOUBLING.
// Levels have a floor, so that no row is scaled up far enough for its underflowed squares to matter.
constexpr int DOUBLING = 1 << 23;
INLINE int level_of(float squares, int values) {
    return max(__float_as_int(squares) - __float_as_int(float(max(values, 1))), -124 * DOUBLING);
}

// If the level of a block's strongest row is outside this range, squares may underflow or overflow.
constexpr int TINY = -60 * DOUBLING, HUGE = 100 * DOUBLING;
INLINE bool is_usual(int strongest) { return u32(strongest) - TINY <= u32(HUGE) - TINY; }

INLINE float factor_of(u32 code) { return code == 0 ? 0 : __uint_as_float((code + 253) << 21); }

// A scaled block times `unit`, `restore` and its rows' factors gives back its values. The product of the two
// fields may be out of f32's range. `unit` is 0 for a block of zeros, and NaN for a block that is not finite.
struct Scaled {
    float unit, restore;

    INLINE bool needs_codes() const { return unit > 0; }
};

// A row's code, and the multiplier that raises it to the size of the strongest.
struct Choice {
    u32 code;
    float multiplier;

    INLINE Choice(float squares, int level, int strongest) {
        code = squares > 0 ? 255 - min((u32(strongest) - level + DOUBLING / 4) >> 22, 254u) : 0;
        multiplier = squares > 0 ? rough_reciprocal(factor_of(code)) : 0;
    }

    INLINE float raised(float squares) const { return squares * multiplier * multiplier; }
};

// The fast path of `scale_rows`, for simple rows. If the values are tiny or huge, it changes nothing and returns false.
INLINE bool scale_two_rows(float (&v)[HELD], float norm, Rows rows, u8* codes, u32& first_code, Scaled& scaled) {
    const float squares = measure_two_rows(v, rows);
    const int level = level_of(squares, lane() % 2 ? BLOCK - rows.first_end : rows.first_end);
    const int strongest = max(level, __shfl_xor_sync(ALL_LANES, level, 1));
    if (in_all_lanes(!is_usual(strongest))) return false;
    const Choice choice(squares, level, strongest);
    first_code = lane() < 2 ? choice.code : 0;
    if (lane() < rows.bytes) codes[lane()] = first_code;
    const float raised = choice.raised(squares);
    const float gain = norm * rough_reciprocal_root(raised + __shfl_xor_sync(ALL_LANES, raised, 1));
    multiply_two_rows(v, rows, choice.multiplier * gain);
    scaled = {rough_reciprocal(gain), 1};
    return true;
}

INLINE Scaled scale_any_rows(float (&v)[HELD], float norm, Rows rows, u8* codes, u32& first_code, Tile& tile) {
    float* const numbers = of_each_row(tile);
    const u32 count = rows.at_a_time();
    float squares, restore = 1;
    int level, strongest;
    _Pragma("unroll 1") while (true) {
        squares = measure_any_rows(v, rows, tile);
        strongest = level = level_of(squares, rows.values_of(lane() & count - 1));
        for_further_rows(rows, [&](u32 row) { strongest = max(strongest, level_of(numbers[row], rows.values_of(row))); });
        strongest = largest_in_warp(strongest);
        if (in_all_lanes(is_usual(strongest) || restore != 1)) break;
        const bool is_tiny = strongest < TINY;
        UNROLL for (int i = 0; i < HELD; i++) v[i] *= is_tiny ? 0x1p86f : 0x1p-80f;
        restore = is_tiny ? 0x1p-86f : 0x1p80f;
        __syncwarp();
    }
    // The loop has scaled huge values down, so only a NaN or an infinity still gives a level this high.
    const bool is_finite = strongest < 116 * DOUBLING;
    float raised = 0;
    const auto choose = [&](u32 row, float squares, int level) {
        const Choice choice(is_finite ? squares : 0, level, strongest);
        if (row < rows.bytes) codes[row] = choice.code;
        raised += choice.raised(squares);
        return choice;
    };
    const Choice first = choose(lane(), lane() < count ? squares : 0, level);
    first_code = first.code;
    for_further_rows(rows, [&](u32 row) { numbers[row] = choose(row, numbers[row], level_of(numbers[row], rows.values_of(row))).multiplier; });
    raised = across_lanes(raised);
    const float gain = norm * rough_reciprocal_root(raised);
    for_further_rows(rows, [&](u32 row) { numbers[row] *= gain; });
    multiply_any_rows(v, rows, first.multiplier * gain, tile);
    if (!is_finite) return {__uint_as_float(0x7fc00000)};
    return {raised > 0 ? rough_reciprocal(gain) : 0, restore};
}

// Scales all rows to about one size and the block to `norm`, and writes the rows' codes. Lane i gets row i's
// code in `first_code`.
INLINE Scaled scale_rows(float (&v)[HELD], float norm, Rows rows, u8* codes, u32& first_code, Tile& tile) {
    Scaled scaled;
    if (in_all_lanes(rows.are_simple) && scale_two_rows(v, norm, rows, codes, first_code, scaled)) return scaled;
    return scale_any_rows(v, norm, rows, codes, first_code, tile);
}

// Multiplies a block that was rotated back by its `unit`, its scale, and its rows' factors if it has any.
// Lane i passes row i's code as `first_code`. The caller loads it early, so that it arrives during the rotation.
INLINE void apply_scale(float (&v)[HELD], float scale, float unit, Rows rows, const u8* codes, u32 first_code, Tile& tile) {
    const float of_lane = (rows.bytes > 0 ? scale * factor_of(first_code) : scale) * unit;
    if (in_all_lanes(rows.are_simple)) {
        multiply_two_rows(v, rows, of_lane);
    } else {
        for_further_rows(rows, [&](u32 row) { of_each_row(tile)[row] = scale * factor_of(row < rows.bytes ? codes[row] : 0) * unit; });
        multiply_any_rows(v, rows, of_lane, tile);
    }
    if (in_all_lanes(fabsf(scale) > 0x1p114f && finite(scale))) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = clamped(v[i]);
    }
}
