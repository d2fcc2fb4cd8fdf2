// Encodes CNTK columns that are too tall for shared memory. One kernel sums each span of a column, a second
// finds each column's bounds, and a third writes the codes. Thread t of a span has words t, t + THREADS and
// so on, so neighbouring threads read neighbouring rows.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "cntk.cuh"

// Must match `Spans::encoding` in src/gpu/plan.rs.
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

// Must match `TALL_SUMS_BYTES` in src/gpu/plan.rs. Spans are added up in f64, however many there are.
using TallSums = Sums<double, u64>;

// How many loads a thread starts before it uses the first result.
constexpr int BATCH = 8;

// Gives thread 0 the sums of the whole thread block.
template <class S> INLINE TallSums block_sums(S sums) {
    __shared__ S of_warp[THREADS / WARP];
    sums.template share<SPLIT>(WARP);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sums;
    __syncthreads();
    TallSums total = {};
    if (threadIdx.x == 0) {
        UNROLL for (int i = 0; i < THREADS / WARP; i++) total.merge(of_warp[i]);
    }
    return total;
}

// Between its two measures, cntk1-mean keeps a column's mean where its lower bound will be.
TALL_KERNEL measure_spans(Matrix matrix, u32 spans, Measure measure, const Element* values, Residuals residuals,
                          const u8* packed, TallSums* partial) {
    const u64 column = blockIdx.x / spans, first = u64(blockIdx.x % spans) * SPAN;
    const u64 start = column * matrix.rows + first;
    const u32 len = first < matrix.rows ? min(matrix.rows - first, u64(SPAN)) : 0;
    const bool at_mean = measure == SPLIT && matrix.split_at_mean;
    const Wide split = at_mean ? wide_of(load_word(packed + column * matrix.column_bytes())) : 0;
    ShortSums sums = {};
    _Pragma("unroll 1") for (u32 base = threadIdx.x; base < len; base += BATCH * THREADS) {
        Wide v[BATCH], old[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (base + i * THREADS >= len) break;
            v[i] = widen(values[start + base + i * THREADS]);
            old[i] = residuals.old ? residuals.old[start + base + i * THREADS] : -0.0;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (base + i * THREADS >= len) break;
            if (measure == SPLIT) sums.take<SPLIT>(v[i] + old[i], split);
            else if (measure == TOTAL) sums.take<TOTAL>(v[i] + old[i], 0);
            else sums.take<SQUARES>(v[i] + old[i], 0);
        }
    }
    const TallSums total = block_sums(sums);
    if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

// One thread block for each column.
TALL_KERNEL bound_columns(Matrix matrix, u32 spans, Measure measure, const TallSums* partial, u8* packed) {
    TallSums sums = {};
    _Pragma("unroll 8") for (u32 i = threadIdx.x; i < spans; i += THREADS) {
        sums.merge(partial[u64(blockIdx.x) * spans + i]);
    }
    sums = block_sums(sums);
    if (threadIdx.x > 0) return;
    u8* column = packed + blockIdx.x * matrix.column_bytes();
    if (measure == TOTAL) store_word(column, word_of(Wide(sums.rest) / Wide(matrix.rows)));
    else store_bounds(column, bounds_of(matrix, sums, matrix.split_at_mean ? wide_of(load_word(column)) : 0));
}

template <Width WIDTH>
INLINE void encode_span(const Matrix& matrix, const Span& span, const Element* values, Residuals residuals, u8* column) {
    const u64 start = span.column * matrix.rows;
    const Levels levels = levels_of(matrix, load_bounds(column));
    const Word top = top_code(matrix);
    Word word = 0;
    _Pragma("unroll 1") for (u32 base = 0; base < WORD_BITS && span.word(base) < matrix.words; base += BATCH) {
        Wide v[BATCH], old[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (!span.holds(matrix, base + i)) continue;
            v[i] = widen(values[start + span.row(matrix, base + i)]);
            old[i] = residuals.old ? residuals.old[start + span.row(matrix, base + i)] : -0.0;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const u32 value = base + i;
            if (span.holds(matrix, value)) {
                const Word code = levels.code<WIDTH>(v[i] + old[i], top);
                word |= code << span.field(value) * matrix.bits;
                const Wide lost = finite_or_zero((v[i] + old[i]) - levels.value<WIDTH>(code));
                if (residuals.next) residuals.next[start + span.row(matrix, value)] = lost;
            }
            if (span.field(value + 1) > 0) continue;
            if (span.word(value) < matrix.words) store_word(column + (2 + span.word(value)) * sizeof(Word), word);
            word = 0;
        }
    }
}

TALL_KERNEL encode_spans(Matrix matrix, u32 spans, const Element* values, Residuals residuals, u8* packed) {
    const Span span(matrix, spans);
    u8* column = packed + span.column * matrix.column_bytes();
    if (matrix.lossless()) encode_span<LOSSLESS>(matrix, span, values, residuals, column);
    else if (matrix.bits == 1) encode_span<ONE_BIT>(matrix, span, values, residuals, column);
    else encode_span<SEVERAL_BITS>(matrix, span, values, residuals, column);
}
