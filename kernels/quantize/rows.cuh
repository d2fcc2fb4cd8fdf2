// Row scales, for a block in the registers of one warp. It follows src/reference/rows.rs, so both give
// the same bytes.
#pragma once
#include "rot.cuh"

// The rows of nearly all models are whole segments. A lane can then stand for one segment.
constexpr u32 SEGMENT = BLOCK / WARP;

// Within one place of the true reciprocal, for a normal number.
INLINE float rough_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Where rows fall in one block. Lengths beyond a block's are cut to it, which moves no row's end inside it.
struct Rows {
    u32 first_end, len;
    // Bytes of row codes, or 0 if the tensor has no row scales.
    u32 bytes;

    INLINE bool are_multiples_of(u32 values) const { return (first_end | len) % values == 0; }
    INLINE int start_of(u32 row) const { return max(int(first_end + row * len - len), 0); }
    INLINE int end_of(u32 row) const { return min(first_end + row * len, BLOCK); }
    // It is 0 or less for a row beyond the block's end.
    INLINE int values_of(u32 row) const { return end_of(row) - start_of(row); }

    // The row of value `start + offset`. From the value's middle, the reciprocal's error never reaches the next row.
    INLINE u32 row_of(u32 start, int offset = 0) const {
        const float middle = float(start + len - first_end) + (offset + 0.5f);
        return __float_as_uint(__fmaf_rz(middle, rough_reciprocal(len), 0x1p23f)) - __float_as_uint(0x1p23f);
    }
};

// Each lane holds a number of the row with its index. Between transposes, the tile has room for those of all rows.
INLINE float* of_each_row(Tile& tile) { return reinterpret_cast<float*>(&tile); }

// Calls `work` with this lane's share of the rows beyond the first 32, which only narrow rows have.
template <class Work> INLINE void for_further_rows(Rows rows, Work work) {
    _Pragma("unroll 1") for (u32 first = WARP; first < rows.bytes; first += WARP) work(first + lane());
}

// The sum of squares of this lane's row, where rows are whole segments.
INLINE float sum_by_segments(const float (&v)[HELD], Rows rows, Tile& tile) {
    UNROLL for (int line = 0; line < LINES; line++) {
        const float* x = v + 4 * line;
        tile.at[line][lane()] = fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0])));
    }
    __syncwarp();
    const float4* quads = reinterpret_cast<float4*>(&tile.at[lane() / 4][lane() % 4 * 8]);
    const float4 a = quads[0], b = quads[1];
    __syncwarp();
    float sum = ((a.x + b.x) + (a.y + b.y)) + ((a.z + b.z) + (a.w + b.w));
    // The sum gathers in each row's first segment. The shuffle itself tells whether its source is past the row.
    const u32 last_of_row = rows.end_of(rows.row_of(lane() * SEGMENT)) / SEGMENT - 1;
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
        asm volatile("{ .reg .f32 term; .reg .pred inside; shfl.sync.down.b32 term|inside, %0, %1, %2, -1;"
                     " @inside add.rn.f32 %0, %0, term; }"
                     : "+f"(sum) : "r"(distance), "r"(last_of_row));
    }
    return __shfl_sync(ALL_LANES, sum, rows.start_of(lane()) / SEGMENT);
}

// The same for rows of any length, whose sums are all left in the tile. The warp goes down the lines,
// and adds up its lanes wherever a row ends.
INLINE float sum_by_lines(const float (&v)[HELD], Rows rows, Tile& tile) {
    float* squares = of_each_row(tile);
    float open[4] = {};
    const auto close_row = [&] {
        const float sum = total(open);
        if (lane() == 0) *squares = sum;
        squares++;
        UNROLL for (int k = 0; k < 4; k++) open[k] = 0;
    };
    u32 end = rows.first_end;
    UNROLL for (int line = 0; line < LINES; line++) {
        const float* x = v + 4 * line;
        if (end >= (line + 1) * LINE) {
            UNROLL for (int k = 0; k < 4; k++) open[k] = fmaf(x[k], x[k], open[k]);
            continue;
        }
        float left[4] = {x[0], x[1], x[2], x[3]};
        _Pragma("unroll 1") do {
            UNROLL for (int k = 0; k < 4; k++) {
                if (is_among(end, 4 * line + k)) open[k] = fmaf(left[k], left[k], open[k]), left[k] = 0;
            }
            close_row();
            end += rows.len;
        } while (end < (line + 1) * LINE);
        UNROLL for (int k = 0; k < 4; k++) open[k] = left[k] * left[k];
    }
    close_row();
    __syncwarp();
    return of_each_row(tile)[lane()];
}

// A product whose zeros are all positive. It is assembly so that the compiler leaves it in its branch,
// instead of joining the branches first with a register for each value's factor.
INLINE float times(float value, float factor) {
    asm volatile("fma.rn.f32 %0, %0, %1, 0f00000000;" : "+f"(value) : "f"(factor));
    return value;
}

// Multiplies each value by its row's number, where rows are whole segments.
INLINE void multiply_by_segments(float (&v)[HELD], Rows rows, float of_lane, Tile& tile) {
    float* numbers = of_each_row(tile);
    // The segments are put in the order that gives a lane its eight in two loads.
    numbers[lane() % 4 * LINES + lane() / 4] = __shfl_sync(ALL_LANES, of_lane, rows.row_of(lane() * SEGMENT));
    __syncwarp();
    const Quad<float>* mine = reinterpret_cast<Quad<float>*>(numbers + lane() / 8 * LINES);
    const Quad<float> of_line[2] = {mine[0], mine[1]};
    __syncwarp();
    UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], of_line[i / 16].at[i / 4 % 4]);
}

