// The rotated codecs, with a block of 1,024 values in the registers of one warp. It follows
// src/reference/rot.rs operation for operation, so both give the same bytes.
//
// Register 4 * row + k of a lane holds value 128 * row + 4 * lane + k: index bits 0, 1, 7, 8 and 9
// pick the register. After a transpose, bits 2 to 6 do.
#pragma once
#include "common.cuh"

constexpr u32 BLOCK = 1024, ROW = 128, ROWS = 8, HELD = BLOCK / WARP;
// Must match `WARPS` in src/gpu/blocks.rs.
constexpr u32 WARPS = 4;

// A warp's shared memory. The padding keeps both sides of a transpose free of bank conflicts.
struct alignas(16) Tile { float at[WARP][HELD + 4]; };

INLINE u32 lane() { return threadIdx.x % WARP; }

// For what is the same in every lane. Unless the compiler is shown that, it adds a second copy of
// all that follows for a divergent warp.
INLINE bool in_all_lanes(bool same) { return __all_sync(ALL_LANES, same); }
INLINE u32 uniform(u32 same) { return __shfl_sync(ALL_LANES, same, 0); }

INLINE u64 mix64(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE u32 mix32(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// One bit for each register of this lane, in each round.
struct Signs { u32 first, second; };

INLINE Signs signs_of(u64 mixed_seed, u64 block) {
    const u64 key = mix64(mixed_seed + (block + 1) * 0x9e3779b97f4a7c15);
    const u32 word = lane() * 0x9e3779b9;
    return {mix32(u32(key) + word), mix32(u32(key >> 32) + word)};
}

INLINE void flip(float (&v)[HELD], u32 signs) {
    // One instruction moves a byte to predicates, but the assembler uses it on the low two only.
    u32 halves[2] = {signs};
    asm("prmt.b32 %0, %1, 0, 0x4432;" : "=r"(halves[1]) : "r"(signs));
    UNROLL for (int i = 0; i < HELD; i++) v[i] = halves[i / 16] & 1u << i % 16 ? -v[i] : v[i];
}

INLINE void hadamard32(float (&v)[HELD]) {
    UNROLL for (int distance = 1; distance < HELD; distance *= 2) {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (i & distance) continue;
            const float a = v[i], b = v[i + distance];
            v[i] = a + b;
            v[i + distance] = a - b;
        }
    }
}

INLINE void transpose(float (&v)[HELD], Tile& tile) {
    UNROLL for (int i = 0; i < HELD; i += 4) {
        *reinterpret_cast<float4*>(&tile.at[lane()][i]) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    }
    __syncwarp();
    UNROLL for (int i = 0; i < HELD; i++) v[i] = tile.at[i][lane()];
    __syncwarp();
}

// Transform, signs, transform. This is its own inverse, up to a factor of 2^20.
INLINE void two_rounds(float (&v)[HELD], u32 signs, Tile& tile) {
    hadamard32(v);
    transpose(v, tile);
    hadamard32(v);
    flip(v, signs);
    hadamard32(v);
    transpose(v, tile);
    hadamard32(v);
}

INLINE float total(const float (&sums)[4]) {
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    return sum;
}

INLINE float sum_of_squares(const float (&v)[HELD]) {
    float sums[4] = {};
    UNROLL for (int i = 0; i < HELD; i++) sums[i % 4] = fmaf(v[i], v[i], sums[i % 4]);
    return total(sums);
}

// A lane's share of a packed block: the codes of its 4 columns, for rows 0 to 3 and 4 to 7.
struct Packed {
    float scale;
    u32 low[4], high[4];
};

INLINE u32 packed_bytes(u32 bits) { return 4 + BLOCK / 8 * bits; }

// Overwrites `v`.
INLINE Packed encode(float (&v)[HELD], u32 bits, Signs signs, Tile& tile) {
    float squares = sum_of_squares(v), restore = 1;
    if (in_all_lanes(squares < 0x1p-60f || squares > 0x1p60f)) {
        const float prescale = squares < 1 ? 0x1p90f : 0x1p-80f;
        restore = squares < 1 ? 0x1p-90f : 0x1p80f;
        UNROLL for (int i = 0; i < HELD; i++) v[i] *= prescale;
        squares = sum_of_squares(v);
    }
    if (in_all_lanes(squares == 0 || !finite(squares))) return {squares == 0 ? 0 : __uint_as_float(0x7fc00000)};

    const float top = (1 << bits) - 1, whole = 0x1p23f;
    const float step = bits == 1 ? 1.0f : bits == 2 ? 0.9957f : bits == 4 ? 0.3352f : 0.0308f;
    const float gain = 1.0f / (32.0f * step * top * sqrtf(squares));
    flip(v, signs.first);
    two_rounds(v, signs.second, tile);

    // A code is added to its word with the bits of `whole` above it, which are taken out first.
    const u32 place[4] = {1, 1u << bits, 1u << 2 * bits, 1u << 3 * bits};
    const u32 excess = __float_as_uint(whole) * (place[0] + place[1] + place[2] + place[3]);
    Packed packed;
    float dots[4] = {};
    UNROLL for (int k = 0; k < 4; k++) {
        packed.low[k] = packed.high[k] = -excess;
        UNROLL for (int row = 0; row < ROWS; row++) {
            const float y = v[4 * row + k];
            const float rounded = fmaf(__saturatef(fmaf(y, gain, 0.5f)), top, whole);
            dots[k] = fmaf(y, (rounded - whole) - 0.5f * top, dots[k]);
            // One multiply-add, which the compiler would otherwise turn into a shift and an add.
            u32& word = (row < 4 ? packed.low : packed.high)[k];
            asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(word) : "r"(__float_as_uint(rounded)), "r"(place[row % 4]));
        }
    }
    packed.scale = fminf(squares / total(dots) * 512.0f * restore, 3.40282347e38f);
    return packed;
}

