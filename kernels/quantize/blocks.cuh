// Finds the block that a warp works on, in a list of tensors, and moves its values. `exact` tensors
// are cut into blocks too, so that one launch serves a list of both kinds.
#pragma once
#include "rot.cuh"

// Must match `Entry` in src/gpu/arguments.rs: one tensor.
struct Entry {
    u64 first_warp;
    // Bytes from the kernel's `values`, which is null where each tensor has a buffer of its own.
    u64 address;
    u64 offset;
    u64 len;
    u64 packed_offset;
    u64 first_block;
    u64 bits;
};

// Must match `Table` there. A single tensor travels as `only`, which saves a trip to memory.
struct Table {
    Entry only;
    const Entry* entries;
    u64 count;
    u64 warps;
};

struct Block {
    u64 address, offset, packed_offset, index;
    u32 len, bits;

    INLINE bool exact() const { return bits == WORD_BITS; }
    template <class T> INLINE T* in(T* values) const {
        return reinterpret_cast<T*>(__cvta_global_to_generic(u64(values) + address));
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

// The last entry that starts at or before this warp: each round, the lanes try 32 places.
INLINE u32 find_entry(const Table& table, u64 warp) {
    u32 first = 0;
    for (u32 count = table.count; count > 1;) {
        const u32 stride = (count + WARP - 1) / WARP, probe = lane() * stride;
        const bool started = probe < count && __ldg(&table.entries[first + probe].first_warp) <= warp;
        const u32 skipped = (__popc(__ballot_sync(ALL_LANES, started)) - 1) * stride;
        first += skipped;
        count = min(stride, count - skipped);
    }
    return first;
}

INLINE Block block_of(const Table& table, u32 found, u64 warp) {
    Entry entry = table.only;
    if (table.count > 1) entry = table.entries[found];
    const u64 unit = warp - entry.first_warp, start = unit * BLOCK;
    const u32 bits = entry.bits, bytes = bits == WORD_BITS ? BLOCK * sizeof(Wide) : packed_bytes(bits);
    return {entry.address + start * sizeof(Element), entry.offset + start, entry.packed_offset + unit * bytes,
            entry.first_block + unit, u32(min(entry.len - start, u64(BLOCK))), bits};
}

// The value of the block that register `i` holds.
INLINE u32 held(int i) { return i / 4 * ROW + 4 * lane() + i % 4; }

// Values past the block's end read as zero.
template <class T> INLINE void load_block(const T* values, u32 len, Wide (&v)[HELD]) {
    if (len == BLOCK && quad_aligned(values)) {
        UNROLL for (int i = 0; i < HELD; i += 4) load_quad(values + held(i), v + i);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = held(i) < len ? widen(values[held(i)]) : 0;
    }
}

template <class T> INLINE void add_block(const T* values, u32 len, Wide (&v)[HELD]) {
    Wide term[HELD];
    load_block(values, len, term);
    UNROLL for (int i = 0; i < HELD; i++) v[i] += term[i];
}

template <class T> INLINE void store_block(T* values, u32 len, Wide (&v)[HELD]) {
    fit<T>(v);
    if (len == BLOCK && quad_aligned(values)) {
        UNROLL for (int i = 0; i < HELD; i += 4) store_quad(values + held(i), v + i);
    } else {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (held(i) < len) round_to(values[held(i)], v[i]);
        }
    }
}

INLINE void decode_input(const Inputs& inputs, u32 input, const Block& block, Tile& tile, Wide (&v)[HELD]) {
    const u8* packed = inputs.packed + input * inputs.stride + block.packed_offset;
    if (block.exact()) {
        UNROLL for (int i = 0; i < HELD; i++) {
            v[i] = held(i) < block.len ? wide_of(load_word(packed + held(i) * sizeof(Word))) : 0;
        }
        return;
    }
    float decoded[HELD];
    const u64 mixed_seed = input == 0 ? inputs.mixed_seed : mix64(inputs.seed + input);
    decode(load_packed(packed, block.bits), block.bits, signs_of(mixed_seed, block.index), tile, decoded);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = decoded[i];
}

// Without SEVERAL there is one input, and no registers are spent on a sum.
template <bool SEVERAL>
INLINE void sum_inputs(const Inputs& inputs, const Block& block, Tile& tile, Wide (&sum)[HELD]) {
    if constexpr (SEVERAL) {
        // Adding to minus zero changes no bit.
        UNROLL for (int i = 0; i < HELD; i++) sum[i] = -0.0;
        _Pragma("unroll 1") for (u32 input = 0; input < inputs.count; input++) {
            Wide term[HELD];
            decode_input(inputs, input, block, tile, term);
            UNROLL for (int i = 0; i < HELD; i++) sum[i] += term[i];
        }
    } else {
        decode_input(inputs, 0, block, tile, sum);
    }
    if (inputs.factor != 1) {
        UNROLL for (int i = 0; i < HELD; i++) sum[i] *= Wide(inputs.factor);
    }
}

// Packs `v`, plus the old residual, and leaves the new one.
template <bool RESIDUAL>
INLINE void encode_block(Wide (&v)[HELD], const Block& block, Residuals residuals, u64 mixed_seed, u8* packed, Tile& tile) {
    if constexpr (RESIDUAL) add_block(residuals.old + block.offset, block.len, v);
    packed += block.packed_offset;
    if (block.exact()) {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (held(i) < block.len) store_word(packed + held(i) * sizeof(Word), word_of(v[i]));
            v[i] = 0;
        }
    } else {
        const Signs signs = signs_of(mixed_seed, block.index);
        float work[HELD];
        UNROLL for (int i = 0; i < HELD; i++) work[i] = v[i];
        const Packed codes = encode(work, block.bits, signs, tile);
        store_packed(codes, block.bits, packed, tile);
        if constexpr (RESIDUAL) {
            decode(codes, block.bits, signs, tile, work);
            UNROLL for (int i = 0; i < HELD; i++) v[i] = finite_or_zero(v[i] - work[i]);
        }
    }
    if constexpr (RESIDUAL) store_block(residuals.next + block.offset, block.len, v);
}

#define BLOCK_KERNEL extern "C" __global__ void __launch_bounds__(WARPS * WARP)
// For kernels that hold two blocks at once. Left alone, the assembler spills to gain occupancy.
#define WIDE_BLOCK_KERNEL extern "C" __global__ void __launch_bounds__(WARPS * WARP, 16 / sizeof(Wide))
