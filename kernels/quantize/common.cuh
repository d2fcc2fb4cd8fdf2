// Types and memory access that all kernels share. ELEMENT names the type of the values.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr u32 WARP = 32, ALL_LANES = 0xffffffff;

// Starts a line of assembly that needs compute capability 8.0. In the PTX the line is a comment, and
// src/gpu/modules.rs uncomments it for such a GPU. Code must be right both with and without these lines.
#define ON_AMPERE "//sm_80 "

// Whether the ON_AMPERE lines are in use. The assembler sees a constant, and drops the other branch.
INLINE bool is_ampere() {
    u32 answer;
    asm("mov.u32 %0, 0;\n" ON_AMPERE "mov.u32 %0, 1;\n" : "=r"(answer));
    return answer;
}

// This thread's index in its warp. The assembler can read %laneid again at each use, which saves a register.
INLINE u32 lane() {
    u32 index;
    asm("mov.u32 %0, %%laneid;" : "=r"(index));
    return index;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address))); }

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

using Element = ELEMENT;
template <class T> struct WideOf { using Float = float; using Word = u32; };
template <> struct WideOf<double> { using Float = double; using Word = u64; };
// The type of residuals and sums, and an integer of its size.
using Wide = WideOf<Element>::Float;
using Word = WideOf<Element>::Word;
constexpr u32 WORD_BITS = 8 * sizeof(Word);

// Must match `Residuals` in src/gpu/arguments.rs. Both pointers are null without error feedback.
// They may be equal, which updates the residual in place.
struct Residuals {
    const Wide* old;
    Wide* next;
};

// Must match `Context` in src/gpu/arguments.rs: what a rotated tensor's bytes depend on, besides its values.
struct Context {
    u64 seed;
    // The seed after `mix64`, which is the same for every block.
    u64 mixed_seed;
    // Null, or points at a count of steps in GPU memory. `seed_of` advances the seed by that count.
    const u64* steps;
    // Null, or the table of column scales.
    const float* columns;
};

// Must match `Inputs` in src/gpu/arguments.rs: `count` packed buffers, `stride` bytes apart. They are
// decoded, summed, and multiplied by `factor`.
struct Inputs {
    const u8* packed;
    u64 stride;
    Context context;
    double factor;
    u32 count;
    u32 accumulate;
    // The floats from one input's table of column scales to the next input's, or 0 if all inputs share a table.
    u64 table_stride;
};

INLINE bool finite(float x) { return fabsf(x) < __uint_as_float(0x7f800000); }
INLINE bool finite(double x) { return fabs(x) < __longlong_as_double(0x7ff0000000000000); }
INLINE Wide finite_or_zero(Wide x) { return finite(x) ? x : Wide(0); }

INLINE u32 word_of(float x) { return __float_as_uint(x); }
INLINE u64 word_of(double x) { return __double_as_longlong(x); }
INLINE float wide_of(u32 x) { return __uint_as_float(x); }
INLINE double wide_of(u64 x) { return __longlong_as_double(x); }

INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Clamps finite values only, so that an overflow elsewhere stays visible.
INLINE float saturate(float x, float limit) {
    return fabsf(x) > limit && finite(x) ? copysignf(limit, x) : x;
}

constexpr float LARGEST_F32 = 3.40282347e38f;
INLINE float clamped(float x) { return fminf(fmaxf(x, -LARGEST_F32), LARGEST_F32); }

// The largest magnitude that `round_to` may be given, if the type has less range than Wide.
template <class T> constexpr float LARGEST = 0;
template <> constexpr float LARGEST<f16> = 65504.0f;
template <> constexpr float LARGEST<bf16> = 3.38953139e38f;

