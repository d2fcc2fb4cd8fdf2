// The first round of decoding on tensor cores, for codes of 8 bits. Its results are exact in f32,
// and lie where `one_round` leaves them.
#pragma once
#include "tensor_cores.cuh"

// Each lane's pairs of the Hadamard matrix: four tiles for the first product, where it is A, and four
// for the second, where it is B. Rows and columns are in the order that leaves each result where a
// transpose would.
struct WideTiles {
    alignas(16) Pair tiles[8][WARP][4] = {};

    __device__ constexpr WideTiles() {
        for (u32 index = 0; index < 8 * WARP * 4; index++) {
            const u32 tile = index / (WARP * 4), lane = index / 4 % WARP, i = index % 4;
            const u32 step = tile / 2 % 2, half = tile % 2;
            // Each of these bits of the lane's index negates both entries of the pair. Bit 4 or bit 2 negates the second.
            const u32 both = tile < 4 ? step << 3 | i / 2 << 2 | half << 1 | i % 2 : step << 4 | i % 2 << 3 | half << 1 | i / 2;
            Pair pair = lane & (tile < 4 ? 16 : 4) ? 0xbc003c00 : 0x3c003c00;
            for (u32 bits = lane & both; bits != 0; bits &= bits - 1) pair ^= 0x80008000;
            tiles[tile][lane][i] = pair;
        }
    }
};
__device__ constexpr WideTiles WIDE_TILES;

// The levels over 1,024 of column `k`, in lines `line` and `line + 4`.
INLINE Pair levels_of(const Packed& packed, int k, int line) {
    constexpr u32 TOPS = 255 * BOTH;
    const u32 codes = __byte_perm(packed.low[k], packed.high[k], line < 2 ? 0x5410 : 0x7632);
    // Read as f16, a code counts units of 2^-24. The constants are 2^15 and -2^14.
    return multiply_add(codes >> line % 2 * 8 & TOPS, 0x78007800, multiply_add(TOPS, 0xf400f400, 0));
}

// Adds the second product, which is over the four columns and the lane's high three bits.
INLINE void add_second_product(const Pair (&first)[2][4][2], float (&v)[HELD]) {
    UNROLL for (int tile = 0; tile < 4; tile++) {
        Pair b[4];
        load_words(WIDE_TILES.tiles[4 + tile][lane()], b);
        UNROLL for (int i = 0; i < 4; i++) {
            const auto* columns = first[i % 2] + tile / 2 * 2;
            const Pair a[4] = {columns[0][0], columns[0][1], columns[1][0], columns[1][1]};
            float* sums = v + 16 * (tile % 2) + 8 * (i / 2) + 2 * (i % 2);
            add_product(sums[0], sums[4], sums[1], sums[5], a, b[i / 2 * 2], b[i / 2 * 2 + 1]);
        }
    }
}

// Has the result of `unpack` followed by `one_round`. The first product is over the lines and the lane's low two bits.
// It is made in two halves, since an f16 holds the sum of only 16 levels of 8 bits exactly.
INLINE void unpack_and_turn(const Packed& packed, float (&v)[HELD]) {
    UNROLL for (int i = 0; i < HELD; i++) v[i] = 0;
    UNROLL for (int step = 0; step < 2; step++) {
        Pair first[2][4][2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            Pair a[4];
            load_words(WIDE_TILES.tiles[2 * step + half][lane()], a);
            UNROLL for (int k = 0; k < 4; k++) {
                add_product(first[half][k], a, levels_of(packed, k, 2 * step), levels_of(packed, k, 2 * step + 1));
            }
        }
        add_second_product(first, v);
    }
}
