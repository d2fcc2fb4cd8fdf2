// Finds the block that a warp works on, in a list of tensors, and moves its values. `exact` tensors
// are cut into blocks too, so that one launch serves a list of both kinds.
#pragma once
#include "rows.cuh"
#include "table.cuh"
#include "tensor_cores.cuh"

// Must match `Blocks` in src/gpu/arguments.rs.
struct Format {
    u64 first_block;
    u32 bits;
    float gain_at_unit_norm;
    u64 row_bytes, row_len, row_reciprocal, skipped;
};

// The rows of a run's blocks, one block in each lane. One word holds them, as registers are scarce.
struct RowsOfRun {
    u32 of_lane = 0;

    INLINE RowsOfRun(const Format& format, u64 first_block) {
        if (in_all_lanes(format.row_bytes == 0)) return;
        const u64 start = format.skipped + (first_block + lane()) * BLOCK, len = format.row_len;
        // The quotient may be one too low.
        const u64 excess = start - __umul64hi(start, format.row_reciprocal) * len;
        const u64 first_end = (excess < len ? len : 2 * len) - excess;
        of_lane = u32(min(first_end, u64(BLOCK))) | u32(min(len, u64(BLOCK))) << 11 | u32(format.row_bytes) / 4 << 22;
    }

    INLINE Rows of(u32 step) const {
        const u32 word = __shfl_sync(ALL_LANES, of_lane, step);
        return {word & 0x7ff, word >> 11 & 0x7ff, (word >> 22) * 4};
    }
};

using Table = TableOf<Format>;

// The block that a warp is at, in its run of blocks of one tensor.
struct Block {
    u64 address, offset, packed_offset, index;
    // Values from here to the end of the run.
    int left;
    u32 bits, step;
    float gain_at_unit_norm;
    RowsOfRun rows_of_run;

    INLINE bool exact() const { return bits == WORD_BITS; }
    INLINE u32 len() const { return min(left, int(BLOCK)); }
    // All lanes must call these two together.
    INLINE Rows rows() const { return rows_of_run.of(step); }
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
        // The shuffle stops the compiler from keeping all that follows from the width in registers along the run.
        bits = uniform(bits);
        advance(1);
        step++;
        left -= BLOCK;
        return in_all_lanes(left > 0);
    }
};

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address))); }

// The keys of a run's blocks, one in each lane.
struct Keys {
    u64 of_lane;

