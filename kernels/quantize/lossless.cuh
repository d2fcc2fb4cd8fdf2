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

    // Prefetches all the values. A multiprocessor runs only this thread block, so no other can hide the memory's latency.
    INLINE void fetch() const {
        if (at == nullptr) return;
        ROLLED for (u32 byte = threadIdx.x * 64; byte < len * size; byte += THREADS * 64) prefetch(at + byte);
    }

    // The mask of this thread's values.
    INLINE u64 present() const {
        const u32 own = len - min(len, threadIdx.x * SPAN);
        return own >= SPAN ? ~0ull : (1ull << own) - 1;
    }
};

INLINE u32 log2_of(u32 number) { return 31 - __clz(number); }

// The Rice parameter for the gaps between `few` of `all` members. Gaps are used only if `4 * few < all`.
INLINE u32 gap_bits(u32 few, u32 all) { return log2_of((all - few) / max(few, 1u)); }

// Calls `visit` with the index in the block of each value in this thread's mask.
template <class Visit> INLINE void for_each(u64 mask, Visit visit) {
    ROLLED for (; mask != 0; mask &= mask - 1) visit(threadIdx.x * SPAN + __ffsll(mask) - 1);
}

// A scan's result: the join of the values of all earlier threads, and the join of all threads' values.
template <class T> struct Scanned { T before, total; };

// A scan over the thread block. All threads must call it, and it is a barrier. Zero must be the identity of `join`.
template <class T, class Join> INLINE Scanned<T> scan(T own, Join join) {
    __shared__ T of_warps[THREADS / WARP];
    const auto up_to_lane = [&](T value) {
        UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
            const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
            if (lane() >= distance) value = join(earlier, value);
        }
        return value;
    };
    const u32 warp = threadIdx.x / WARP;
    const T in_warp = up_to_lane(own);
    if (lane() == WARP - 1) of_warps[warp] = in_warp;
    __syncthreads();
    const T warps = up_to_lane(of_warps[lane()]);
    __syncthreads();
    const T earlier_warps = __shfl_sync(ALL_LANES, warps, warp - 1), earlier_lanes = __shfl_up_sync(ALL_LANES, in_warp, 1);
    return {join(warp > 0 ? earlier_warps : 0, lane() > 0 ? earlier_lanes : 0), T(__shfl_sync(ALL_LANES, warps, WARP - 1))};
}

// Prefix sums. Use `sums` where 32 bits are enough, since `wide_sums` takes twice the shuffles.
template <class T> INLINE Scanned<T> sums_as(T own) {
    return scan(own, [](T a, T b) { return a + b; });
}
INLINE Scanned<u32> sums(u32 own) { return sums_as(own); }
INLINE Scanned<u64> wide_sums(u64 own) { return sums_as(own); }

// Up to four bits about each value: `planes[b][t]` holds bit b of each of thread t's 64 values. Bits past the
// block's end are arbitrary.
__shared__ u64 planes[4][THREADS];

// Fills the first `N` planes with `bits_of(first[i], second[i])` for each value i. A warp reads neighbouring
// values together, and its ballots become its threads' masks. A null `first` stands for zeros.
template <int N, class T, class Bits> INLINE void read_planes_of(const T* first, const T* second, u32 len, Bits bits_of) {
    constexpr u32 AT_ONCE = 4;
    const u32 start = threadIdx.x / WARP * WARP * SPAN;
    // For a null `first`, this reads `second` and masks the result. A branch would keep the loads from overlapping.
    const u32 kept = first == nullptr ? 0 : ~0u;
    first = first == nullptr ? second : first;
    __syncwarp();
    ROLLED for (u32 row = 0; row < SPAN && start + row * WARP < len; row += AT_ONCE) {
        const u32 index = start + row * WARP + lane();
        u32 a[AT_ONCE], b[AT_ONCE];
        UNROLL for (u32 k = 0; k < AT_ONCE; k++) {
            const u32 inside = min(index + k * WARP, len - 1);
            a[k] = first[inside] & kept, b[k] = second[inside];
        }
        UNROLL for (u32 k = 0; k < AT_ONCE; k += 2) {
            const u32 low = bits_of(a[k], b[k]), high = bits_of(a[k + 1], b[k + 1]);
            UNROLL for (int plane = 0; plane < N; plane++) {
                const u64 mask = __ballot_sync(ALL_LANES, low >> plane & 1) | u64(__ballot_sync(ALL_LANES, high >> plane & 1)) << WARP;
                if (lane() == 0) planes[plane][threadIdx.x + (row + k) / 2] = mask;
            }
        }
    }
    __syncwarp();
}

template <int N, class Bits> INLINE void read_planes(const Values& first, const Values& second, Bits bits_of) {
    if (first.size == 2) read_planes_of<N>(reinterpret_cast<u16*>(first.at), reinterpret_cast<u16*>(second.at), first.len, bits_of);
    else if (first.size == 4) read_planes_of<N>(reinterpret_cast<u32*>(first.at), reinterpret_cast<u32*>(second.at), first.len, bits_of);
    else read_planes_of<N>(first.at, second.at, first.len, bits_of);
}

// The mask of this thread's values whose bits in the first `N` planes equal `number`.
template <int N> INLINE u64 matching(u32 number) {
    u64 mask = ~0ull;
    UNROLL for (int plane = 0; plane < N; plane++) mask &= number >> plane & 1 ? planes[plane][threadIdx.x] : ~planes[plane][threadIdx.x];
    return mask;
}