INLINE void round_to(float& out, float x) { out = x; }
INLINE void round_to(double& out, double x) { out = x; }
INLINE void round_to(f16& out, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
INLINE void round_to(bf16& out, float x) {
    // NaN is a special case: the GPU's NaN has every mantissa bit set, so rounding would carry into the sign.
    const u32 bits = __float_as_uint(x);
    out.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Packed buffers are aligned to 4 bytes only, also where their words have 8.
INLINE Word load_word(const u8* at) {
    const u32* halves = reinterpret_cast<const u32*>(at);
    if constexpr (sizeof(Word) == 8) return Word(halves[0] | u64(halves[1]) << 32);
    else return halves[0];
}

INLINE void store_word(u8* at, Word word) {
    u32* halves = reinterpret_cast<u32*>(at);
    halves[0] = u32(word);
    if constexpr (sizeof(Word) == 8) halves[1] = u32(u64(word) >> 32);
}

// Four values, moved by one instruction (two for f64).
template <class T> struct alignas(sizeof(T) < 4 ? 8 : 16) Quad { T at[4]; };

template <class T> INLINE bool quad_aligned(const T* p) { return u64(p) % alignof(Quad<T>) == 0; }

template <class T> INLINE void load_quad(const T* p, Wide* values) {
    const Quad<T> quad = *reinterpret_cast<const Quad<T>*>(p);
    UNROLL for (int k = 0; k < 4; k++) values[k] = widen(quad.at[k]);
}

// Widens a pair of bf16 values in two operations. The generic `load_quad` compiles to three.
INLINE void load_quad(const bf16* p, float* values) {
    const uint2 quad = *reinterpret_cast<const uint2*>(p);
    UNROLL for (int k = 0; k < 4; k++) {
        const u32 pair = k < 2 ? quad.x : quad.y;
        values[k] = __uint_as_float(k % 2 ? pair & 0xffff0000 : pair << 16);
    }
}

// Rounds values that are known to be in T's range, or not finite.
template <class T, class Float> INLINE void round_quad(Quad<T>& quad, const Float* values) {
    UNROLL for (int k = 0; k < 4; k++) round_to(quad.at[k], values[k]);
}

// Rounding to bf16 takes six operations a value before Ampere, and half of one from then on.
INLINE void round_quad(Quad<bf16>& quad, const float* values) {
    if (!is_ampere()) return round_quad<bf16, float>(quad, values);
    uint2 pairs = {};
    asm(ON_AMPERE "cvt.rn.bf16x2.f32 %0, %1, %2;\n" : "+r"(pairs.x) : "f"(values[1]), "f"(values[0]));
    asm(ON_AMPERE "cvt.rn.bf16x2.f32 %0, %1, %2;\n" : "+r"(pairs.y) : "f"(values[3]), "f"(values[2]));
    reinterpret_cast<uint2&>(quad) = pairs;
}

template <class T, class Float> INLINE void store_quad(T* p, const Float* values) {
    Quad<T> quad;
    round_quad(quad, values);
    *reinterpret_cast<Quad<T>*>(p) = quad;
}

// Stores to global memory, and tells the cache that the values will not be read soon.
template <class T> INLINE void stream_quad(T* p, const Wide* values) {
    Quad<T> quad;
    round_quad(quad, values);
    if constexpr (sizeof(quad) == 8) __stcs(reinterpret_cast<uint2*>(p), reinterpret_cast<uint2&>(quad));
    else if constexpr (sizeof(quad) == 16) __stcs(reinterpret_cast<uint4*>(p), reinterpret_cast<uint4&>(quad));
    else *reinterpret_cast<Quad<T>*>(p) = quad;
}

// Clamps finite values to T's range. If all are in range, this costs one operation a value.
template <class T, int N> INLINE void fit(Wide (&values)[N]) {
    if constexpr (LARGEST<T> > 0) {
        float largest = 0;
        UNROLL for (int i = 0; i < N; i++) largest = fmaxf(largest, fabsf(values[i]));
        if (largest > LARGEST<T>) {
            UNROLL for (int i = 0; i < N; i++) values[i] = saturate(values[i], LARGEST<T>);
        }
    }
}
