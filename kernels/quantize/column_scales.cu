// Measures the columns of matrices, and merges such measures into a table of factors. It follows
// src/reference/columns.rs, in integers, so both give the same bits.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "column_scales.cuh"

using i64 = long long;

// These must match src/columns.rs and src/gpu/column_scales.rs.
constexpr u32 SAMPLED_ROWS = 32, FEWEST_IN_A_HALF = 4, SPAN = 256, MATRICES = 64, BLOCK = 1024;

struct Matrix {
    u64 start, shard_stride, shard_rows, rows;
    u32 len, first_level, first_factor, unused;
};

// The matrices are passed by value, which saves a read of global memory. `blockIdx.y` picks one.
struct Matrices { Matrix at[MATRICES]; };

// The mean logarithms of a column's even and odd samples, as their sum and their difference.
struct Estimate { int is_valid, sum, difference; };

INLINE Estimate estimate(const Element* column, const u64* starts, u32 rows) {
    int sums[2] = {}, counts[2] = {};
    Element samples[SAMPLED_ROWS];
    UNROLL for (int i = 0; i < SAMPLED_ROWS; i++) samples[i] = column[starts[i]];
    UNROLL for (int i = 0; i < SAMPLED_ROWS; i++) {
        const int logarithm = __float_as_uint(float(widen(samples[i]))) >> 16 & 0x7fff;
        if (i < rows && logarithm > 0 && logarithm < 0x7f80) sums[i % 2] += logarithm, counts[i % 2]++;
    }
    if (min(counts[0], counts[1]) < FEWEST_IN_A_HALF) return {};
    const int even = sums[0] / counts[0], odd = sums[1] / counts[1];
    return {1, even + odd, even - odd};
}

template <class T> INLINE T across_warp(T sum) {
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// The first SPAN threads each measure one column of this thread block's span. The other SPAN threads measure
// the reference columns, which are the same for every span. A column's level is its distance from their mean.
extern "C" __global__ void __launch_bounds__(2 * SPAN) measure_columns(Matrices matrices, const Element* values, u8* levels) {
    __shared__ u64 starts[SAMPLED_ROWS];
    __shared__ i64 totals[SPAN / WARP][4];
    const Matrix matrix = matrices.at[blockIdx.y];
    if (blockIdx.x * SPAN >= matrix.len) return;
    const u32 rows = min(matrix.rows, u64(SAMPLED_ROWS)), index = threadIdx.x % SPAN;
    if (threadIdx.x < SAMPLED_ROWS) {
        const u64 row = min(threadIdx.x, rows - 1) * matrix.rows / rows;
        starts[threadIdx.x] = matrix.start + row / matrix.shard_rows * matrix.shard_stride + row % matrix.shard_rows * matrix.len;
    }
    __syncthreads();
    const bool is_reference = threadIdx.x >= SPAN;
    const u32 column = is_reference ? index / WARP * max(matrix.len / (SPAN / WARP), WARP) + index % WARP : blockIdx.x * SPAN + index;
    const Estimate own = column < matrix.len ? estimate(values + column, starts, rows) : Estimate{};
    if (is_reference) {
        const i64 sums[4] = {across_warp(own.is_valid), across_warp(own.sum), across_warp(own.difference),
                             across_warp(i64(own.difference) * own.difference)};
        UNROLL for (int k = 0; k < 4; k++) {
            if (lane() == 0) totals[index / WARP][k] = sums[k];
        }
    }
    __syncthreads();
    if (is_reference) return;
    i64 sums[4] = {};
    UNROLL for (int i = 0; i < SPAN / WARP * 4; i++) sums[i % 4] += totals[i / 4][i % 4];
    const i64 count = sums[0], distance = count * own.sum - sums[1], noise = count * sums[3] - sums[2] * sums[2];
    u32 level = USUAL_LEVEL;
    if (own.is_valid && distance * distance > 16 * noise) {
        const int exponent = int(distance) / int(256 * count) + USUAL_LEVEL;
        level = 0;
        UNROLL for (int higher = 1; higher < LEVELS; higher++) level += exponent_of(higher) <= exponent;
    }
    // Levels are padded to whole words.
    level |= __shfl_down_sync(ALL_LANES, level, 1) << 4;
    if (column % 2 == 0 && column < (matrix.len + 7 & ~7)) levels[matrix.first_level + column / 2] = level;
}

// The level nearest to the RMS of a column's factors in all inputs.
INLINE u32 merged_level(const u8* inputs, u64 stride, u32 count, u32 column) {
    u64 squares = 0;
    for (u32 input = 0; input < count; input++) {
        squares += 1ull << 2 * exponent_of(inputs[input * stride + column / 2] >> column % 2 * 4 & 15);
    }
    u32 level = 0;
    UNROLL for (int higher = 1; higher < LEVELS; higher++) level += u64(count) << 2 * exponent_of(higher) <= 2 * squares;
    return level;
}

extern "C" __global__ void __launch_bounds__(SPAN) merge_levels(const u8* inputs, u64 len, u32 count, u8* levels) {
    const u64 index = u64(blockIdx.x) * SPAN + threadIdx.x;
    if (index < len) levels[index] = merged_level(inputs + index, len, count, 0) | merged_level(inputs + index, len, count, 1) << 4;
}

extern "C" __global__ void __launch_bounds__(SPAN) column_factors(Matrices matrices, const u8* inputs, u64 stride, u32 count, float* table) {
    const Matrix matrix = matrices.at[blockIdx.y];
    const u32 index = blockIdx.x * SPAN + threadIdx.x, entries = (matrix.len + 3 & ~3) + BLOCK;
    if (index >= entries) return;
    const int exponent = exponent_of(merged_level(inputs + matrix.first_level, stride, count, index % matrix.len));
    table[matrix.first_factor + index] = __uint_as_float(127 - exponent << 23);
    table[matrix.first_factor + entries + index] = __uint_as_float(127 + exponent << 23);
}
