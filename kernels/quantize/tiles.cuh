// CNTK's codecs for columns that fit in shared memory. A thread block takes a tile of whole columns,
// which is contiguous, so global memory is streamed once in quads whatever the number of rows. The
// interleaving of codes happens in shared memory.
#pragma once
#include "cntk.cuh"
#include "table.cuh"

// Must match `Tiling` in src/gpu/arguments.rs.
struct Tiling {
    // Columns in a tile; at most the number of threads.
    u32 columns;
    // Threads that sum one column: a power of two.
    u32 team;
    // 2^32 / words, rounded up, or 0 for one word: enough to divide a word's index in a tile.
    u32 words_reciprocal;
};

// Must match `Columns` in src/gpu/arguments.rs.
struct Format {
    Matrix matrix;
    Tiling tiling;
    u32 unused;
};

using Table = TableOf<Format>;

struct Tile {
    u64 first_column, first_value;
    u32 columns, rows, words, len;
    // Shared memory holds value i at `padded[shift + i]`, so that a quad is aligned there as it is in global memory.
    u32 shift;
    Levels* levels;
    ShortSums* partial;
    Wide* padded;

    INLINE Wide* column(u32 index) const { return padded + shift + index * rows; }
    INLINE u32 column_byte(u32 index) const { return index * (2 + words) * sizeof(Word); }
};

// Must match `Tiles::new` in src/gpu/plan.rs.
INLINE Tile tile_of(const Entry<Format>& entry, u32 shift) {
    const Matrix& matrix = entry.format.matrix;
    const Tiling& tiling = entry.format.tiling;
    extern __shared__ Levels shared[];
    Tile tile;
    tile.first_column = (blockIdx.x - entry.first_worker) * tiling.columns;
    tile.first_value = tile.first_column * matrix.rows;
    tile.columns = min(u64(tiling.columns), matrix.columns - tile.first_column);
    tile.rows = matrix.rows;
    tile.words = matrix.words;
    tile.len = tile.columns * tile.rows;
    tile.shift = shift;
    tile.levels = shared;
    tile.partial = reinterpret_cast<ShortSums*>(shared + tiling.columns);
    tile.padded = reinterpret_cast<Wide*>(shared + tiling.columns + max(tiling.columns, WARP));
    return tile;
}

// This thread block's tile, with the `shift` that suits the address of `values`.
template <class T> INLINE Tile tile_over(const Entry<Format>& entry, const T* values) {
    return tile_of(entry, (u64(values) / sizeof(T) + tile_of(entry, 0).first_value) % WARP);
}

using Four = Wide[4];

// A tile's values in global memory, addressed like `Tile::padded`.
template <class T> struct Window {
    T* origin;
    u32 first, end;
    bool aligned;

    INLINE Window(const Tile& tile, T* values)
        : origin(values + tile.first_value - tile.shift), first(tile.shift), end(tile.shift + tile.len),
          aligned(quad_aligned(origin)) {}

    INLINE bool whole(u32 at) const { return aligned && at >= first && at + 4 <= end; }
    INLINE bool holds(u32 at) const { return at >= first && at < end; }

    INLINE void load(u32 at, Four& v) const {
        if (whole(at)) return load_quad(origin + at, v);
        UNROLL for (int k = 0; k < 4; k++) v[k] = holds(at + k) ? widen(origin[at + k]) : 0;
    }

    INLINE void store(u32 at, Four& v) const {
        fit<T>(v);
        if (whole(at)) return stream_quad(origin + at, v);
        UNROLL for (int k = 0; k < 4; k++) {
            if (holds(at + k)) round_to(origin[at + k], v[k]);
        }
    }
};

// How many loads a thread starts before it uses the first result.
constexpr int IN_FLIGHT = sizeof(Wide) == 4 ? 4 : 2;

// Calls `use(at, a, b)` for each quad up to a window's `end`, with what `fetch(at, a, b)` loaded.
template <class Fetch, class Use> INLINE void stream_quads(u32 end, Fetch fetch, Use use) {
    const u32 stride = 4 * blockDim.x;
    _Pragma("unroll 1") for (u32 base = 4 * threadIdx.x; base < end; base += IN_FLIGHT * stride) {
        Four a[IN_FLIGHT], b[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            if (base + i * stride < end) fetch(base + i * stride, a[i], b[i]);
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            if (base + i * stride < end) use(base + i * stride, a[i], b[i]);
        }
    }
}

INLINE void add_quad(Four& sum, const Four& term) {
    UNROLL for (int k = 0; k < 4; k++) sum[k] += term[k];
}

INLINE void load_scaled(const Tile& tile, u32 at, double factor, Four& v) {
    load_quad(tile.padded + at, v);
    UNROLL for (int k = 0; k < 4; k++) v[k] *= Wide(factor);
}

// A word of the tile, and the rows whose codes it holds.
struct TileWord {
    u32 column, word;

