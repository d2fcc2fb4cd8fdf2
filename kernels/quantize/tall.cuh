// CNTK's codecs for columns too tall for shared memory. A thread block takes a span of one column's
// words; thread t has words t, t + THREADS and so on, so each field of those is a contiguous run of rows.
#pragma once
#include "cntk.cuh"

// Must match `TALL_THREADS` in src/gpu/plan.rs.
constexpr u32 THREADS = 256, SPAN = THREADS * WORD_BITS;

// A thread's WORD_BITS values, numbered by word and then by field.
struct Span {
    u64 column, first_word;
    u32 log_fields;

    // A column has `spans` thread blocks.
    INLINE Span(const Matrix& matrix, u32 spans)
        : column(blockIdx.x / spans), first_word(u64(blockIdx.x % spans) * THREADS * matrix.bits + threadIdx.x),
          log_fields(31 - __clz(matrix.fields())) {}

    INLINE u32 field(u32 value) const { return value & ((1 << log_fields) - 1); }
    INLINE u64 word(u32 value) const { return first_word + (value >> log_fields) * THREADS; }
    INLINE u64 row(const Matrix& matrix, u32 value) const { return word(value) + field(value) * matrix.words; }
    INLINE bool holds(const Matrix& matrix, u32 value) const {
        return word(value) < matrix.words && row(matrix, value) < matrix.rows;
    }
};

#define TALL_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
