// Finds the block that a warp works on, in a list of tensors, and moves its values. `exact` tensors
// are cut into blocks too, so that one launch serves a list of both kinds.
#pragma once
#include "column_scales.cuh"
#include "decoding.cuh"
#include "encoding.cuh"
#include "rows.cuh"
#include "table.cuh"

// Must match `Blocks` in src/gpu/arguments.rs.
struct Format {
    u64 first_block;
    u32 bits;
    float norm;
    u32 row_bytes, first_column;
    u64 row_len, row_reciprocal, skipped;
};

constexpr u32 NO_COLUMNS = 0xffffffff;

// Must match `SEEDS_IN_A_STEP` in src/operation.rs, and `LONGEST_RUN` in src/gpu/plan.rs.
constexpr u64 SEEDS_IN_A_STEP = 1 << 24;
constexpr u32 LONGEST_RUN = 8;

INLINE u64 seed_of(const Context& context) {
    return context.seed + (context.steps == nullptr ? 0 : __ldg(context.steps) * SEEDS_IN_A_STEP);
}

// A run is the consecutive blocks that one warp works on. Each block has four facts: where its rows end,
// its first column factor, and the two halves of its key. Registers are scarce, so the facts are spread
// over the lanes: lane `fact * LONGEST_RUN + step` holds one fact of the run's block number `step`.
struct Run {
    enum Fact { ROWS, FIRST_FACTOR, LOW_KEY, HIGH_KEY };
    static constexpr u32 SIMPLE = 1 << 22;
    // `first_reciprocals` is where a block's reciprocal column factors start. Only encoders read it.
    u32 facts, first_reciprocals = NO_COLUMNS;

    INLINE Run(const Format& format, u64 first_block, const Context& context) {
        const u64 block = first_block + lane() % LONGEST_RUN, len = format.row_len;
        u32 rows = BLOCK | BLOCK << 11 | SIMPLE, first_factor = NO_COLUMNS;
        if (in_all_lanes(len > 0)) {
            // Finds `start % len` with a reciprocal. The quotient may be one too low, which the next line corrects.
            const u64 start = format.skipped + block * BLOCK, excess = start - __umul64hi(start, format.row_reciprocal) * len;
            const u64 skipped = excess < len ? excess : excess - len;
            const Rows cut = {u32(min(len - skipped, u64(BLOCK))), u32(min(len, u64(BLOCK)))};
            const bool simple = cut.are_at_most_two() && cut.first_end % 4 == 0;
            if (format.row_bytes > 0) rows = cut.first_end | cut.len << 11 | simple * SIMPLE | format.row_bytes / 4 << 23;
            if (context.columns != nullptr && format.first_column != NO_COLUMNS) {
                first_reciprocals = format.first_column + u32(skipped);
                first_factor = first_reciprocals + (u32(len) + 3 & ~3) + BLOCK;
            }
        }
        const u64 key = key_of(context.steps == nullptr ? context.mixed_seed : mix64(seed_of(context)), format.first_block + block);
        const u32 fact = lane() / LONGEST_RUN;
        facts = fact == ROWS ? rows : fact == FIRST_FACTOR ? first_factor : fact == LOW_KEY ? u32(key) : u32(key >> 32);
    }

    INLINE u32 get(Fact fact, u32 step) const { return __shfl_sync(ALL_LANES, facts, fact * LONGEST_RUN + step); }
};

using Table = TableOf<Format>;

// The block that a warp is at, in its run of blocks of one tensor.
struct Block {
    u64 address, offset, packed_offset, index;
    // Values from here to the end of the run.
    int left;
    u32 bits, step;
    float norm;
    Run run;

    INLINE bool exact() const { return bits == WORD_BITS; }
    INLINE u32 len() const { return min(left, int(BLOCK)); }
    // The next five methods shuffle, so all lanes of the warp must call them together.
    INLINE u32 first_reciprocal() const { return __shfl_sync(ALL_LANES, run.first_reciprocals, step); }
    INLINE u32 first_factor() const { return run.get(Run::FIRST_FACTOR, step); }
    INLINE u64 key() const { return run.get(Run::LOW_KEY, step) | u64(run.get(Run::HIGH_KEY, step)) << 32; }
    INLINE Rows rows() const {
        const u32 word = run.get(Run::ROWS, step);
        return {word & 0x7ff, word >> 11 & 0x7ff, (word >> 23) * 4, (word & Run::SIMPLE) != 0};
    }
    INLINE u32 bytes() const { return rows().bytes + (exact() ? BLOCK * sizeof(Wide) : packed_bytes(bits)); }
    template <class T> INLINE T* in(T* values) const { return displaced(values, address); }

    INLINE void advance(u64 blocks) {
        address += blocks * BLOCK * sizeof(Element);
        offset += blocks * BLOCK;
        packed_offset += blocks * bytes();
        index += blocks;
    }

    // Moves to the next block, if the run has one.
    INLINE bool next() {
        // Without this shuffle, the compiler would keep every value derived from `bits` in a register for the whole run.
        bits = uniform(bits);
        advance(1);
        step++;
        left -= BLOCK;
        return in_all_lanes(left > 0);
    }
};