INLINE void decode(const Packed& packed, u32 bits, Signs signs, Tile& tile, float (&v)[HELD]) {
    // A code is read where it lies, into a float whose exponent makes that bit worth 2 / 1,024.
    // It is moved up one place first, so that half a step can be subtracted in the same addition.
    const u32 top = (1 << bits) - 1;
    UNROLL for (int row = 0; row < ROWS; row++) {
        const u32 place = 1 + row % 2 * bits, base = (127 + 14 - place) << 23;
        const float centre = __uint_as_float(base | top << (place - 1));
        UNROLL for (int k = 0; k < 4; k++) {
            const u32 word = (row < 4 ? packed.low : packed.high)[k];
            const u32 pair = row % 4 < 2 ? word << 1 : word >> (2 * bits - 1);
            v[4 * row + k] = __uint_as_float((pair & top << place) | base) - centre;
        }
    }
    two_rounds(v, signs.second, tile);
    flip(v, signs.first);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = fmaf(v[i], packed.scale, 0.0f);
    if (fabsf(packed.scale) > 0x1p114f && finite(packed.scale)) {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = fminf(fmaxf(v[i], -3.40282347e38f), 3.40282347e38f);
    }
}

INLINE void store_packed(const Packed& packed, u32 bits, u8* block, Tile& tile) {
    u32* words = reinterpret_cast<u32*>(block) + 1;
    if (lane() == 0) words[-1] = __float_as_uint(packed.scale);
    u32 cell[4];
    UNROLL for (int k = 0; k < 4; k++) cell[k] = packed.low[k] | (bits < 8 ? packed.high[k] << 4 * bits : 0);
    if (bits == 1) {
        words[lane()] = cell[0] | cell[1] << 8 | cell[2] << 16 | cell[3] << 24;
        return;
    }
    // A block is aligned to 4 bytes only, so its words are regrouped to make each store contiguous.
    u32* staged = reinterpret_cast<u32*>(&tile);
    if (bits == 2) {
        reinterpret_cast<uint2*>(staged)[lane()] = {cell[0] | cell[1] << 16, cell[2] | cell[3] << 16};
    } else {
        reinterpret_cast<uint4*>(staged)[lane()] = {cell[0], cell[1], cell[2], cell[3]};
    }
    if (bits == 8) {
        const u32* high = packed.high;
        reinterpret_cast<uint4*>(staged)[WARP + lane()] = {high[0], high[1], high[2], high[3]};
    }
    __syncwarp();
    UNROLL for (int i = 0; i < 8; i++) {
        if (i < bits) words[i * WARP + lane()] = staged[i * WARP + lane()];
    }
    __syncwarp();
}

INLINE Packed load_packed(const u8* block, u32 bits) {
    const u32* words = reinterpret_cast<const u32*>(block) + 1;
    Packed packed = {__uint_as_float(__ldg(words - 1))};
    if (bits == 1) {
        const u32 word = __ldg(words + lane());
        UNROLL for (int k = 0; k < 4; k++) packed.low[k] = word >> 8 * k;
    } else if (bits == 2) {
        UNROLL for (int k = 0; k < 4; k++) packed.low[k] = __ldg(words + 2 * lane() + k / 2) >> k % 2 * 16;
    } else {
        UNROLL for (int k = 0; k < 4; k++) packed.low[k] = __ldg(words + 4 * lane() + k);
    }
    UNROLL for (int k = 0; k < 4; k++) {
        packed.high[k] = bits == 8 ? __ldg(words + ROW + 4 * lane() + k) : packed.low[k] >> 4 * bits;
    }
    return packed;
}
