// What the rotated codecs' encoder and decoder share: the random signs, the rotation in f32 (which needs
// no tensor cores), and the layout of the codes. One warp holds a block of 1,024 values in its registers.
//
// Register 4 * line + k of a lane holds value 128 * line + 4 * lane + k: index bits 0, 1, 7, 8 and 9
// pick the register. After a transpose, bits 2 to 6 do.
#pragma once
#include "common.cuh"

constexpr u32 BLOCK = 1024, LINE = 128, LINES = 8, HELD = BLOCK / WARP;
// Must match `WARPS` in src/gpu/call.rs.
constexpr u32 WARPS = 4;

// A warp's shared memory. The padding keeps both sides of a transpose free of bank conflicts.
struct alignas(16) Tile { float at[WARP][HELD + 4]; };

// Register `i` holds value `lane_start() + held(i)` of the block. The two terms are kept apart because
// `held(i)` is a constant, which fits in an instruction. Their sum would take a register for each `i`.
INLINE int lane_start() { return 4 * lane(); }
INLINE constexpr int held(int i) { return i / 4 * LINE + i % 4; }

// Whether register `i` holds one of the block's first `count` values.
INLINE bool is_among(u32 count, int i) { return held(i) < int(count) - lane_start(); }

// These return their argument, which must be equal in all lanes. They prove that to the compiler, which
// would otherwise emit a second copy of the following code for a divergent warp.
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

INLINE u64 key_of(u64 mixed_seed, u64 block) { return mix64(mixed_seed + (block + 1) * 0x9e3779b97f4a7c15); }

// Each returns 32 of a block's random signs. Word number `lane()` has one bit for each of this lane's
// registers: of the block as it was loaded for the first round, and of the transposed block for the second.
INLINE u32 first_signs(u64 key) { return mix32(u32(key) + lane() * 0x9e3779b9); }
INLINE u32 second_signs(u64 key, u32 word) { return mix32(u32(key >> 32) + word * 0x9e3779b9); }

INLINE void flip(float (&v)[HELD], u32 signs) {
    // One instruction can move bits 1 to 6, or bits 8 to 14, into predicates. Any other bit takes an
    // instruction of its own. So `signs` is rotated to bring 13 bits at a time into those places.
    UNROLL for (int first = 0; first < HELD; first += 13) {
        const u32 low = __funnelshift_r(signs, signs, first + 31), high = __funnelshift_r(signs, signs, first + 30);
        UNROLL for (int i = first; i < first + 13 && i < HELD; i++) {
            // This multiplies by -1. The compiler would emit a selection, which runs on other execution units.
            asm("{ .reg .pred set; setp.ne.u32 set, %1, 0; @set mul.rn.f32 %0, %0, 0fBF800000; }"
                : "+f"(v[i]) : "r"(i - first < 6 ? low & 2u << (i - first) : high & 4u << (i - first)));
        }
    }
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
    if (is_ampere()) {
        // One instruction reads four rows, each as a matrix of eight lines of 16 bytes.
        const u32 line = __cvta_generic_to_shared(&tile.at[lane() / 8][lane() % 8 * 4]);
        UNROLL for (int i = 0; i < HELD; i += 4) {
            asm volatile(ON_AMPERE "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];\n"
                         : "=f"(v[i]), "=f"(v[i + 1]), "=f"(v[i + 2]), "=f"(v[i + 3])
                         : "r"(line + i * u32(sizeof(tile.at[0]))) : "memory");
        }
    } else {
        UNROLL for (int i = 0; i < HELD; i++) v[i] = tile.at[i][lane()];
    }
    __syncwarp();
}

// The Hadamard transform of the whole block, which it leaves transposed.
INLINE void one_round(float (&v)[HELD], Tile& tile) {
    hadamard32(v);
    transpose(v, tile);
    hadamard32(v);
}

// Gives every lane the sum over the warp.
INLINE float across_lanes(float sum) {
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    return sum;
}

// A lane's share of a packed block: the codes of its 4 columns. `low` has them from line 0 on, as far
// as they fit, and `high` has those of lines 4 to 7.
struct Packed {
    float scale;
    u32 low[4], high[4];
};

INLINE u32 packed_bytes(u32 bits) { return 4 + BLOCK / 8 * bits; }

// Fills `v` with each code's level, `2 * code - top`, divided by 1,024.
INLINE void unpack(const Packed& packed, u32 bits, float (&v)[HELD]) {
    // A code's bits go straight into a float's mantissa, under an exponent that makes its lowest bit worth
    // 2 / 1,024. Shifting the code up by one first lets a single subtraction centre it, half step included.
    const u32 top = (1 << bits) - 1;
    UNROLL for (int line = 0; line < LINES; line++) {
        const u32 place = 1 + line % 2 * bits, base = (127 + 14 - place) << 23;
        const float centre = __uint_as_float(base | top << (place - 1));
        UNROLL for (int k = 0; k < 4; k++) {
            const u32 word = (line < 4 ? packed.low : packed.high)[k];
            const u32 pair = line % 4 < 2 ? word << 1 : word >> (2 * bits - 1);
            u32 level;
            asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(level) : "r"(pair), "r"(top << place), "r"(base));
            v[4 * line + k] = __uint_as_float(level) - centre;
        }
    }
}

