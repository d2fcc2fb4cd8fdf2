// The first half of a block's decoding, as two products with a Hadamard matrix of 32 x 32 on tensor
// cores (after HadaCore; Agarwal and others, 2024). Levels are whole numbers, and so are all their sums,
// so every bit is that of the butterflies. The second half's sums outgrow f16, and stay with those.
#pragma once
#include "rot.cuh"

// Two f16 values. The instruction is `mma.m16n8k16`, whose lane 4 * g + t holds pairs of neighbours:
// in rows g and g + 8 of A and of the result, and in column g of B.
using Pair = u32;

INLINE Pair multiply_add(Pair a, Pair b, Pair c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE void add_product(Pair (&sum)[2], const Pair (&a)[4], Pair b0, Pair b1) {
    asm(ON_AMPERE "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};\n"
        : "+r"(sum[0]), "+r"(sum[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE void add_product(float& c0, float& c1, float& c2, float& c3, const Pair (&a)[4], Pair b0, Pair b1) {
    asm(ON_AMPERE "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\n"
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Each lane's pairs of the Hadamard matrix: four tiles for the first product, where it is A, and four
// for the second, where it is B. Rows and columns are in the order that leaves each result where a
// transpose would.
struct Hadamard {
    alignas(16) Pair tiles[8][WARP][4] = {};

    __device__ constexpr Hadamard() {
        for (u32 index = 0; index < 8 * WARP * 4; index++) {
            const u32 tile = index / (WARP * 4), lane = index / 4 % WARP, i = index % 4;
            const u32 step = tile / 2 % 2, half = tile % 2;
            // These bits of the lane change the sign of both entries, and one more that of the second.
            const u32 both = tile < 4 ? step << 3 | i / 2 << 2 | half << 1 | i % 2 : step << 4 | i % 2 << 3 | half << 1 | i / 2;
            Pair pair = lane & (tile < 4 ? 16 : 4) ? 0xbc003c00 : 0x3c003c00;
            for (u32 bits = lane & both; bits != 0; bits &= bits - 1) pair ^= 0x80008000;
            tiles[tile][lane][i] = pair;
        }
    }
};
__device__ constexpr Hadamard HADAMARD;

// The load is volatile, or the compiler would keep all tiles in registers along a run of blocks.
INLINE void load_tile(int tile, Pair (&pairs)[4]) {
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "l"(__cvta_generic_to_global(HADAMARD.tiles[0][lane()]) + tile * sizeof(HADAMARD.tiles[0])));
}

// The levels over 1,024 of column `k`, in lines `line` and `line + 4`.
INLINE Pair levels_of(const Packed& packed, u32 bits, int k, int line) {
    const u32 tops = ((1 << bits) - 1) * 0x10001, skipped = line / 2 * 2 * bits;
    const u32 codes = bits == 4 ? packed.low[k] >> skipped : __byte_perm(packed.low[k] >> skipped, packed.high[k] >> skipped, 0x5410);
    // Read as f16, a code counts units of 2^-24. The constants are 2^15 and -2^14.
    return multiply_add(codes >> line % 2 * bits & tops, 0x78007800, multiply_add(tops, 0xf400f400, 0));
}

// Adds the second product, which is over the four columns and the lane's high three bits.
INLINE void add_second_product(const Pair (&first)[2][4][2], float (&v)[HELD]) {
    UNROLL for (int tile = 0; tile < 4; tile++) {
        Pair b[4];
        load_tile(4 + tile, b);
        UNROLL for (int i = 0; i < 4; i++) {
            const auto* columns = first[i % 2] + tile / 2 * 2;
            const Pair a[4] = {columns[0][0], columns[0][1], columns[1][0], columns[1][1]};
            float* sums = v + 16 * (tile % 2) + 8 * (i / 2) + 2 * (i % 2);
            add_product(sums[0], sums[4], sums[1], sums[5], a, b[i / 2 * 2], b[i / 2 * 2 + 1]);
        }
    }
}

// Gives what `unpack` and `one_round` give. The first product is over the lines and the lane's low two bits.
// An f16 holds the sum of 32 levels of 6 bits exactly, but of only 16 levels of 8 bits. IN_HALVES is for those.
template <bool IN_HALVES> INLINE void unpack_and_turn(const Packed& packed, u32 bits, float (&v)[HELD]) {
    Pair first[2][4][2] = {};
    UNROLL for (int i = 0; i < HELD; i++) v[i] = 0;
    UNROLL for (int step = 0; step < 2; step++) {
        UNROLL for (int half = 0; half < 2; half++) {
            Pair a[4];
            load_tile(2 * step + half, a);
            UNROLL for (int k = 0; k < 4; k++) {
                add_product(first[half][k], a, levels_of(packed, bits, k, 2 * step), levels_of(packed, bits, k, 2 * step + 1));
            }
        }
        if (step == 1 || IN_HALVES) {
            add_second_product(first, v);
            UNROLL for (int i = 0; i < 16; i++) first[i / 8][i / 2 % 4][i % 2] = 0;
        }
    }
}

// A block is decoded by these two, in turn. Only the first depends on the width.
INLINE void begin_decoding(const Packed& packed, u32 bits, float (&v)[HELD]) {
    if (!is_ampere()) unpack(packed, bits, v);
    else if (bits == 8) unpack_and_turn<true>(packed, 8, v);
    else unpack_and_turn<false>(packed, bits, v);
}

// The values then still lack their scale.
INLINE void finish_decoding(float (&v)[HELD], Signs signs, Tile& tile) {
    if (!is_ampere()) one_round(v, tile);
    flip(v, signs.second);
    one_round(v, tile);
    flip(v, signs.first);
}
