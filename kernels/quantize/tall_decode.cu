// Decodes CNTK columns that are too tall for a tile. A thread block takes a span of one column's words.
// The codes at one position (a field) of those words belong to consecutive rows. Stores that straddle cache
// lines cost a quarter of the speed, so each stretch of rows is moved back to the start of a line. The
// MARGIN words before the span hold the codes of the rows that this adds.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "cntk.cuh"

// Must match `Spans::decoding` in src/gpu/plan.rs.
constexpr u32 THREADS = 256, QUADS = 32 / sizeof(Wide), SPAN = 4 * QUADS * THREADS, MARGIN = 32;

struct Span {
    u64 column, first_word;
    u32 log_words;

    INLINE Span(const Matrix& matrix, u32 spans)
        : column(blockIdx.x / spans), log_words(31 - __clz(SPAN / WORD_BITS * matrix.bits)) {
        first_word = u64(blockIdx.x % spans) << log_words;
    }
};

// Four rows whose codes are in one field of neighbouring words.
struct Run {
    Element* values;
    // The first word's place in shared memory, and the field's bit.
    u32 slot, bit;
    // Only rows `first..end` of the four exist.
    int first, end;

    INLINE Run(const Matrix& matrix, const Span& span, Element* column, int quad) {
        const u32 index = 4 * (quad * THREADS + threadIdx.x), field = index >> span.log_words;
        const u64 field_start = field * matrix.words, start = field_start + span.first_word;
        const u32 back = (u64(column) / sizeof(Element) + start) % MARGIN;
        const int offset = int(index - (field << span.log_words) - back);
        const long long left = min(field_start + matrix.words, matrix.rows) - start;
        values = column + start + offset;
        slot = MARGIN + offset;
        bit = field * matrix.bits;
        first = span.first_word == 0 ? -offset : 0;
        end = int(max(min(left, (long long)SPAN), -(long long)SPAN)) - offset;
    }

    INLINE bool whole() const { return first <= 0 && end >= 4; }
    INLINE bool holds(int k) const { return first <= k && k < end; }

    INLINE void load(Wide (&v)[4]) const {
        if (whole()) return load_quad(values, v);
        UNROLL for (int k = 0; k < 4; k++) v[k] = holds(k) ? widen(values[k]) : 0;
    }

    INLINE void store(Wide (&v)[4]) const {
        fit<Element>(v);
        if (whole()) return store_quad(values, v);
        UNROLL for (int k = 0; k < 4; k++) {
            if (holds(k)) round_to(values[k], v[k]);
        }
    }
};

extern __shared__ Word staged[];

// Copies the span's words and its margin to shared memory.
INLINE Levels stage(const Matrix& matrix, const Span& span, const u8* packed) {
    const u8* column = packed + span.column * matrix.column_bytes();
    const Bounds bounds = load_bounds(column);
    const u32 count = MARGIN + (1 << span.log_words);
    constexpr int IN_FLIGHT = 9;
    _Pragma("unroll 1") for (u32 base = threadIdx.x; base < count; base += IN_FLIGHT * THREADS) {
        Word words[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const u64 word = span.first_word + base + i * THREADS - MARGIN;
            const bool wanted = base + i * THREADS < count && word < matrix.words;
            words[i] = wanted ? load_word(column + (2 + word) * sizeof(Word)) : 0;
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            if (base + i * THREADS < count) staged[base + i * THREADS] = words[i];
        }
    }
    __syncthreads();
    return levels_of(matrix, bounds);
}

INLINE Wide decoded(const Matrix& matrix, const Levels& levels, const Run& run, int k) {
    const Word code = staged[run.slot + k] >> run.bit & top_code(matrix);
    return matrix.lossless() ? levels.value<LOSSLESS>(code) : levels.value<SEVERAL_BITS>(code);
}

template <bool SEVERAL, bool ACCUMULATE>
INLINE void decode(const Matrix& matrix, u32 spans, const Inputs& inputs, Element* values) {
    const Span span(matrix, spans);
    Element* column = values + span.column * matrix.rows;
    // Holds the sum of all inputs but the last. Adding to minus zero changes no bit.
    Wide sum[QUADS][4];
    Levels levels = stage(matrix, span, inputs.packed);
    if constexpr (SEVERAL) {
        UNROLL for (int i = 0; i < 4 * QUADS; i++) sum[i / 4][i % 4] = -0.0;
        _Pragma("unroll 1") for (u32 input = 1; input < inputs.count; input++) {
            UNROLL for (int quad = 0; quad < QUADS; quad++) {
                const Run run(matrix, span, column, quad);
                UNROLL for (int k = 0; k < 4; k++) sum[quad][k] += decoded(matrix, levels, run, k);
            }
            __syncthreads();
            levels = stage(matrix, span, inputs.packed + input * inputs.stride);
        }
    }
    constexpr int BATCH = ACCUMULATE && !SEVERAL ? 4 : 1;
    UNROLL for (int base = 0; base < QUADS; base += BATCH) {
        Wide old[BATCH][4];
        const bool accumulate = SEVERAL ? inputs.accumulate : ACCUMULATE;
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (accumulate) Run(matrix, span, column, base + i).load(old[i]);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const Run run(matrix, span, column, base + i);
            Wide v[4];
            UNROLL for (int k = 0; k < 4; k++) {
                v[k] = decoded(matrix, levels, run, k);
                if (SEVERAL) v[k] = sum[base + i][k] + v[k];
                v[k] *= Wide(inputs.factor);
                if (accumulate) v[k] += old[i][k];
            }
            run.store(v);
        }
    }
}

#define SPAN_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

SPAN_KERNEL decode_spans(Matrix matrix, u32 spans, Inputs inputs, Element* values) {
    decode<false, false>(matrix, spans, inputs, values);
}

SPAN_KERNEL accumulate_spans(Matrix matrix, u32 spans, Inputs inputs, Element* values) {
    decode<false, true>(matrix, spans, inputs, values);
}

SPAN_KERNEL sum_spans(Matrix matrix, u32 spans, Inputs inputs, Element* values) {
    decode<true, true>(matrix, spans, inputs, values);
}