// Calls `work` with `bits` as a constant. That compiles `work` once for each width, so it is kept to the few
// instructions that move a block's planes. The host lets no other width through.
template <class Work> INLINE void with_each_width(u32 bits, Work work) {
    if (bits < 4) {
        if (bits == 2) work(2);
        else if (bits == 1) work(1);
        else work(3);
    } else if (bits == 4) work(4);
    else if (bits == 8) work(8);
    else if (bits == 5) work(5);
    else work(6);
}

// Bytes that a column has in a block's first plane, as in `Width::plane_bytes`. The second has the rest.
INLINE u32 low_plane_bytes(u32 bits) { return bits >= 4 ? 4 : bits >= 2 ? 2 : 1; }

// A cell is one column's bytes in one plane. This writes the low `bytes` of each of this lane's four cells.
INLINE void write_plane(const u32 (&cell)[4], u32 bytes, u32* plane) {
    if (bytes == 4) {
        reinterpret_cast<uint4*>(plane)[lane()] = {cell[0], cell[1], cell[2], cell[3]};
    } else if (bytes == 2) {
        const uint2 pairs = {__byte_perm(cell[0], cell[1], 0x5410), __byte_perm(cell[2], cell[3], 0x5410)};
        reinterpret_cast<uint2*>(plane)[lane()] = pairs;
    } else if (bytes == 1) {
        plane[lane()] = __byte_perm(__byte_perm(cell[0], cell[1], 0x40), __byte_perm(cell[2], cell[3], 0x40), 0x5410);
    }
}

INLINE void store_packed(const Packed& packed, u32 bits, u8* block, Tile& tile) {
    u32* words = reinterpret_cast<u32*>(block) + 1;
    if (lane() == 0) words[-1] = __float_as_uint(packed.scale);
    const u32 low_bytes = low_plane_bytes(bits);
    if (bits == 1) return write_plane(packed.low, 1, words);
    // A block is aligned to 4 bytes only, so its words are regrouped to make each store contiguous.
    u32* staged = reinterpret_cast<u32*>(&tile);
    write_plane(packed.low, low_bytes, staged);
    if (bits > low_bytes) {
        u32 cell[4];
        UNROLL for (int k = 0; k < 4; k++) cell[k] = packed.high[k] >> (8 * low_bytes - 4 * bits);
        write_plane(cell, bits - low_bytes, staged + low_bytes * WARP);
    }
    __syncwarp();
    words += lane(), staged += lane();
    UNROLL for (int i = 0; i < 8; i++) {
        if (i < bits) words[i * WARP] = staged[i * WARP];
    }
    __syncwarp();
}

// Starts to load the words of a plane that hold this lane's cells.
INLINE void load_plane(const u32* plane, u32 bytes, u32 (&words)[4]) {
    plane += bytes * lane();
    UNROLL for (int k = 0; k < 4; k++) words[k] = k < bytes ? __ldg(plane + k) : 0;
}

// Gives each cell a word of its own.
INLINE void spread_cells(u32 (&words)[4], u32 bytes) {
    if (bytes == 2) {
        UNROLL for (int k = 3; k >= 0; k--) words[k] = __byte_perm(words[k / 2], 0, k % 2 ? 0x4432 : 0x4410);
    } else if (bytes == 1) {
        UNROLL for (int k = 3; k >= 0; k--) words[k] = __byte_perm(words[0], 0, 0x4440 + k);
    }
}

INLINE Packed load_packed(const u8* block, u32 bits) {
    const u32* words = reinterpret_cast<const u32*>(block) + 1;
    const u32 low_bytes = low_plane_bytes(bits), high_bytes = bits - low_bytes;
    Packed packed = {__uint_as_float(__ldg(words - 1))};
    // Both planes' loads start before either is used, so that the warp waits for memory only once.
    load_plane(words, low_bytes, packed.low);
    load_plane(words + low_bytes * WARP, high_bytes, packed.high);
    spread_cells(packed.low, low_bytes);
    spread_cells(packed.high, high_bytes);
    UNROLL for (int k = 0; k < 4; k++) {
        packed.high[k] = packed.high[k] << (8 * low_bytes - 4 * bits) | __funnelshift_rc(packed.low[k], 0, 4 * bits);
    }
    return packed;
}
