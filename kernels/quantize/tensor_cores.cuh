// A round of the rotation as two products with a Hadamard matrix of 32 x 32, on the tensor cores of compute
// capability 8.0 and later (after HadaCore; Agarwal and others, 2024).
//
// The instruction `mma.m16n8k16` multiplies matrices A and B. Lane 4 * g + t holds pairs of neighbouring
// entries: from rows g and g + 8 of A and of the result, and from column g of B. The block is B in a round's
// first product, and A in its second. Each result then lies in the registers where the next product needs
// its operand, so a round uses no shared memory.
//
// Pair p of a lane starts as its registers 2 * p and 2 * p + 1. A round leaves p's bits of a value's index
// alone, and swaps the three bits that pick g with the three that pick t and the half of the pair.
#pragma once
#include "rot.cuh"

// Two f16 values.
using Pair = u32;
constexpr int PAIRS = HELD / 2;
constexpr Pair BOTH = 0x10001, BOTH_SIGNS = 0x8000 * BOTH;

INLINE Pair pair_of(float low, float high) {
    Pair pair;
    asm(ON_AMPERE "cvt.rn.f16x2.f32 %0, %1, %2;\n" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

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

INLINE void add_product(float (&sum)[4], const Pair (&a)[4], Pair b0, Pair b1) {
    add_product(sum[0], sum[1], sum[2], sum[3], a, b0, b1);
}

// The load is volatile, or the compiler would keep these constants in registers for a whole run of blocks.
INLINE void load_words(const u32 (&from)[4], u32 (&words)[4]) {
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(__cvta_generic_to_global(from)));
}

// A lane's share of the Hadamard matrix of 16 x 16, and of its negative. As B, each has two tiles of 8 columns.
struct Hadamard { Pair plus[4], minus[4]; };

enum Entries { QUARTERS, ONES };

// Each lane's constants, in a table. If a lane computed them, the assembler would copy them into place for every product.
struct LaneTable {
    alignas(16) u32 hadamard[2][2][WARP][4] = {}, exchanges[2][WARP][4] = {};

    __device__ constexpr LaneTable() {
        for (u32 lane = 0; lane < WARP; lane++) {
            const u32 odd = (lane >> 3 & lane ^ lane >> 4 & lane >> 1) & 1, signs = odd << 15 | (odd ^ lane >> 2 & 1) << 31;
            for (u32 i = 0; i < 16; i++) {
                const u32 magnitude = i / 8 == QUARTERS ? 0x3400 : 0x3c00;
                hadamard[i / 8][i / 4 % 2][lane][i % 4] = magnitude * BOTH ^ signs ^ (i / 4 % 2 != (i % 4 == 3)) * BOTH_SIGNS;
            }
            // For `flip_second`: the byte selectors of its first two exchanges, then a rotation and a mask for each of the others.
            exchanges[0][lane][0] = lane & 1 ? 0x3715 : 0x6240;
            exchanges[0][lane][1] = lane & 2 ? 0x3276 : 0x5410;
            exchanges[1][lane][0] = lane & 8 ? 1 : 31;
            exchanges[1][lane][1] = lane & 8 ? 0x55555555 : 0xaaaaaaaa;
            exchanges[1][lane][2] = lane & 16 ? 2 : 30;
            exchanges[1][lane][3] = lane & 16 ? 0x33333333 : 0xcccccccc;
        }
    }
};
__device__ constexpr LaneTable LANE_TABLE;

INLINE Hadamard hadamard_of(Entries entries) {
    Hadamard matrix;
    load_words(LANE_TABLE.hadamard[entries][0][lane()], matrix.plus);
    load_words(LANE_TABLE.hadamard[entries][1][lane()], matrix.minus);
    return matrix;
}

// A tile of 16 x 8 results: two pairs, or four floats.
template <class T> struct Sums { T at[4]; };
template <> struct Sums<Pair> { Pair at[2]; };

// The first product, over eight pairs of tiles. The matrix of 32 x 32 is [[H, H], [H, -H]], so both tiles
// of a pair start from the same product. Tile 4 * u + j holds half u of the results from pairs 4 * j on.
template <class T> INLINE void first_product(const Pair (&v)[PAIRS], const Hadamard& h, Sums<T> start, Sums<T> (&tiles)[8]) {
    UNROLL for (int j = 0; j < 4; j++) {
        Sums<T> shared = start;
        add_product(shared.at, h.plus, v[4 * j], v[4 * j + 1]);
        tiles[j] = tiles[4 + j] = shared;
        add_product(tiles[j].at, h.plus, v[4 * j + 2], v[4 * j + 3]);
        add_product(tiles[4 + j].at, h.minus, v[4 * j + 2], v[4 * j + 3]);
    }
}

// The second product. The block may come split into several planes, whose products are summed. Tile i of the
// result holds pairs 2 * i and 2 * i + 1.
template <int PLANES, class T>
INLINE void second_product(const Sums<Pair> (&planes)[PLANES][8], const Hadamard& h, Sums<T> (&tiles)[8]) {
    const auto add = [&](Sums<T>& sum, int first, bool negated, int tile) {
        UNROLL for (int plane = 0; plane < PLANES; plane++) {
            const Sums<Pair>* from = planes[plane] + first;
            const Pair a[4] = {from[0].at[0], from[0].at[1], from[1].at[0], from[1].at[1]};
            const Pair* b = (negated ? h.minus : h.plus) + 2 * tile;
            add_product(sum.at, a, b[0], b[1]);
        }
    };
    UNROLL for (int i = 0; i < 4; i++) {
        Sums<T> shared = {};
        add(shared, i % 2 * 4, false, i / 2);
        tiles[i] = tiles[4 + i] = shared;
        add(tiles[i], i % 2 * 4 + 2, false, i / 2);
        add(tiles[4 + i], i % 2 * 4 + 2, true, i / 2);
    }
}

INLINE void one_round(Pair (&v)[PAIRS], const Hadamard& h) {
    Sums<Pair> first[1][8], second[8];
    first_product(v, h, {}, first[0]);
    second_product(first, h, second);
    UNROLL for (int p = 0; p < PAIRS; p++) v[p] = second[p / 2].at[p % 2];
}

// Negates the low half of pair p by bit `bit_of(p)` of `signs`, and its high half by the bit `apart` above that.
template <class BitOf> INLINE void flip(Pair (&v)[PAIRS], u32 signs, int apart, BitOf bit_of) {
    const u32 spread[2] = {__byte_perm(signs, signs >> apart, 0x5410), __byte_perm(signs, signs >> apart, 0x7632)};
    UNROLL for (int p = 0; p < PAIRS; p++) v[p] ^= spread[bit_of(p) / 16] << (15 - bit_of(p) % 16) & BOTH_SIGNS;
}

INLINE void flip_first(Pair (&v)[PAIRS], u64 key) {
    flip(v, first_signs(key), 1, [](int p) { return 2 * p; });
}

// After one round, a lane needs two bits from each of 16 words of the second round's signs. Each lane works
// out one word, and four exchanges each swap a bit of the lane's index with a bit of the position in the word.
INLINE void flip_second(Pair (&v)[PAIRS], u64 key) {
    u32 signs = second_signs(key, (lane() >> 2 | lane() << 3) % WARP);
    u32 bytes[4], bits[4];
    load_words(LANE_TABLE.exchanges[0][lane()], bytes);
    load_words(LANE_TABLE.exchanges[1][lane()], bits);
    UNROLL for (int i = 0; i < 2; i++) {
        asm("prmt.b32 %0, %0, %1, %2;" : "+r"(signs) : "r"(__shfl_xor_sync(ALL_LANES, signs, 1 << i)), "r"(bytes[i]));
    }
    UNROLL for (int i = 0; i < 2; i++) {
        const u32 other = __shfl_xor_sync(ALL_LANES, signs, 8 << i);
        asm("lop3.b32 %0, %0, %1, %2, 0xd8;" : "+r"(signs) : "r"(__funnelshift_r(other, other, bits[2 * i])), "r"(bits[2 * i + 1]));
    }
    flip(v, signs, 4, [](int p) { return p % 4 + p / 4 * 8; });
}
