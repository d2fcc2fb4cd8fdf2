// Finds a worker's tensor in a list, so that one launch serves all of them. A worker is a warp in the
// block kernels, and a thread block in the tile kernels.
#pragma once
#include "common.cuh"

// Must match `Entry` in src/gpu/arguments.rs: one tensor.
template <class Format> struct Entry {
    u64 first_worker;
    // Bytes from the kernel's `values`, which is null where each tensor has a buffer of its own.
    u64 address;
    u64 offset;
    u64 len;
    u64 packed_offset;
    Format format;
    static_assert(sizeof(Format) == 48);
};

template <class T> INLINE T* displaced(T* values, u64 bytes) {
    return reinterpret_cast<T*>(__cvta_global_to_generic(u64(values) + bytes));
}

// Must match `Table` in src/gpu/arguments.rs. A list of one tensor has its entry in `only`, inside the
// kernel's parameter, which saves a read of global memory.
template <class Format> struct TableOf {
    Entry<Format> only;
    const Entry<Format>* entries;
    u64 count;
    u64 workers;
    // The blocks that each warp works on, at most 8. A warp finds its tensor and its keys once for all of them.
    u64 run;

    // Returns the last entry that starts at or before this worker. In each round the warp's lanes probe 32 entries.
    INLINE u32 find(u64 worker) const {
        u32 first = 0;
        for (u32 left = count; left > 1;) {
            const u32 stride = (left + WARP - 1) / WARP, probe = lane() * stride;
            const bool started = probe < left && __ldg(&entries[first + probe].first_worker) <= worker;
            const u32 skipped = (__popc(__ballot_sync(ALL_LANES, started)) - 1) * stride;
            first += skipped;
            left = min(stride, left - skipped);
        }
        return first;
    }

    INLINE Entry<Format> entry(u32 found) const {
        Entry<Format> entry = only;
        if (count > 1) entry = entries[found];
        return entry;
    }
};