struct Warp {
    u64 index;
    Tile& tile;
};

INLINE Warp this_warp() {
    __shared__ Tile tiles[WARPS];
    const u32 in_block = uniform(threadIdx.x / WARP);
    return {u64(blockIdx.x) * WARPS + in_block, tiles[in_block]};
}

INLINE Block block_of(const Table& table, u32 found, u64 warp, const Context& context) {
    const Entry<Format> entry = table.entry(found);
    const u64 first = (warp - entry.first_worker) * table.run;
    const int left = min(entry.len - first * BLOCK, table.run * BLOCK);
    Block block = {entry.address, entry.offset, entry.packed_offset, entry.format.first_block, left, uniform(entry.format.bits), 0,
                   entry.format.norm, {entry.format, first, context}};
    block.advance(first);
    return block;
}

// Values past the block's end read as zero.
template <class T> INLINE void load_block(const T* values, u32 len, Wide (&v)[HELD]) {
    const bool whole = len == BLOCK && quad_aligned(values);
    values += lane_start();
    if (whole) {
        UNROLL for (int i = 0; i < HELD; i += 4) load_quad(values + held(i), v + i);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = is_among(len, i) ? widen(values[held(i)]) : 0;
    }
}

constexpr float UNBOUNDED = LARGEST_F32;

template <class T> INLINE void add_block(const T* values, u32 len, Wide (&v)[HELD]) {
    Wide term[HELD];
    load_block(values, len, term);
    UNROLL for (int i = 0; i < HELD; i++) v[i] += term[i];
}

// `bound` is an upper limit on the values' magnitudes, the same in all lanes. If it is within T's range,
// the values need no check for overflow.
template <class T> INLINE void store_block(T* values, u32 len, Wide (&v)[HELD], float bound = UNBOUNDED) {
    if (!(bound <= LARGEST<T>)) fit<T>(v);
    const bool whole = len == BLOCK && quad_aligned(values);
    values += lane_start();
    if (whole) {
        UNROLL for (int i = 0; i < HELD; i += 4) stream_quad(values + held(i), v + i);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (is_among(len, i)) round_to(values[held(i)], v[i]);
        }
    }
}

// In the table, a matrix's column factors repeat for 1,024 entries past its last column. So the factors of
// any block are consecutive, even if the block spans several rows.
INLINE void multiply_by_columns(float (&v)[HELD], const float* table, u32 first) {
    const float* entries = table + (first + lane_start());
    if (in_all_lanes(quad_aligned(entries))) {
        UNROLL for (int i = 0; i < HELD; i += 4) {
            const float4 quad = __ldg(reinterpret_cast<const float4*>(entries + held(i)));
            v[i] *= quad.x, v[i + 1] *= quad.y, v[i + 2] *= quad.z, v[i + 3] *= quad.w;
        }
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] *= __ldg(entries + held(i));
    }
}

INLINE void divide_by_columns(float (&v)[HELD], const Context& context, const Block& block) {
    const u32 first = block.first_reciprocal();
    if (in_all_lanes(first != NO_COLUMNS)) multiply_by_columns(v, context.columns, first);
}

// Undoes `divide_by_columns`. It takes a limit on the values' magnitudes, and returns the new limit.
// A finite value stays finite.
template <class Float> INLINE float restore_columns(Float (&v)[HELD], float bound, const float* table, const Block& block) {
    const u32 first = block.first_factor();
    if (in_all_lanes(first == NO_COLUMNS)) return bound;
    const float* factors = table + (first + lane_start());
    bound *= LARGEST_COLUMN_FACTOR;
    if constexpr (sizeof(Float) == 8) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] *= __ldg(factors + held(i));
    } else if (in_all_lanes(bound < UNBOUNDED)) {
        multiply_by_columns(v, table, first);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (finite(v[i])) v[i] = clamped(v[i] * __ldg(factors + held(i)));
        }
    }
    return bound;
}

// Decodes one input's block into `v`, and returns a limit on the values' magnitudes. Before its scale, a
// block's norm is at most 32 times the top level of 255, and no row's factor is above 1.
INLINE float decode_input(const u8* packed, u64 key, const Block& block, Tile& tile, Wide (&v)[HELD]) {
    packed += block.packed_offset;
    if (block.exact()) {
        packed += lane_start() * sizeof(Word);
        UNROLL for (int i = 0; i < HELD; i++) {
            v[i] = is_among(block.len(), i) ? wide_of(load_word(packed + held(i) * sizeof(Word))) : 0;
        }
        return UNBOUNDED;
    }
    const u8* row_codes = packed + packed_bytes(block.bits);
    const u32 first_code = lane() < block.rows().bytes ? __ldg(row_codes + lane()) : 0;
    float decoded[HELD];
    Packed codes;
    with_each_width(block.bits, [&](u32 bits) { codes = load_packed(packed, bits); });
    const float unit = rotate_back(codes, block.bits, key, decoded, tile);
    // `block.rows()` is called again here, so that no registers hold its result during the rotation.
    apply_scale(decoded, codes.scale, unit, block.rows(), row_codes, first_code, tile);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = decoded[i];
    return 32 * 256 * fabsf(codes.scale);
}