// The same for rows of any length. The numbers of further rows must be in the tile.
INLINE void multiply_by_rows(float (&v)[HELD], Rows rows, float of_lane, Tile& tile) {
    float* numbers = of_each_row(tile);
    numbers[lane()] = of_lane;
    __syncwarp();
    if (rows.are_multiples_of(4)) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], numbers[rows.row_of(lane_start(), held(i / 4 * 4))]);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], numbers[rows.row_of(lane_start(), held(i))]);
    }
    __syncwarp();
}

constexpr int DOUBLING = 1 << 23;

// A row beyond the block's end has the lowest level.
INLINE int level_of(float squares, int values) {
    return values > 0 ? __float_as_int(squares) - __float_as_int(float(values)) : -0x7fffffff;
}

INLINE float factor_of(u32 code) { return code == 0 ? 0 : __uint_as_float((code + 253) << 21); }

// A factor has one of four mantissas. For each, one of Newton's steps rounds as a division would.
INLINE float multiplier_of(u32 code) {
    const float factor = __uint_as_float((code + 253) << 21), guess = rough_reciprocal(factor);
    return code == 0 ? 0 : fmaf(fmaf(-factor, guess, 1), guess, guess);
}

// Joins a number of each row into one for all lanes. With four rows or fewer, only the last step is needed.
template <class T, class Join> INLINE T across_rows(T number, Rows rows, Join join) {
    if (rows.bytes > 4) {
        UNROLL for (int distance = WARP / 2; distance > 2; distance /= 2) {
            number = join(number, __shfl_xor_sync(ALL_LANES, number, distance));
        }
    }
    const auto of = [&](int row) { return __shfl_sync(ALL_LANES, number, row); };
    return join(join(of(0), of(2)), join(of(1), of(3)));
}

// Raises every row to the size of the strongest, and writes the rows' codes. `first_code` is that of this lane's row.
template <bool BY_SEGMENTS> INLINE Norm scale_rows(float (&v)[HELD], Rows rows, u8* codes, u32& first_code, Tile& tile) {
    Norm norm = {0, 1};
    float squares;
    int strongest;
    _Pragma("unroll 1") while (true) {
        squares = BY_SEGMENTS ? sum_by_segments(v, rows, tile) : sum_by_lines(v, rows, tile);
        strongest = level_of(squares, rows.values_of(lane()));
        if constexpr (!BY_SEGMENTS) {
            for_further_rows(rows, [&](u32 row) {
                strongest = max(strongest, level_of(of_each_row(tile)[row], rows.values_of(row)));
            });
        }
        strongest = across_rows(strongest, rows, [](int a, int b) { return max(a, b); });
        const bool tiny = strongest < -60 * DOUBLING, huge = strongest > 100 * DOUBLING;
        if (in_all_lanes(!(tiny || huge) || norm.restore != 1)) break;
        UNROLL for (int i = 0; i < HELD; i++) v[i] *= tiny ? 0x1p86f : 0x1p-80f;
        norm.restore = tiny ? 0x1p-86f : 0x1p80f;
        __syncwarp();
    }
    const auto choose_code = [&](u32 row, float squares) {
        const int values = rows.values_of(row);
        if (values <= 0) squares = 0;
        const u32 steps = (u32(strongest) - level_of(squares, values) + DOUBLING / 4) >> 22;
        const u32 code = squares == 0 || strongest > 116 * DOUBLING ? 0 : 255 - min(steps, 254u);
        if (row < rows.bytes) codes[row] = code;
        norm.squares = fmaf(squares * multiplier_of(code), multiplier_of(code), norm.squares);
        return code;
    };
    first_code = choose_code(lane(), squares);
    if constexpr (BY_SEGMENTS) {
        multiply_by_segments(v, rows, multiplier_of(first_code), tile);
    } else {
        for_further_rows(rows, [&](u32 row) {
            of_each_row(tile)[row] = multiplier_of(choose_code(row, of_each_row(tile)[row]));
        });
        multiply_by_rows(v, rows, multiplier_of(first_code), tile);
    }
    norm.squares = across_rows(norm.squares, rows, [](float a, float b) { return a + b; });
    return norm;
}

// Brings a block into range, and its rows to one size if it has row scales.
INLINE Norm normalise(float (&v)[HELD], Rows rows, u8* codes, u32& first_code, Tile& tile) {
    if (rows.bytes == 0) return scale_whole(v);
    if (rows.are_multiples_of(SEGMENT)) return scale_rows<true>(v, rows, codes, first_code, tile);
    return scale_rows<false>(v, rows, codes, first_code, tile);
}

// Multiplies a block that was rotated back by its scale, and by its rows' factors if it has any.
// The caller gives `first_code`, that of this lane's row, so that it can arrive during the rotation.
INLINE void apply_scale(float (&v)[HELD], float scale, Rows rows, const u8* codes, u32 first_code, Tile& tile) {
    if (rows.bytes == 0) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = times(v[i], scale);
    } else if (rows.are_multiples_of(SEGMENT)) {
        multiply_by_segments(v, rows, scale * factor_of(first_code), tile);
    } else {
        for_further_rows(rows, [&](u32 row) {
            of_each_row(tile)[row] = scale * factor_of(row < rows.bytes ? codes[row] : 0);
        });
        multiply_by_rows(v, rows, scale * factor_of(first_code), tile);
    }
    if (in_all_lanes(fabsf(scale) > 0x1p114f && finite(scale))) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = fminf(fmaxf(v[i], -3.40282347e38f), 3.40282347e38f);
    }
}