    INLINE TileWord(const Tile& tile, const Tiling& tiling, u32 index)
        : column(tiling.words_reciprocal ? __umulhi(index, tiling.words_reciprocal) : index),
          word(index - column * tile.words) {}

    INLINE u32 byte(const Tile& tile) const { return tile.column_byte(column) + (2 + word) * sizeof(Word); }

    // Calls `visit(value, bit)` for each row that has a code in this word, at that bit. Neighbouring short
    // columns start at different codes, which avoids bank conflicts.
    template <int BITS, class Visit> INLINE void each_row(const Tile& tile, u32 bits, Visit visit) const {
        Wide* values = tile.column(column) + word;
        const u32 rows_left = tile.rows - word;
        if (BITS > 0 && tile.words >= WARP) {
            // The addition is assembly, or the compiler would keep each field's offset in a register.
            u32 address = __cvta_generic_to_shared(values);
            const u32 end = address + rows_left * sizeof(Wide);
            UNROLL for (u32 field = 0; field < WORD_BITS / (BITS ? BITS : 1); field++) {
                if (address < end) visit(*static_cast<Wide*>(__cvta_shared_to_generic(address)), field * BITS);
                asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(address) : "r"(tile.words), "n"(sizeof(Wide)));
            }
            return;
        }
        const u32 fields = WORD_BITS >> (31 - __clz(bits));
        _Pragma("unroll 4") for (u32 turn = 0; turn < fields; turn++) {
            const u32 field = (turn + column) & (fields - 1), row = field * tile.words;
            if (row < rows_left) visit(values[row], field * bits);
        }
    }
};

// Runs the statement with WIDTH set, and BITS too for the widths that are worth unrolling.
#define FOR_WIDTH(matrix, ...) \
    if (matrix.lossless()) { constexpr Width WIDTH = LOSSLESS; constexpr int BITS = 0; __VA_ARGS__; } \
    else if (matrix.bits == 1) { constexpr Width WIDTH = ONE_BIT; constexpr int BITS = UNROLLED(1); __VA_ARGS__; } \
    else if (matrix.bits == UNROLLED(2)) { constexpr Width WIDTH = SEVERAL_BITS; constexpr int BITS = UNROLLED(2); __VA_ARGS__; } \
    else if (matrix.bits == UNROLLED(4)) { constexpr Width WIDTH = SEVERAL_BITS; constexpr int BITS = UNROLLED(4); __VA_ARGS__; } \
    else if (matrix.bits == UNROLLED(8)) { constexpr Width WIDTH = SEVERAL_BITS; constexpr int BITS = UNROLLED(8); __VA_ARGS__; } \
    else { constexpr Width WIDTH = SEVERAL_BITS; constexpr int BITS = 0; __VA_ARGS__; }
#define UNROLLED(bits) (sizeof(Wide) == 4 ? bits : 0)

template <Width WIDTH, int BITS, bool ADD>
INLINE void decode_words(const Matrix& matrix, const Tiling& tiling, const Tile& tile, const u8* packed) {
    const u32 count = tile.columns * tile.words;
    const Word top = top_code(matrix);
    // The first words' loads start before the barrier, so that they overlap the computing of the levels.
    constexpr int AHEAD = BITS == 8 ? 4 : BITS == 4 ? 2 : 1;
    Word next[AHEAD];
    const auto fetch = [&](u32 base) {
        if (base >= count) return;
        // Reading the last word again costs less than a branch around each load.
        UNROLL for (int i = 0; i < AHEAD; i++) {
            next[i] = load_word(packed + TileWord(tile, tiling, min(base + i * blockDim.x, count - 1)).byte(tile));
        }
    };
    fetch(threadIdx.x);
    if (threadIdx.x < tile.columns) {
        tile.levels[threadIdx.x] = levels_of(matrix, load_bounds(packed + tile.column_byte(threadIdx.x)));
    }
    __syncthreads();
    _Pragma("unroll 1") for (u32 base = threadIdx.x; base < count; base += AHEAD * blockDim.x) {
        Word words[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) words[i] = next[i];
        fetch(base + AHEAD * blockDim.x);
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (base + i * blockDim.x >= count) break;
            const TileWord position(tile, tiling, base + i * blockDim.x);
            const Levels levels = tile.levels[position.column];
            position.each_row<BITS>(tile, matrix.bits, [&](Wide& slot, u32 bit) {
                const Wide value = levels.value<WIDTH>(words[i] >> bit & top);
                slot = ADD ? slot + value : value;
            });
        }
    }
    __syncthreads();
}