// A packed block of b bits lies in b + 1 cache lines.
INLINE void prefetch_packed(const u8* at, const Block& block) {
    if (lane() <= block.bits % WORD_BITS) prefetch(at + lane() * 128);
}

INLINE u64 key_of_input(const Inputs& inputs, u32 input, const Block& block) {
    return key_of(mix64(seed_of(inputs.context) + input), block.index);
}

INLINE const float* table_of(const Inputs& inputs, u32 input) { return inputs.context.columns + input * inputs.table_stride; }

// Decodes this block of every input, and leaves the scaled sum in `sum`. Returns a limit on its magnitudes.
// Without SEVERAL there is only one input, which needs no registers for a running sum.
// With OWN_TABLES each input has its own table of column scales.
template <bool SEVERAL, bool OWN_TABLES = false>
INLINE float sum_inputs(const Inputs& inputs, const Block& block, Tile& tile, Wide (&sum)[HELD]) {
    u64 key = block.key();
    float bound = 0;
    if constexpr (SEVERAL) {
        // Adding to minus zero changes no bit.
        UNROLL for (int i = 0; i < HELD; i++) sum[i] = -0.0;
        _Pragma("unroll 1") for (u32 input = 0; input < inputs.count; input++) {
            Wide term[HELD];
            if (input > 0) key = key_of_input(inputs, input, block);
            float own = decode_input(inputs.packed + input * inputs.stride, key, block, tile, term);
            if constexpr (OWN_TABLES) own = restore_columns(term, own, table_of(inputs, input), block);
            bound += own;
            UNROLL for (int i = 0; i < HELD; i++) sum[i] += term[i];
        }
    } else {
        bound = decode_input(inputs.packed, key, block, tile, sum);
    }
    if (word_of(inputs.factor) != word_of(1.0)) {
        UNROLL for (int i = 0; i < HELD; i++) sum[i] *= Wide(inputs.factor);
        bound *= fabsf(float(inputs.factor));
    }
    return OWN_TABLES ? bound : restore_columns(sum, bound, inputs.context.columns, block);
}

// Encodes `v`. With RESIDUAL, it adds the old residual first, and stores what was lost as the new residual.
template <bool RESIDUAL>
INLINE void encode_block(Wide (&v)[HELD], const Block& block, Residuals residuals, const Context& context, u8* packed, Tile& tile) {
    if constexpr (RESIDUAL) add_block(residuals.old + block.offset, block.len(), v);
    packed += block.packed_offset;
    if (block.exact()) {
        packed += lane_start() * sizeof(Word);
        UNROLL for (int i = 0; i < HELD; i++) {
            if (is_among(block.len(), i)) store_word(packed + held(i) * sizeof(Word), word_of(v[i]));
            v[i] = 0;
        }
    } else {
        float work[HELD];
        UNROLL for (int i = 0; i < HELD; i++) work[i] = v[i];
        divide_by_columns(work, context, block);
        const Rows rows = block.rows();
        u8* const row_codes = packed + packed_bytes(block.bits);
        const u64 key = block.key();
        const float norm = block.norm * jitter(key);
        u32 first_code;
        const Scaled scaled = scale_rows(work, norm, rows, row_codes, first_code, tile);
        Packed codes = {scaled.unit};
        if (in_all_lanes(scaled.needs_codes())) {
            rotate_and_round(work, block.bits, key, tile, [&](const Packed& rounded, float dot, u32 bits) {
                codes = rounded;
                codes.scale = fminf(norm * norm * rough_reciprocal(dot) * scaled.unit * scaled.restore, LARGEST_F32);
                store_packed(codes, bits, packed, tile);
            });
        } else {
            if (lane() == 0) *reinterpret_cast<float*>(packed) = codes.scale;
            _Pragma("unroll 1") for (u32 i = 0; i < block.bits; i++) reinterpret_cast<u32*>(packed)[1 + i * WARP + lane()] = 0;
        }
        if constexpr (RESIDUAL) {
            const float unit = rotate_back(codes, block.bits, key, work, tile);
            // Each lane reads back only the row codes that it wrote.
            apply_scale(work, codes.scale, unit, rows, row_codes, first_code, tile);
            Wide decoded[HELD];
            UNROLL for (int i = 0; i < HELD; i++) decoded[i] = work[i];
            restore_columns(decoded, 32 * 256 * fabsf(codes.scale), context.columns, block);
            UNROLL for (int i = 0; i < HELD; i++) v[i] = finite_or_zero(v[i] - decoded[i]);
        }
    }
    if constexpr (RESIDUAL) store_block(residuals.next + block.offset, block.len(), v);
}

// `blocks` thread blocks must fit a multiprocessor. Left alone, the assembler either spills or takes more
// registers than it needs.
#define BLOCK_KERNEL(blocks) extern "C" __global__ void __launch_bounds__(WARPS * WARP, sizeof(Wide) == 8 ? 2 : blocks)
