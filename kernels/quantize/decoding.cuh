// Rotates a block's codes back: on tensor cores, in f32, or for 8 bits with one round of each. Levels and
// all their sums are whole numbers, so the three ways give the same bits.
#pragma once
#include "tensor_cores.cuh"
#include "wide_round.cuh"

// Fills `v` with half of each code's level, over 1,024. A code's bits, read as an f16, count units of 2^-24.
INLINE void unpack(const Packed& packed, u32 bits, Pair (&v)[PAIRS]) {
    // As f16 values, 0xf000 is -2^13, 0x7400 is 2^14 and 0x6400 is 2^10.
    const Pair tops = ((1 << bits) - 1) * BOTH, lowest = multiply_add(tops, 0xf000 * BOTH, 0);
    if (bits == 4) {
        UNROLL for (int p = 0; p < PAIRS; p++) {
            const int line = p / 2, k = p % 2 * 2;
            const u32 codes = __byte_perm(packed.low[k], packed.low[k + 1], line < 4 ? 0x5410 : 0x7632) >> line / 2 % 2 * 8;
            v[p] = multiply_add(codes & 15 * BOTH << line % 2 * 4, (line % 2 ? 0x6400 : 0x7400) * BOTH, lowest);
        }
    } else {
        UNROLL for (int p = 0; p < PAIRS; p++) {
            const int line = p / 2, k = p % 2 * 2;
            const u32* words = (line < 4 ? packed.low : packed.high) + k;
            const u32 skipped = line / 2 % 2 * 2 * bits;
            const u32 codes = __byte_perm(words[0] >> skipped, words[1] >> skipped, 0x5410);
            v[p] = multiply_add(codes >> line % 2 * bits & tops, 0x7400 * BOTH, lowest);
        }
    }
}

// Whether all of a round's results are below 2, where an f16 holds them exactly. With 6-bit codes, 2 is over
// six times their RMS, so this nearly always holds.
INLINE bool are_exact(const Pair (&v)[PAIRS]) {
    Pair any = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) any |= v[p];
    return in_all_lanes((any & 0x4000 * BOTH) == 0);
}

// The second round, whose sums outgrow f16. Its first product is made in f32, and cut into two planes that
// f16 holds. The results are 2^-15 of those of `one_round`.
INLINE void last_round(const Pair (&pairs)[PAIRS], const Hadamard& ones, float (&v)[HELD]) {
    // Adding BASE splits a sum, in integer units, across the float's bytes. Byte 0 is then the sum's low byte.
    // Bytes 1 and 2 form an f16 from 2^-6 up, whose last place is worth 256 units. BASE's second term keeps a
    // negative sum from changing that f16's exponent.
    constexpr float BASE = 0x1.48p13f + 0x1p6f;
    Sums<float> first[8], second[8];
    first_product(pairs, ones, {BASE, BASE, BASE, BASE}, first);
    Sums<Pair> planes[2][8];
    UNROLL for (int p = 0; p < PAIRS; p++) {
        const u32 a = __float_as_uint(first[p / 2].at[p % 2 * 2]), b = __float_as_uint(first[p / 2].at[p % 2 * 2 + 1]);
        // Selector b fills a byte with the sign of `a`, which is 0.
        asm("prmt.b32 %0, %1, %2, 0xb4b0;" : "=r"(planes[0][p / 2].at[p % 2]) : "r"(a), "r"(b));
        planes[1][p / 2].at[p % 2] = __byte_perm(a, b, 0x6521);
    }
    second_product(planes, ones, second);
    UNROLL for (int i = 0; i < HELD; i++) v[i] = second[i / 4].at[i % 4];
    // BASE left an offset in all 32 terms of each sum. The transform gathers that offset in its first result.
    const float excess = lane() % 4 == 0 ? 32 * (0x1p-6f + 0x1p-8f) : 0;
    UNROLL for (int p = 0; p < 4; p++) v[2 * p] -= excess;
}

// Decodes a block into `v`, without its scale. Returns a power of two by which `v` must also be multiplied.
INLINE float rotate_back(const Packed& packed, u32 bits, u64 key, float (&v)[HELD], Tile& tile) {
    float unit = 1;
    if (is_ampere() && in_all_lanes(bits < 8 && fabsf(packed.scale) < 0x1p100f)) {
        const Hadamard ones = hadamard_of(ONES);
        Pair pairs[PAIRS];
        unpack(packed, bits, pairs);
        one_round(pairs, ones);
        if (are_exact(pairs)) {
            flip_second(pairs, key);
            last_round(pairs, ones, v);
            unit = 0x1p15f;
        }
    }
    if (unit == 1) {
        if (is_ampere() && bits == 8) {
            unpack_and_turn(packed, v);
        } else {
            unpack(packed, bits, v);
            one_round(v, tile);
        }
        flip(v, second_signs(key, lane()));
        one_round(v, tile);
    }
    flip(v, first_signs(key));
    return unit;
}
