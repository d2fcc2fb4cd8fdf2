// Rotates a block and rounds it to its codes: in f16 on tensor cores, and in f32 on a GPU without them.
//
// The caller has scaled the block to `Format::norm`. That norm puts the outermost levels at -0.5 and 0.5,
// once the block is rotated and multiplied by 4.
#pragma once
#include "tensor_cores.cuh"

// A factor just above 1 that depends on the seed. It makes the errors of rounding to f16 average out over seeds.
INLINE float jitter(u64 key) { return __uint_as_float(0x3f800000 | u32(key) >> 17); }

// `low` comes with each column's codes of lines 0 to 3. This appends those of lines 4 to 7, as far as they fit.
INLINE void join_lines(Packed& packed, u32 bits) {
    UNROLL for (int k = 0; k < 4; k++) packed.low[k] |= __funnelshift_lc(0, packed.high[k], 4 * bits);
}

// Rounds a rotated block to its codes. `v` is 1,024 times the normalised rotation. Returns the dot product
// of the normalised rotation with the codes' levels.
INLINE float round_floats(const float (&v)[HELD], u32 bits, Packed& packed) {
    const float top = (1 << bits) - 1, whole = 0x1p23f, gain = bits == 1 ? 0x1p60f : 0x1p-8f;
    float dot = 0;
    // The last line comes first, because each new code shifts the word's other codes up.
    UNROLL for (int i = HELD - 1; i >= 0; i--) {
        const float rounded = fmaf(__saturatef(fmaf(v[i], gain, 0.5f)), top, whole);
        dot = fmaf(v[i], rounded - whole - 0.5f * top, dot);
        u32& word = (i < 16 ? packed.low : packed.high)[i % 4];
        asm volatile("mad.lo.u32 %0, %0, %1, %2;" : "+r"(word) : "r"(1u << bits), "r"(__float_as_uint(rounded) - __float_as_uint(whole)));
    }
    join_lines(packed, bits);
    return across_lanes(dot) * 0x1p-9f;
}

// Rounds a pair of values to two integer codes. An f16 with the bit pattern n, below 1,024, has the value
// n * 2^-24. So a product that is rounded to such an f16 has the code as its bit pattern.
INLINE Pair codes_of(Pair rotated, u32 bits) {
    constexpr Pair HALF = 0x3800 * BOTH;
    const Pair tops = ((1 << bits) - 1) * BOTH;
    Pair codes;
    if (bits == 8) {
        // Between 0 and 1, an f16 has too few bits for 256 levels, so this multiplies by 255 (0x5bf8) first.
        const Pair steps = multiply_add(rotated, 0x5bf8 * BOTH, HALF);
        asm(ON_AMPERE "fma.rn.relu.f16x2 %0, %1, %2, %3;\n" ON_AMPERE "min.f16x2 %0, %0, %4;\n"
            : "=r"(codes) : "r"(steps), "r"(BOTH), "r"(127 * BOTH), "r"(tops));
        return codes;
    }
    // A 1-bit code is only the sign. A gain of 2^15 (0x7800) in place of 1 (0x3c00) saturates the value to 0 or 1.
    asm("fma.rn.sat.f16x2 %0, %1, %2, %3;" : "=r"(codes) : "r"(rotated), "r"((bits == 1 ? 0x7800 : 0x3c00) * BOTH), "r"(HALF));
    return multiply_add(codes, tops, 0);
}

// As `round_floats`, in f16. `v` is 4 times the normalised rotation, and `bits` must be a constant.
INLINE float round_pairs(const Pair (&v)[PAIRS], u32 bits, Packed& packed) {
    // A code's level over 1,024 is `code * 2^15 + lowest`, with the code read as an f16. 0xf400 is -2^14, and 0x7800 is 2^15.
    const Pair lowest = multiply_add(((1 << bits) - 1) * BOTH, 0xf400 * BOTH, 0);
    // Each half of a word gathers the codes of one column, from as many lines as fit.
    const int lines = bits <= 4 ? 4 : 2;
    Pair dots[2] = {}, gathered[4][2] = {};
    UNROLL for (int p = 0; p < PAIRS; p++) {
        const Pair codes = codes_of(v[p], bits);
        dots[p % 2] = multiply_add(v[p], multiply_add(codes, 0x7800 * BOTH, lowest), dots[p % 2]);
        gathered[p / 2 / lines][p % 2] += codes << p / 2 % lines * bits;
    }
    UNROLL for (int k = 0; k < 4; k++) {
        const auto part = [&](int i) { return __byte_perm(gathered[i][k / 2], 0, k % 2 ? 0x4432 : 0x4410); };
        packed.low[k] = lines == 4 ? part(0) : part(0) | part(1) << 2 * bits;
        packed.high[k] = lines == 4 ? part(1) : part(2) | part(3) << 2 * bits;
    }
    join_lines(packed, bits);
    if (bits == 4) {
        UNROLL for (int k = 0; k < 4; k++) packed.low[k] = __byte_perm(gathered[0][k / 2], gathered[1][k / 2], k % 2 ? 0x7632 : 0x5410);
    }
    // One instruction adds up integers across the warp. The sum of the products is below 64.
    const Pair dot = multiply_add(dots[0], 0x3c00 * BOTH, dots[1]);
    int sum = __float2int_rn((widen(f16{u16(dot)}) + widen(f16{u16(dot >> 16)})) * 0x1p24f);
    asm volatile(ON_AMPERE "redux.sync.add.s32 %0, %0, -1;\n" : "+r"(sum));
    return sum * 0x1p-16f;
}

// Rotates and rounds a block, and calls `finish(codes, dot, bits)` with `bits` as a constant. The block's
// scale is its squared norm over `dot`.
template <class Finish> INLINE void rotate_and_round(float (&v)[HELD], u32 bits, u64 key, Tile& tile, Finish finish) {
    Packed packed = {};
    if (is_ampere()) {
        const Hadamard quarters = hadamard_of(QUARTERS);
        Pair pairs[PAIRS];
        UNROLL for (int p = 0; p < PAIRS; p++) pairs[p] = pair_of(v[2 * p], v[2 * p + 1]);
        flip_first(pairs, key);
        one_round(pairs, quarters);
        flip_second(pairs, key);
        one_round(pairs, quarters);
        with_each_width(bits, [&](u32 bits) { finish(packed, round_pairs(pairs, bits, packed), bits); });
    } else {
        flip(v, first_signs(key));
        one_round(v, tile);
        flip(v, second_signs(key, lane()));
        one_round(v, tile);
        const float dot = round_floats(v, bits, packed);
        with_each_width(bits, [&](u32 bits) { finish(packed, dot, bits); });
    }
}
