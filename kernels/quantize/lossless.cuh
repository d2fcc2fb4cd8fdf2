// What the lossless encoder and decoder share. A thread block takes a block of values, and each thread
// holds sets of 64 consecutive values as the bits of a mask. Scans tell a thread where its codes lie.
#pragma once
#define ELEMENT float
#include "common.cuh"

// These must match src/lossless.rs and src/gpu/lossless.rs.
constexpr u32 THREADS = 1024, SPAN = 64, BLOCK = THREADS * SPAN, CLASSES = 8, COUNT_ORDER = 4, HEAD_BYTES = 3;
enum Mode : u32 { ALONE, FROM_BASE, FROM_ZEROS };

#define LOSSLESS_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define ROLLED _Pragma("unroll 1")

// The bytes of a value, the lowest bit of its exponent, and the exponent's number of bits.
struct Kind {
    u32 size, shift, width;

    INLINE u32 exponent(u32 value) const { return value >> shift & (1 << width) - 1; }
    INLINE u32 class_of(u32 value, u32 top) const { return min(top - min(top, exponent(value)), 2 * CLASSES - 1) / 2; }
    INLINE u32 rest_bits() const { return 8 * size - width; }
    INLINE u32 mantissa_mask() const { return (1 << shift) - 1; }
};

// This thread block's values. If `at` is null, they are all zero.
struct Values {
    u8* at;
    u32 size, len;

    INLINE Values(const u8* tensor, u64 count, Kind kind) : size(kind.size) {
        const u64 first = u64(blockIdx.x) * BLOCK;
        at = tensor == nullptr ? nullptr : const_cast<u8*>(tensor) + first * size;
        len = min(count - first, u64(BLOCK));
    }

    INLINE u32 get(u32 index) const {
        if (at == nullptr) return 0;
        return size == 2 ? reinterpret_cast<u16*>(at)[index] : size == 4 ? reinterpret_cast<u32*>(at)[index] : at[index];
    }

    INLINE void set(u32 index, u32 value) const {
        if (size == 2) reinterpret_cast<u16*>(at)[index] = value;
        else if (size == 4) reinterpret_cast<u32*>(at)[index] = value;
        else at[index] = value;
    }

    // The mask of this thread's values.
    INLINE u64 present() const {
        const u32 own = len - min(len, threadIdx.x * SPAN);
        return own >= SPAN ? ~0ull : (1ull << own) - 1;
    }
};

INLINE u32 log2_of(u32 number) { return 31 - __clz(number); }

// The Rice parameter for the gaps between `few` of `all` members. It serves while they are under a quarter.
INLINE u32 gap_bits(u32 few, u32 all) { return log2_of((all - few) / max(few, 1u)); }

// Calls `visit` with the index in the block of each value in this thread's mask.
template <class Visit> INLINE void for_each(u64 mask, Visit visit) {
    ROLLED for (; mask != 0; mask &= mask - 1) visit(threadIdx.x * SPAN + __ffsll(mask) - 1);
}

// What the threads before this one have given, and what all have.
struct Scanned { u64 before, total; };

// All threads must call it, and it is a barrier for them. Zero must change nothing under `join`.
template <class Join> INLINE Scanned scan(u64 own, Join join) {
    __shared__ u64 of_warps[THREADS / WARP];
    const auto up_to_lane = [&](u64 value) {
        UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
            const u64 earlier = __shfl_up_sync(ALL_LANES, value, distance);
            if (lane() >= distance) value = join(earlier, value);
        }
        return value;
    };
    const u32 warp = threadIdx.x / WARP;
    const u64 in_warp = up_to_lane(own);
    if (lane() == WARP - 1) of_warps[warp] = in_warp;
    __syncthreads();
    const u64 warps = up_to_lane(of_warps[lane()]);
    __syncthreads();
    const u64 earlier_warps = __shfl_sync(ALL_LANES, warps, warp - 1), earlier_lanes = __shfl_up_sync(ALL_LANES, in_warp, 1);
    return {join(warp > 0 ? earlier_warps : 0, lane() > 0 ? earlier_lanes : 0), __shfl_sync(ALL_LANES, warps, WARP - 1)};
}

INLINE Scanned sums(u64 own) {
    return scan(own, [](u64 a, u64 b) { return a + b; });
}

// Gives each pair of values `N` bits, and each thread the masks of those for its own values. A warp reads
// neighbouring values together, and its ballots hand them to the threads.
template <int N, class Bits> INLINE void read_planes(const Values& first, const Values& second, u64 (&planes)[N], Bits bits_of) {
    constexpr u32 AT_ONCE = 4;
    const u32 start = threadIdx.x / WARP * WARP * SPAN;
    UNROLL for (int plane = 0; plane < N; plane++) planes[plane] = 0;
    ROLLED for (u32 row = 0; row < SPAN && start + row * WARP < first.len; row += AT_ONCE) {
        const u32 index = start + row * WARP + lane();
        u32 a[AT_ONCE], b[AT_ONCE];
        UNROLL for (u32 k = 0; k < AT_ONCE; k++) {
            const u32 inside = min(index + k * WARP, first.len - 1);
            a[k] = first.get(inside), b[k] = second.get(inside);
        }
        UNROLL for (u32 k = 0; k < AT_ONCE; k++) {
            const u32 bits = index + k * WARP < first.len ? bits_of(a[k], b[k]) : 0;
            UNROLL for (int plane = 0; plane < N; plane++) {
                const u64 half = __ballot_sync(ALL_LANES, bits >> plane & 1);
                if (lane() == (row + k) / 2) planes[plane] |= half << k % 2 * WARP;
            }
        }
    }
}

// The values whose bits in the first `N` planes spell this number.
template <int N> INLINE u64 matching(const u64* planes, u32 number) {
    u64 mask = ~0ull;
    UNROLL for (int plane = 0; plane < N; plane++) mask &= number >> plane & 1 ? planes[plane] : ~planes[plane];
    return mask;
}