    INLINE Keys(u64 mixed_seed, const Block& first) : of_lane(key_of(mixed_seed, first.index + lane())) {}
    INLINE u64 of(const Block& block) const { return __shfl_sync(ALL_LANES, of_lane, block.step); }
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

INLINE Block block_of(const Table& table, u32 found, u64 warp) {
    const Entry<Format> entry = table.entry(found);
    const u64 first = (warp - entry.first_worker) * table.run;
    const int left = min(entry.len - first * BLOCK, table.run * BLOCK);
    Block block = {entry.address, entry.offset, entry.packed_offset, entry.format.first_block, left, uniform(entry.format.bits), 0,
                   entry.format.gain_at_unit_norm, {entry.format, first}};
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

constexpr float UNBOUNDED = 3.40282347e38f;

template <class T> INLINE void add_block(const T* values, u32 len, Wide (&v)[HELD]) {
    Wide term[HELD];
    load_block(values, len, term);
    UNROLL for (int i = 0; i < HELD; i++) v[i] += term[i];
}

// No value is larger than `bound`, which is the same in all lanes. A small one saves a look at each.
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

// Returns a bound on the values' size. Unscaled, a block's norm is at most 32 times its top level of 255,
// and no row's factor is above 1.
INLINE float decode_input(const u8* packed, u64 key, const Block& block, Rows rows, Tile& tile, Wide (&v)[HELD]) {
    packed += block.packed_offset;
    if (block.exact()) {
        packed += lane_start() * sizeof(Word);
        UNROLL for (int i = 0; i < HELD; i++) {
            v[i] = is_among(block.len(), i) ? wide_of(load_word(packed + held(i) * sizeof(Word))) : 0;
        }
        return UNBOUNDED;
    }
    const u8* row_codes = packed + packed_bytes(block.bits);
    const u32 first_code = lane() < rows.bytes ? __ldg(row_codes + lane()) : 0;
    float decoded[HELD], scale;
    with_width<true>(block.bits, [&](u32 bits) {
        Packed codes;
        with_each_width(bits, [&](u32 bits) { codes = load_packed(packed, bits); });
        begin_decoding(codes, bits, decoded);
        scale = codes.scale;
    });
    finish_decoding(decoded, signs_of(key), tile);
    apply_scale(decoded, scale, rows, row_codes, first_code, tile);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = decoded[i];
    return 32 * 256 * fabsf(scale);
}

// A packed block of b bits lies in b + 1 cache lines.
INLINE void prefetch_packed(const u8* at, const Block& block) {
    if (lane() <= block.bits % WORD_BITS) prefetch(at + lane() * 128);
}

INLINE u64 key_of_input(const Inputs& inputs, u32 input, const Block& block) {
    return key_of(mix64(inputs.seed + input), block.index);
}

// `keys` are the first input's. Without SEVERAL it is the only one, and no registers are spent on a sum.
// Returns a bound on the sum's size.
template <bool SEVERAL>
INLINE float sum_inputs(const Inputs& inputs, Keys keys, const Block& block, Tile& tile, Wide (&sum)[HELD]) {
    u64 key = keys.of(block);
    const Rows rows = block.rows();
    float bound = UNBOUNDED;
    if constexpr (SEVERAL) {
        // Adding to minus zero changes no bit.
        UNROLL for (int i = 0; i < HELD; i++) sum[i] = -0.0;
        _Pragma("unroll 1") for (u32 input = 0; input < inputs.count; input++) {
            Wide term[HELD];
            if (input > 0) key = key_of_input(inputs, input, block);
            decode_input(inputs.packed + input * inputs.stride, key, block, rows, tile, term);
            UNROLL for (int i = 0; i < HELD; i++) sum[i] += term[i];
        }
    } else {
        bound = decode_input(inputs.packed, key, block, rows, tile, sum);
    }
    if (inputs.factor != 1) {
        UNROLL for (int i = 0; i < HELD; i++) sum[i] *= Wide(inputs.factor);
        bound = UNBOUNDED;
    }
    return bound;
}

// Packs `v`, plus the old residual, and leaves the new one.
template <bool RESIDUAL>
INLINE void encode_block(Wide (&v)[HELD], const Block& block, Residuals residuals, Keys keys, u8* packed, Tile& tile) {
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
        const Rows rows = block.rows();
        u8* const row_codes = packed + packed_bytes(block.bits);
        u32 first_code = 0;
        const Norm norm = normalise(work, rows, row_codes, first_code, tile);
        const Signs signs = signs_of(keys.of(block));
        rotate(work, signs, tile);
        Packed codes = trivial(norm);
        if (is_trivial(norm)) {
            store_packed(codes, block.bits, packed, tile);
        } else {
            with_width<!RESIDUAL>(block.bits, [&](u32 bits) {
                codes = quantize(work, bits, block.gain_at_unit_norm, norm);
                with_each_width(bits, [&](u32 bits) { store_packed(codes, bits, packed, tile); });
            });
        }
        if constexpr (RESIDUAL) {
            begin_decoding(codes, block.bits, work);
            finish_decoding(work, signs, tile);
            // Each lane reads back only the row codes that it wrote.
            apply_scale(work, codes.scale, rows, row_codes, first_code, tile);
            UNROLL for (int i = 0; i < HELD; i++) v[i] = finite_or_zero(v[i] - work[i]);
        }
    }
    if constexpr (RESIDUAL) store_block(residuals.next + block.offset, block.len(), v);
}

// `blocks` thread blocks must fit a multiprocessor. Left alone, the assembler either spills or takes more
// registers than it needs.
#define BLOCK_KERNEL(blocks) extern "C" __global__ void __launch_bounds__(WARPS * WARP, sizeof(Wide) == 8 ? 2 : blocks)