// Leaves the sum of the inputs in the tile, not yet scaled.
template <bool SEVERAL>
INLINE void decode_tile(const Entry<Format>& entry, const Tile& tile, const Inputs& inputs) {
    const Matrix& matrix = entry.format.matrix;
    const Tiling& tiling = entry.format.tiling;
    const u8* packed = inputs.packed + entry.packed_offset + tile.first_column * matrix.column_bytes();
    if constexpr (SEVERAL) {
        // Adding to minus zero changes no bit.
        for (u32 i = threadIdx.x; i < tile.len; i += blockDim.x) tile.column(0)[i] = -0.0;
        _Pragma("unroll 1") for (u32 input = 0; input < inputs.count; input++, packed += inputs.stride) {
            if (matrix.lossless()) decode_words<LOSSLESS, 0, true>(matrix, tiling, tile, packed);
            else decode_words<SEVERAL_BITS, 0, true>(matrix, tiling, tile, packed);
        }
    } else {
        FOR_WIDTH(matrix, decode_words<WIDTH, BITS, false>(matrix, tiling, tile, packed))
    }
}

// Gives thread c the sums of column c, in an order that depends on the number of rows alone.
template <Measure MEASURE> INLINE ShortSums measure_tile(const Tiling& tiling, const Tile& tile, bool at_mean) {
    const u32 team = tiling.team, lanes = min(team, WARP), warps = team / lanes;
    const u32 log_team = 31 - __clz(team), member = threadIdx.x & (team - 1);
    _Pragma("unroll 1") for (u32 first = 0; first < tile.columns; first += blockDim.x >> log_team) {
        const u32 column = first + (threadIdx.x >> log_team);
        ShortSums sums = {};
        if (column < tile.columns) {
            const Wide* values = tile.column(column);
            const Wide split = at_mean ? tile.levels[column].gauge : 0;
            _Pragma("unroll 4") for (u32 row = member; row < tile.rows; row += team) {
                sums.take<MEASURE>(values[row], split);
            }
        }
        sums.share<MEASURE>(lanes);
        if (column < tile.columns && member % WARP == 0) tile.partial[column * warps + member / WARP] = sums;
    }
    __syncthreads();
    ShortSums sums = {};
    if (threadIdx.x < tile.columns) {
        _Pragma("unroll 4") for (u32 i = 0; i < warps; i++) sums.merge(tile.partial[threadIdx.x * warps + i]);
    }
    return sums;
}

template <Width WIDTH, int BITS>
INLINE void encode_words(const Matrix& matrix, const Tiling& tiling, const Tile& tile, u8* packed) {
    const Word top = top_code(matrix);
    _Pragma("unroll 1") for (u32 index = threadIdx.x; index < tile.columns * tile.words; index += blockDim.x) {
        const TileWord position(tile, tiling, index);
        const Levels levels = tile.levels[position.column];
        Word word = 0;
        position.each_row<BITS>(tile, matrix.bits, [&](Wide& slot, u32 bit) {
            const Word code = levels.code<WIDTH>(slot, top);
            word |= code << bit;
            slot = finite_or_zero(slot - levels.value<WIDTH>(code));
        });
        store_word(packed + position.byte(tile), word);
    }
}

// Packs the values in the tile, and writes their new residual if `residual` is not null.
INLINE void encode_tile(const Table& table, u32 found, u32 shift, Wide* residual, u8* packed) {
    __syncthreads();
    // The entry is read anew for each part of the work, since there are no registers to keep it in.
    const Entry<Format> entry = table.entry(found);
    const Matrix& matrix = entry.format.matrix;
    const Tiling& tiling = entry.format.tiling;
    const Tile tile = tile_of(entry, shift);
    const bool owner = threadIdx.x < tile.columns;
    Wide mean = 0;
    if (matrix.split_at_mean) {
        mean = measure_tile<TOTAL>(tiling, tile, false).rest / Wide(tile.rows);
        if (owner) tile.levels[threadIdx.x].gauge = mean;
        __syncthreads();
    }
    const ShortSums sums = matrix.bits == 1 ? measure_tile<SPLIT>(tiling, tile, matrix.split_at_mean)
                                            : measure_tile<SQUARES>(tiling, tile, false);
    packed += table.entry(found).packed_offset + tile.first_column * matrix.column_bytes();
    if (owner) {
        const Bounds bounds = bounds_of(matrix, sums, mean);
        store_bounds(packed + threadIdx.x * matrix.column_bytes(), bounds);
        tile.levels[threadIdx.x] = levels_of(matrix, bounds);
    }
    __syncthreads();
    FOR_WIDTH(matrix, encode_words<WIDTH, BITS>(matrix, tiling, tile, packed))
    if (!residual) return;
    __syncthreads();
    const Window<Wide> next(tile, residual + table.entry(found).offset);
    stream_quads(
        next.end, [&](u32 at, Four& v, Four&) { load_quad(tile.padded + at, v); },
        [&](u32 at, Four& v, Four&) { next.store(at, v); });
}

// A multiprocessor must have the registers for `blocks` thread blocks of the largest size.
#define TILE_KERNEL(blocks) extern "C" __global__ void __launch_bounds__(512, sizeof(Wide) == 8 ? blocks - 1 : blocks)
